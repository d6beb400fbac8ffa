"""Checks against bash that a script treats any value just as it treats a harmless word in the same place."""

import re
import subprocess

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from submitter.planning.shell import MARKER, reference_values, variable
from tests.seeded import seeded, text_of

HARMLESS = "zQz"
# `@` marks a placeholder, `%name%` one form of that name, and `%names%` up to three of them.
GRAMMAR = {
    "command": [
        *["p %words%"] * 4,
        "p a\\ #%words%",
        'x=%words%; p "$x"',
        'list=(%words% #\'\n); p "${list[*]}"',
        "(p %words%)#'\n:",
        "( (p %words%) | cat)",
        "{ p %words%; }",
        "cat <<< %words%",
        "cat <(p %words%)",
        "if case a in (b) ;; a) p %words%;; esac; then :; fi",
        'for w in %words%; do p "$w"; done',
        "p \\\n%words% \\\n#'\n:",
        'p $((1 << 2)) $(( $(p @ | grep -cF -e "$one") + 1 ))',
        "cat <<END_DEPTH\n%texts%'%texts%\"\nEND_DEPTH\n:",
        "cat <<'END_DEPTH'\n%literals%\nEND_DEPTH\n:",
        "cat <<-\\END_DEPTH\n\t%literals%\n\tEND_DEPTH\n:",
    ],
    "word": [
        *['"%quoteds%"'] * 6,
        *["@", "a", "\\'", '\\"', "\\(", "a#", "'%literals%'", "$'%escapes%'"],
        *["${none:-@}", "${none:-'@'}", '${none:-"@"}', "${none:- #@}"],
    ],
    "quoted": [*["%text%"] * 6, "'", '\\"', "${none:-'@'}", "%backquoted_in_quotes%"],
    "text": [
        *["@", "@", "a", " ", "#", "(", ")", "\\$", "\\\\", "<<", "${#1}", "%backquoted%", "%backquoted%"],
        *["${none:-@}", '${none:-"@"}', "${two#@}", "${two%'@'}", "${two/@/@.}", '${two//"@"/-}'],
        *["$( %command%)", "$( %command% # it's\n)", "$(case a in a) %command%;; esac)"],
    ],
    "literal": ["@", "@", "a", '"', "$()", "`", "\\", " #", "${a}"],
    "escape": ["@", "\\'", "\\t", '"', "\\\\"],
}
ESCAPED_IN = {"backquoted": r"[\\`]", "backquoted_in_quotes": r'[\\`"]'}


def make_script(random, name="command", depth=0):
    if name in ESCAPED_IN:
        return "`" + re.sub(ESCAPED_IN[name], r"\\\g<0>", make_script(random, "command", depth)) + "`"
    if name not in GRAMMAR:
        return "".join(make_script(random, name[:-1], depth) for _ in range(random.randint(1, 3)))
    form = random.choice(GRAMMAR[name]) if depth < 9 or name != "command" else "p @"
    form = form.replace("DEPTH", str(depth))
    return re.sub(r"%(\w+)%", lambda part: make_script(random, part[1], depth + 1), form)


def bash(script, value):
    start = f"""p() {{ printf '<%s>' "$@"; }}; {variable(1)}=$1; one=$1; two="$1-$1"; shift; """
    done = subprocess.run(["bash", "-c", start + script, "bash", value], capture_output=True, text=True, timeout=60)
    return done.stdout, done.stderr


def rewritten(script):
    return reference_values(script.replace("@", MARKER), [1] * script.count("@"), {})[0]


VALUES = st.text("'\"\\$`(){}[]*?!#~;&|<> \té-%", max_size=6).map(lambda signs: f"a  * {signs}&b")


@seeded(120)
@given(st.randoms().map(make_script), VALUES)
def test_a_value_acts_as_a_harmless_word_would(script, value):
    expected, stderr = bash(script.replace("@", HARMLESS), HARMLESS)
    assume(not stderr)
    assert bash(rewritten(script), value) == (expected.replace(HARMLESS, value), "")


@pytest.mark.parametrize("script", ["p ${two:@}", 'p "${two:0:@}"', "p $[@]", "((@))", "p $((${none:-0} + @))"])
def test_arithmetic_runs_no_value(script):
    assert bash(rewritten(script), "1")[1] == ""
    assert "RAN\n" not in bash(rewritten(script), "two[$(echo RAN >&2)]")[1]


PIECES = [MARKER, *"'\"\\$`(){}[]#\n; :a", "<<", "<<-", "$(", "${a", "$((", "))", "$'", "case ", "esac", "\na\n"]


@seeded(300)
@given(text_of(*PIECES, most=14))
def test_any_text_has_each_placeholder_replaced_once_or_is_refused(script):
    numbers = range(100, 100 + script.count(MARKER))
    try:
        (result,) = reference_values(script, numbers, {})
    except ValueError as error:
        assert "here-document" in str(error)
    else:
        assert MARKER not in result
        assert [result.count(variable(number)) for number in numbers] == [1] * len(numbers)

"""Reads bash scripts: puts values into them without making the values code, and finds lines that need no shell.

Each value is passed as an argument and kept in a variable. Its placeholder is replaced by a reference to that
variable, quoted so that it expands to exactly the value. Node keys include the result, so it must not change.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from .program import Template

MARKER = "\0"
"""Marks a placeholder's position in a script. Validated text never holds this character."""

_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"\\])+)""")
_CASE_WORD = re.compile(r"(case|esac)(?![^\s;&|)])")
_PARAMETER = re.compile(r"\$\{[#!]?(?:\w+|[@*#?$!-])")
_ORDINARY = re.compile(r"[\w./=,+-]+")
_PARENTHESIS, _MAX_DEPTH = re.compile(r"[()]"), 1000
_WORD_SEPARATORS = tuple(" \t\n;&|")
# Forms of a reference, in which V stands for the variable's name.
_BARE, _QUOTED = '"${V}"', "${V}"
# Arithmetic evaluates its operands as code, so anything but a number is made a syntax error.
_NUMBER = "${V//[!0-9+-]/@}"
_OWN_DELIMITER = "_SUBMIT_END_OF_TEXT"
_NOT_AS_WORDS = (
    "a placeholder that stands for several words cannot be in quotes, in an assignment, after < or >, or joined to "
    "another. Put it among a command's arguments, or use {{ nodes.X.outs_file }}."
)

_WORD = r"""(?:[\w@%+=:,./\0-]|'[^']*'|"[^"$`\\]*")+"""
_SIMPLE_COMMAND = re.compile(rf"[ \t]*([\w+,./-]+)((?:[ \t]+{_WORD})*)[ \t\n]*")
_QUOTED_TEXT = re.compile(r"""'([^']*)'|"([^"]*)\"""")
BUILTINS_AND_KEYWORDS = frozenset(
    """. alias bg bind break builtin caller case cd command compgen complete compopt continue coproc declare dirs
    disown do done echo elif else enable esac eval exec exit export false fc fg fi for function getopts hash help
    history if in jobs kill let local logout mapfile popd printf pushd pwd read readarray readonly return select set
    shift shopt source suspend test then time times trap true type typeset ulimit umask unalias unset until wait
    while""".split()  # noqa: SIM905
)


def split_simple_command(line: str) -> list[str]:
    """Split a line that only starts one program into words, or return [] if it needs a shell. Markers are kept."""
    if not (match := _SIMPLE_COMMAND.fullmatch(line)) or match[1] in BUILTINS_AND_KEYWORDS:
        return []
    if "'" not in line and '"' not in line:
        return line.split()
    return [match[1], *(_QUOTED_TEXT.sub(r"\1\2", word) for word in re.findall(_WORD, match[2]))]


def variable(number: int) -> str:
    return f"_submit_{number}"


def reference_values(script: str, numbers: Sequence[int], word_lists: Mapping[int, str]) -> Template:
    """Replace the nth MARKER by a reference to the variable `numbers[n]`. Raises ValueError.

    A negative number stands for one of the `word_lists`, which is left for `program.render_words`.
    """
    rewriter = _Rewriter(script, list(reversed(numbers)))
    try:
        rewriter.code("")
    except RecursionError:
        raise ValueError("the command is nested too deeply. Move it into a script.") from None
    first, *rest = "".join(rewriter.output).split(MARKER)
    template: list[object] = [first]
    for start in range(0, len(rest), 4):
        before, number, after, text = rest[start : start + 4]
        template += [[word_lists[int(number)], before, after], text]
    return template


class _Rewriter:
    """Copies a script to `output` and replaces its markers. Each method reads the bash construct it is named after."""

    def __init__(self, text: str, numbers: list[int]) -> None:
        self.text, self.numbers = text, numbers
        self.position = 0
        self.output: list[str] = []
        self.heredocs: list[tuple[int, re.Match[str]]] = []

    def at(self, prefix: str | tuple[str, ...]) -> bool:
        return self.text.startswith(prefix, self.position)

    def has_more(self, terminator: str = "") -> bool:
        return self.position < len(self.text) and not (terminator and self.at(terminator))

    def copy(self, length: int = 1) -> None:
        self.output.append(self.text[self.position : self.position + length])
        self.position += length

    def put_reference(self, form: str, length: int = 1) -> None:
        if self.numbers[-1] < 0 and form != "V":
            raise ValueError(_NOT_AS_WORDS)
        self.output.append(form.replace("V", variable(self.numbers.pop())))
        self.position += length

    def copy_ordinary(self) -> None:
        run = _ORDINARY.match(self.text, self.position)
        self.copy(len(run[0]) if run else 1)

    def code(self, terminator: str) -> None:
        open_cases, starts_word, word_start = 0, True, (0, 0)
        # Inside `case`, a closing parenthesis ends a pattern.
        while self.has_more("" if open_cases else terminator):
            ends_word = self.at((*_WORD_SEPARATORS, ")")) or (starts_word and self.at(("(", "\\\n")))
            word_start = (self.position, len(self.output)) if starts_word else word_start
            if starts_word and self.at("#"):
                self.comment()
            elif self.at(MARKER) and self.numbers[-1] < 0:
                self.word_list(*word_start)
            elif starts_word and (word := _CASE_WORD.match(self.text, self.position)) and self.starts_command():
                open_cases = max(0, open_cases + (1 if word[1] == "case" else -1))
                self.copy(4)
            elif self.at("<<"):
                self.redirection()
            elif self.at("\n"):
                self.copy()
                heredocs, self.heredocs = self.heredocs, []
                for heredoc in heredocs:
                    self.heredoc_body(*heredoc)
            elif self.at("("):
                self.parenthesis()
            else:
                self.word_part()
            starts_word = ends_word
        self.copy(len(terminator))

    def word_part(self) -> None:
        if self.at(("'", "$'")):
            self.single_quoted()
        elif self.at('"'):
            self.copy()
            self.double_quoted('"')
        else:
            self.expansion(_BARE)

    def word_list(self, word_start: int, output_start: int) -> None:
        """Read a word list and the rest of its word. Markers set off the text before it, its number and the rest."""
        word, earlier = self.text[word_start : self.position], self.text_before(word_start)
        is_assigned = re.match(r"\w+\+?=", word) and (
            self.starts_command(word_start) or earlier.endswith(("export", "local", "declare", "readonly"))
        )
        if is_assigned or earlier.endswith(("<", ">")) or re.match(r"[^'\"]*[<>]", word):
            raise ValueError(_NOT_AS_WORDS)
        self.output.insert(output_start, MARKER)
        self.output.append(f"{MARKER}{self.numbers.pop()}{MARKER}")
        self.position += 1
        while self.has_more() and not self.at((*_WORD_SEPARATORS, *"<>()")):
            self.word_part()
        self.output.append(MARKER)
        if "".join(self.output[output_start:]).count(MARKER) != 4:
            raise ValueError(_NOT_AS_WORDS)

    def text_before(self, position: int) -> str:
        return self.text[max(0, position - 200) : position].rstrip(" \t")

    def starts_command(self, position: int | None = None) -> bool:
        before = self.text_before(self.position if position is None else position)
        return not before or before.endswith((*"\n;&|({)", "then", "do", "else", "if", "while", "until", "!"))

    def comment(self) -> None:
        while self.has_more("\n"):
            self.put_reference("V") if self.at(MARKER) else self.copy_ordinary()

    def single_quoted(self) -> None:
        has_escapes = self.at("$")
        self.copy(1 + has_escapes)
        form = "'\"${V}\"$'" if has_escapes else "'\"${V}\"'"
        while self.has_more("'"):
            if self.at(MARKER):
                self.put_reference(form)
            elif has_escapes and self.at("\\" + MARKER):
                self.put_reference("\\\\" + form, 2)
            else:
                self.copy(2 if has_escapes and self.at("\\") else 1)
        self.copy()

    def double_quoted(self, terminator: str) -> None:
        """Read text within double quotes, or the body of a here-document."""
        while self.has_more(terminator):
            self.expansion(_QUOTED, quote=terminator or "<<")
        self.copy(len(terminator))

    def expansion(self, form: str, quote: str = "") -> None:
        """Read one marker, escape, expansion or piece of text. `quote` is the quoting around it, if any."""
        if self.at(MARKER):
            self.put_reference(form)
        elif self.at("\\" + MARKER):
            self.put_reference(("\\\\" if quote else "") + form, 2)
        elif self.at("$" + MARKER):
            self.put_reference("\\$" + form, 2)
        elif self.at(("\\", "$$")):
            self.copy(2)
        elif self.at("$("):
            self.copy()
            self.parenthesis()
        elif self.at("$["):
            self.copy(2)
            self.operands("]")
        elif parameter := _PARAMETER.match(self.text, self.position):
            self.copy(len(parameter[0]))
            self.parameter_operation(quote)
        elif self.at("`"):
            self.backquoted(quote)
        else:
            self.copy_ordinary()

    def parameter_operation(self, quote: str) -> None:
        """Read what follows the name in forms such as `${name#pattern}`, where a value needs quotes of its own."""
        if self.at("["):
            while self.has_more("]"):
                self.word_part()
            self.copy()
        is_alternative = self.at((":-", ":+", ":=", ":?", "-", "+", "=", "?"))
        if self.at(":") and not is_alternative:
            self.operands("}")
        while self.has_more("}"):
            if quote and is_alternative and not self.at('"'):
                self.expansion(_QUOTED, quote)
            else:
                self.word_part()
        self.copy()

    def backquoted(self, quote: str) -> None:
        """Read a command in backquotes. Bash strips one layer of backslashes, so we strip it and then add it again."""
        self.copy()
        start = self.position
        while self.has_more("`"):
            self.position += 2 if self.at("\\") else 1
        body = self.text[start : self.position]
        if MARKER in body:
            escaped = r'[\\`"]' if quote == '"' else r"[\\`]"
            inner = _Rewriter(re.sub(rf"\\({escaped}|\$)", r"\1", body), self.numbers)
            inner.code("")
            body = re.sub(escaped, r"\\\g<0>", "".join(inner.output))
            if MARKER in body:
                raise ValueError(_NOT_AS_WORDS)
        self.output.append(body)
        self.copy()

    def operands(self, terminator: str) -> None:
        while self.has_more(terminator):
            self.expansion(_NUMBER)

    def parenthesis(self) -> None:
        end = self.arithmetic_end()
        if end is None:
            self.copy()
            self.code(")")
            return
        while self.position < end:
            self.expansion(_NUMBER)

    def arithmetic_end(self) -> int | None:
        if not self.at("(("):
            return None
        depth = 0
        for parenthesis in _PARENTHESIS.finditer(self.text, self.position + 1):
            depth += 1 if parenthesis[0] == "(" else -1
            if depth == 0:
                return parenthesis.end() + 1 if self.text.startswith("))", parenthesis.start()) else None
            if depth > _MAX_DEPTH:
                raise RecursionError
        return None

    def redirection(self) -> None:
        if self.at("<<<") or not (heredoc := _HEREDOC.match(self.text, self.position)):
            self.copy(3 if self.at("<<<") else 2)
        elif MARKER in heredoc[0]:
            raise ValueError("a placeholder cannot end a here-document. Use a fixed word, such as END.")
        else:
            self.heredocs.append((len(self.output), heredoc))
            self.copy(len(heredoc[0]))

    def heredoc_body(self, operator_index: int, operator: re.Match[str]) -> None:
        dash, word = operator.groups()
        delimiter = re.sub(r"""['"\\]""", "", word)
        last_line = re.compile(("^\t*" if dash else "^") + re.escape(delimiter) + "$", re.MULTILINE)
        found = last_line.search(self.text, self.position)
        body_end, end = found.span() if found else (len(self.text), len(self.text))
        body, closing = self.text[self.position : body_end], self.text[body_end : end + 1]
        if delimiter != word and MARKER in body:
            # A quoted here-document expands nothing, so it becomes an unquoted one with its text escaped.
            self.output[operator_index] = f"<<{dash}{_OWN_DELIMITER}"
            body, closing = re.sub(r"[\\$`]", r"\\\g<0>", body), f"{_OWN_DELIMITER}\n" if found else ""
        inner = _Rewriter(body, self.numbers)
        inner.double_quoted("")
        self.output += [*inner.output, closing]
        self.position = end + 1

"""Puts values into a bash script without making them part of its code.

Each value is passed as an argument and kept in a variable. Where its placeholder stood, the script gets a
reference to that variable, in the spelling that expands to exactly the value within the quotes around it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

HOLE = "\0"
"""Marks a placeholder. Validated text never holds this character."""

_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"\\])+)""")
_CASE_WORD = re.compile(r"(case|esac)(?![^\s;&|)])")
_PARAMETER = re.compile(r"\$\{[#!]?(?:\w+|[@*#?$!-])")
_ORDINARY = re.compile(r"[\w./=,+-]+")
_BEFORE_A_WORD = tuple(" \t\n;&|")
_BARE, _QUOTED = '"${V}"', "${V}"
# Arithmetic evaluates its operands as code, so anything but a number is made a syntax error.
_NUMBER = "${V//[!0-9+-]/@}"
_OWN_DELIMITER = "_SUBMIT_END_OF_TEXT"


def variable(number: int) -> str:
    return f"_submit_{number}"


def reference_values(script: str, numbers: Sequence[int]) -> str:
    """Replace the nth HOLE by a reference to the variable `numbers[n]`. Raises ValueError."""
    rewriter = _Rewriter(script, list(reversed(numbers)))
    try:
        rewriter.code("")
    except RecursionError:
        raise ValueError("the command is nested too deeply. Move it into a script.") from None
    return "".join(rewriter.output)


class _Rewriter:
    def __init__(self, text: str, numbers: list[int]) -> None:
        self.text, self.numbers = text, numbers
        self.position = 0
        self.output: list[str] = []
        self.heredocs: list[tuple[int, re.Match[str]]] = []

    def at(self, prefix: str | tuple[str, ...]) -> bool:
        return self.text.startswith(prefix, self.position)

    def more(self, closer: str = "") -> bool:
        return self.position < len(self.text) and not (closer and self.at(closer))

    def copy(self, length: int = 1) -> None:
        self.output.append(self.text[self.position : self.position + length])
        self.position += length

    def fill(self, spelling: str, length: int = 1) -> None:
        self.output.append(spelling.replace("V", variable(self.numbers.pop())))
        self.position += length

    def copy_ordinary(self) -> None:
        run = _ORDINARY.match(self.text, self.position)
        self.copy(len(run[0]) if run else 1)

    def code(self, closer: str) -> None:
        open_cases, starts_word = 0, True
        # Inside `case`, a closing parenthesis ends a pattern.
        while self.more("" if open_cases else closer):
            ends_word = self.at((*_BEFORE_A_WORD, ")")) or (starts_word and self.at(("(", "\\\n")))
            if starts_word and self.at("#"):
                self.comment()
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
        self.copy(len(closer))

    def word_part(self) -> None:
        if self.at(("'", "$'")):
            self.single_quoted()
        elif self.at('"'):
            self.copy()
            self.expanding('"')
        else:
            self.expansion(_BARE)

    def starts_command(self) -> bool:
        before = self.text[max(0, self.position - 200) : self.position].rstrip(" \t")
        return not before or before.endswith((*"\n;&|({)", "then", "do", "else", "if", "while", "until", "!"))

    def comment(self) -> None:
        while self.more("\n"):
            self.fill("V") if self.at(HOLE) else self.copy_ordinary()

    def single_quoted(self) -> None:
        has_escapes = self.at("$")
        self.copy(1 + has_escapes)
        spelling = "'\"${V}\"$'" if has_escapes else "'\"${V}\"'"
        while self.more("'"):
            if self.at(HOLE):
                self.fill(spelling)
            elif has_escapes and self.at("\\" + HOLE):
                self.fill("\\\\" + spelling, 2)
            else:
                self.copy(2 if has_escapes and self.at("\\") else 1)
        self.copy()

    def expanding(self, closer: str) -> None:
        """Within double quotes, or the body of a here-document."""
        while self.more(closer):
            self.expansion(_QUOTED, quote=closer or "<<")
        self.copy(len(closer))

    def expansion(self, spelling: str, quote: str = "") -> None:
        """`quote` is what makes the surrounding text literal, if anything does."""
        if self.at(HOLE):
            self.fill(spelling)
        elif self.at("\\" + HOLE):
            self.fill(("\\\\" if quote else "") + spelling, 2)
        elif self.at("$" + HOLE):
            self.fill("\\$" + spelling, 2)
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
        """What follows the name in `${name#pattern}` and its kin, where a value needs quotes of its own."""
        if self.at("["):
            while self.more("]"):
                self.word_part()
            self.copy()
        is_alternative = self.at((":-", ":+", ":=", ":?", "-", "+", "=", "?"))
        if self.at(":") and not is_alternative:
            self.operands("}")
        while self.more("}"):
            if quote and is_alternative and not self.at('"'):
                self.expansion(_QUOTED, quote)
            else:
                self.word_part()
        self.copy()

    def backquoted(self, quote: str) -> None:
        """Bash removes one layer of backslashes before it reads the command, so that is undone and done again."""
        self.copy()
        start = self.position
        while self.more("`"):
            self.position += 2 if self.at("\\") else 1
        body = self.text[start : self.position]
        if HOLE in body:
            escaped = r'[\\`"]' if quote == '"' else r"[\\`]"
            inner = _Rewriter(re.sub(rf"\\({escaped}|\$)", r"\1", body), self.numbers)
            inner.code("")
            body = re.sub(escaped, r"\\\g<0>", "".join(inner.output))
        self.output.append(body)
        self.copy()

    def operands(self, closer: str) -> None:
        while self.more(closer):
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
        for index in range(self.position + 1, len(self.text)):
            depth += (self.text[index] == "(") - (self.text[index] == ")")
            if depth == 0:
                return index + 2 if self.text.startswith("))", index) else None
        return None

    def redirection(self) -> None:
        if self.at("<<<") or not (heredoc := _HEREDOC.match(self.text, self.position)):
            self.copy(3 if self.at("<<<") else 2)
        elif HOLE in heredoc[0]:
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
        if delimiter != word and HOLE in body:
            # A quoted here-document expands nothing, so it becomes an unquoted one with its text escaped.
            self.output[operator_index] = f"<<{dash}{_OWN_DELIMITER}"
            body, closing = re.sub(r"[\\$`]", r"\\\g<0>", body), f"{_OWN_DELIMITER}\n" if found else ""
        inner = _Rewriter(body, self.numbers)
        inner.expanding("")
        self.output += [*inner.output, closing]
        self.position = end + 1

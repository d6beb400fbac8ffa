"""Puts values into a bash script without making them part of its code.

Each value is passed as an argument and kept in a variable. Where its placeholder stood, the script gets a
reference to that variable, in the spelling that expands to exactly the value within the quotes around it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

HOLE = "\0"
"""Marks a placeholder. Validated text never holds this character."""

_HEREDOC = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()'"\\\0])+)""")
_CASE_WORD = re.compile(r"(case|esac)(?![^\s;&|)])")
_BEFORE_A_WORD = " \t\n;&|("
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

    def code(self, closer: str) -> None:
        open_cases = 0
        # Inside `case`, a closing parenthesis ends a pattern.
        while self.more("" if open_cases and closer == ")" else closer):
            starts_word = self.position == 0 or self.text[self.position - 1] in _BEFORE_A_WORD
            if starts_word and self.at("#"):
                self.comment()
            elif starts_word and (word := _CASE_WORD.match(self.text, self.position)) and self.starts_command():
                open_cases = max(0, open_cases + (1 if word[1] == "case" else -1))
                self.copy(4)
            elif self.at(("'", "$'")):
                self.single_quoted()
            elif self.at('"'):
                self.copy()
                self.expanding('"')
            elif self.at("<<<"):
                self.copy(3)
            elif self.at("<<") and (heredoc := _HEREDOC.match(self.text, self.position)):
                self.heredocs.append((len(self.output), heredoc))
                self.copy(len(heredoc[0]))
            elif self.at("\n"):
                self.copy()
                while self.heredocs:
                    self.heredoc_body(*self.heredocs.pop(0))
            elif self.at("("):
                self.parenthesis()
            else:
                self.expansion('"${V}"', backslash="")
        self.copy(len(closer))

    def starts_command(self) -> bool:
        before = self.text[max(0, self.position - 200) : self.position].rstrip(" \t")
        return not before or before.endswith((*"\n;&|({)", "then", "do", "else"))

    def comment(self) -> None:
        while self.more("\n"):
            self.fill("V") if self.at(HOLE) else self.copy()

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
            self.expansion("${V}", backslash="\\\\")
        self.copy(len(closer))

    def expansion(self, spelling: str, backslash: str) -> None:
        if self.at(HOLE):
            self.fill(spelling)
        elif self.at("\\" + HOLE):
            self.fill(backslash + spelling, 2)
        elif self.at("$" + HOLE):
            self.fill("\\$" + spelling, 2)
        elif self.at(("\\", "$$")):
            self.copy(2)
        elif self.at("$("):
            self.copy()
            self.parenthesis()
        elif self.at("`"):
            self.copy()
            self.code("`")
        else:
            self.copy()

    def parenthesis(self) -> None:
        end = self.arithmetic_end()
        if end is None:
            self.copy()
            self.code(")")
            return
        while self.position < end:
            # Arithmetic evaluates its operands as code, so anything but a number is made a syntax error.
            self.fill("${V//[!0-9+-]/@}") if self.at(HOLE) else self.copy()

    def arithmetic_end(self) -> int | None:
        if not self.at("(("):
            return None
        depth = 0
        for index in range(self.position + 1, len(self.text)):
            depth += (self.text[index] == "(") - (self.text[index] == ")")
            if depth == 0:
                return index + 2 if self.text.startswith("))", index) else None
        return None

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

"""Turns a program's output into the text and colours that a terminal would show, one line at a time."""

from __future__ import annotations

import codecs
import re
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.style import Style

MAX_COLUMN = 1000
# A control sequence, an operating system command such as a title or a link, or a short escape. The log may end in one.
_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]?|\][^\x07\x1b\n]*\x07?|[ -/]*[0-~]?)"
ESCAPE = re.compile(_ESCAPE.encode())
_CONTROL = re.compile(rf"({_ESCAPE}|[\x00-\x08\x0a-\x1f\x7f-\x9f])")
_COMMAND = re.compile(r"\x1b\[([0-9]{0,4})([CDGK])")
_STYLE_CODE = re.compile(r"\x1b\[[0-9;]{0,100}m")


class Look(NamedTuple):
    """How a stretch of text is drawn. Colours are written as `#rrggbb`."""

    colour: str | None = None
    background: str | None = None
    effects: tuple[str, ...] = ()


class Span(NamedTuple):
    text: str
    look: Look


PLAIN = Look()


class Terminal:
    """Draws lines in turn. A colour lasts from one line to the next, and the cursor moves only within a line."""

    def __init__(self) -> None:
        self._style: Style | None = None
        self._look = PLAIN

    def pass_over(self, output: bytes) -> None:
        """Take on the colour that this output leaves switched on, without drawing it."""
        since_reset = output[max(0, output.rfind(b"\x1b[0m")) :]
        for code in _STYLE_CODE.findall(since_reset.decode("latin-1")):
            self._style, self._look = _restyle(self._style, code)

    def draw(self, line: bytes) -> list[Span]:
        """Return what is left to see of a line. A character of which only the start has been written is left out."""
        parts = _CONTROL.split(codecs.utf_8_decode(line, "replace", False)[0].rstrip("\r\n"))
        if len(parts) == 1:
            return [Span(parts[0], self._look)] if parts[0] else []
        characters: list[str] = []
        looks: list[Look] = []
        column = 0
        for text, control in zip(parts[::2], [*parts[1::2], ""], strict=True):
            if text:
                characters += " " * (column - len(characters))
                looks += [PLAIN] * (column - len(looks))
                characters[column : column + len(text)] = text
                looks[column : column + len(text)] = [self._look] * len(text)
                column += len(text)
            if control == "\r":
                column = 0
            elif control == "\b":
                column = max(0, column - 1)
            elif _STYLE_CODE.fullmatch(control):
                self._style, self._look = _restyle(self._style, control)
            elif command := _COMMAND.fullmatch(control):
                number = int(command[1] or 0)
                if command[2] != "K":
                    column = _move(column, command[2], max(1, number))
                elif number == 1:  # Erase up to the cursor.
                    erased = min(column + 1, len(characters))
                    characters[:erased], looks[:erased] = " " * erased, [PLAIN] * erased
                else:  # Erase from the cursor, or the whole line.
                    kept = 0 if number else column
                    del characters[kept:], looks[kept:]
        spans, start = [], 0
        for look, same in groupby(looks):
            end = start + len(list(same))
            spans.append(Span("".join(characters[start:end]), look))
            start = end
        return spans


def shown_text(line: bytes) -> str:
    """Return a line as a terminal shows it, without its colours."""
    return "".join([span.text for span in Terminal().draw(line)])


def _move(column: int, command: str, count: int) -> int:
    target = {"C": column + count, "D": column - count, "G": count - 1}[command]
    # As at a terminal's right edge, so that a few bytes cannot make a huge line.
    return max(0, min(target, max(column, MAX_COLUMN)))


@lru_cache(maxsize=4096)
def _restyle(style: Style | None, code: str) -> tuple[Style, Look]:
    """Apply a colour code. rich reads only these: its decoder drops all that precedes a carriage return."""
    from rich.ansi import AnsiDecoder

    decoder = AnsiDecoder()
    decoder.style = style or decoder.style
    decoder.decode_line("\x1b[0m" if code == "\x1b[m" else code)
    style = decoder.style
    colour, background = (
        None if each is None or each.is_default else each.get_truecolor().hex for each in (style.color, style.bgcolor)
    )
    if style.reverse:
        colour, background = background, colour or "#808080"
    effects = tuple(name for name in ("bold", "dim", "italic", "underline", "strike") if getattr(style, name))
    return style, Look(colour, background, effects)

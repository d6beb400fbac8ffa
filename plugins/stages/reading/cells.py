"""One spelling for each value, however a program or a system has saved it."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal

_FLOAT_SPELLING = re.compile(r"-?\d{1,20}\.0+|-?\d(\.\d{1,30})?[eE]\+[01]?\d")


def plain_cell(text: str) -> str:
    if text.isascii() and text.isalnum():
        return text
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] == '"':  # Arrow keeps the quotes after a space, as in `a, "b"`
        text = text[1:-1]
    # macOS stores an accent apart from its letter, and web pages have no-break spaces.
    return _as_whole_number(unicodedata.normalize("NFC", text).replace("\xa0", " "))


def _as_whole_number(text: str) -> str:
    """Undo a float's spelling: pandas saves 3 as 3.0 if its column has a gap, and R 100000 as 1e+05."""
    if _FLOAT_SPELLING.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text

"""Finds text, or lines that look like errors, in a log. Each call stops after a short time and says where to go on."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from typing import NamedTuple

from ..views.log_file import BLOCK_BYTES, LogFile
from ..views.terminal_text import ESCAPE, shown_text

STRETCH_BYTES = 128 << 10
MAX_TEXT_CHARACTERS = 500
_NOT_A_FIGURE = r"(?![: \t]*(?:-?\d*\.\d+(?![\d.])|(?:0|[Nn]one)(?![^\r\n,;])))"  # as in "mean error: 0.03"
# Each starts with fixed text, for which Python scans ten times as fast as for one pattern with alternatives.
_ERROR_PATTERNS = [
    re.compile(pattern.encode())
    for pattern in (
        rf"ERROR(?<![\w/]ERROR)(?![\w=/]){_NOT_A_FIGURE}",
        rf"""rror(?x: (?<=[Ee]rror)(?<![_/-].rror)(?<![Nn]o\ error)(?:\ ?:|[!\]]|\[E|\ while\ ){_NOT_A_FIGURE}
            | (?<==error)\b | (?<="error)"(?!:) | (?<=Error)(?<![^\n\r]Error)\ (?!rate)[a-z] )""",
        r"FA(?<!\wFA)(?:TAL|ILED)(?![\w=]|: *0)",
        r"atal(?<=\b[Ff]atal)(?::| error)",
        r"CRITICAL(?<!\wCRITICAL)\b",
        r"Traceback \(most recent call last\)",
        r"Exception(?::| in thread)",
        r"panic(?::|ked at )",
        r"Segmentation fault",
        r"\(core dumped\)",
        r"Killed(?<!\wKilled)\b",
        r"ut of memory",
        r": (?:command not found|No such file or directory|Permission denied|No space left on device)",
    )
]

Finder = Callable[[bytes], int | None]
"""Returns where its first match starts in some UTF-8 text, or None."""


class SearchResult(NamedTuple):
    found: int | None
    """The start of the row that matches."""
    resume: int | None
    """Where to go on, if the time ran out. If both are None, the search has reached the log's end or start."""


def find_error(text: bytes) -> int | None:
    return min((match.start() for pattern in _ERROR_PATTERNS if (match := pattern.search(text))), default=None)


def text_finder(wanted: str) -> Finder:
    """Find literal text. Case matters only if it has a capital letter."""
    needle, ignores_case = wanted.encode(errors="replace"), wanted == wanted.lower()

    def find(text: bytes) -> int | None:
        if ignores_case:
            text = text.lower() if needle.isascii() else text.decode(errors="replace").lower().encode()
        return at if (at := text.find(needle)) >= 0 else None

    return find


def search(log: LogFile, find: Finder, offset: int, *, backward: bool, seconds: float) -> SearchResult:
    """Find the first row that starts at or after `offset` and matches, or the last that starts before it.

    What is searched is what a terminal shows: colours do not divide a match, and overwritten text is not found.
    """
    deadline, edge = time.monotonic() + seconds, log.piece_start(offset)
    if backward and edge < offset:
        edge = next((piece.end for piece in log.pieces(edge, min(log.size, edge + 2 * BLOCK_BYTES))), edge)
    for start, end in log.stretches(edge, STRETCH_BYTES, backward=backward):
        # A match in a huge line may run on into the next stretch.
        output = log.read(start, end + BLOCK_BYTES)
        if find(ESCAPE.sub(b"", output) if b"\x1b" in output else output) is not None:
            rows = [row for row in _matching_rows(log, find, start, end) if (row < offset) == backward]
            if rows:
                return SearchResult(rows[-1 if backward else 0], None)
        resume = start if backward else end
        if time.monotonic() >= deadline and 0 < resume < log.size:
            return SearchResult(None, resume)
    return SearchResult(None, None)


def _matching_rows(log: LogFile, find: Finder, start: int, end: int) -> list[int]:
    rows = []
    for piece in log.pieces(start, end):
        if not piece.is_overwritten:
            text = shown_text(piece.data).encode()
            rest = b"" if piece.data.endswith(b"\n") else log.read(piece.end, piece.end + BLOCK_BYTES)
            at = find(text + shown_text(rest.partition(b"\n")[0]).encode() if rest else text)
            if at is not None and at < len(text):
                rows.append(piece.start)
    return rows

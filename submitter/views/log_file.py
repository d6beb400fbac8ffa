"""Reads any part of a log as a terminal would show it, at a cost that does not depend on the log's size.

A log is divided into pieces, which are found the same way from wherever one starts to read. A piece ends after each
newline. Each aligned block of `BLOCK_BYTES` that has no newline also ends one, so a huge line is many short pieces.
A piece that is shown is a row. The others are the earlier states of a progress bar.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..store import files
from .terminal_text import ESCAPE, Span, Terminal

BLOCK_BYTES = 4096
MAX_ROWS, MAX_SHOWN_BYTES = 300, 32 << 10  # of one window
MAX_PASSED_BYTES = 4 << 20  # of progress bars, in one window
COLOUR_REACH_BYTES = 16 << 10  # how far back to look for a colour that is still switched on
_BAR_MARGIN_BYTES = 1024
_UP_AND_DOWN = b"\x1b[A\n"  # ends each state of a nested tqdm bar


class Piece(NamedTuple):
    start: int
    data: bytes
    is_overwritten: bool

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class Row(NamedTuple):
    start: int
    end: int
    lines_before: int
    """The number of newlines between the window's start and the row's."""
    ends_line: bool
    spans: list[Span]

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)


class Window(NamedTuple):
    """The rows between two byte offsets. Within a very long progress bar there may be none."""

    start: int
    end: int
    rows: list[Row]


class LogFile:
    """A log, up to the size that it had when it was opened."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)

    def read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(max(0, min(end, self.size) - start))

    def still_holds(self, data: bytes, offset: int) -> bool:
        """Check that bytes which were read earlier are still there. A role can overwrite its own log."""
        self._file.seek(offset)
        return self._file.read(len(data)) == data

    def piece_start(self, offset: int) -> int:
        """Return the start of the piece that holds this offset. At the end, that is the piece still being written."""
        offset = min(offset, self.size)
        for base in range(offset - offset % BLOCK_BYTES, -1, -BLOCK_BYTES):
            block = self.read(base, base + BLOCK_BYTES)
            if (newline := block.rfind(b"\n", 0, offset - base)) >= 0:
                return base + newline + 1
            if (cut := _cut(block)) and base + cut[0] <= offset:
                return base + cut[0]
        return 0

    def stretches(self, offset: int, length: int, *, backward: bool = False) -> Iterator[tuple[int, int]]:
        """Yield the bounds of whole pieces, about `length` bytes at a time, going on from where a piece starts."""
        while offset > 0 if backward else offset < self.size:
            target = max(0, offset - length) if backward else offset + length
            other = self.size if target >= self.size else self.piece_start(target)
            if not backward and other <= offset:  # The file was cut short meanwhile.
                return
            yield min(offset, other), max(offset, other)
            offset = other

    def pieces(self, start: int, end: int) -> Iterator[Piece]:
        """Yield the pieces of a stretch."""
        base = start - start % BLOCK_BYTES
        data = self.read(base, end - end % BLOCK_BYTES + BLOCK_BYTES)
        cuts = [
            (base + at + cut[0], cut[1])
            for at in range(0, len(data), BLOCK_BYTES)
            if (cut := _cut(data[at : at + BLOCK_BYTES])) and start < base + at + cut[0] <= end
        ]
        for stop, is_in_bar in [*cuts, (end, False)]:
            for line in io.BytesIO(data[start - base : stop - base]):
                yield Piece(start, line, line.endswith(_UP_AND_DOWN) if line.endswith(b"\n") else is_in_bar)
                start += len(line)

    def window_from(self, offset: int) -> Window:
        """Return a few screens of rows, starting with the one that holds this offset."""
        start = self.piece_start(offset)
        return self._window(start, self._window_edge(start, MAX_ROWS, backward=False))

    def window_before(self, offset: int, rows: int = MAX_ROWS) -> Window:
        """Return a few screens of the rows before the one that holds this offset, or the last ones if none holds it."""
        end = self.size if offset >= self.size else self.piece_start(offset)
        return self._window(self._window_edge(end, rows, backward=True), end)

    def _window_edge(self, offset: int, rows: int, *, backward: bool) -> int:
        edge, shown_bytes = offset, 0
        for stretch in self.stretches(offset, MAX_SHOWN_BYTES, backward=backward):
            for piece in reversed(list(self.pieces(*stretch))) if backward else self.pieces(*stretch):
                edge = piece.start if backward else piece.end
                if not piece.is_overwritten:
                    rows, shown_bytes = rows - 1, shown_bytes + len(piece.data)
                if rows <= 0 or shown_bytes >= MAX_SHOWN_BYTES or abs(edge - offset) >= MAX_PASSED_BYTES:
                    return edge
        return edge

    def _window(self, start: int, end: int) -> Window:
        terminal, rows, lines, drawn_to = Terminal(), [], 0, 0
        for piece in self.pieces(start, end):
            ends_line = piece.data.endswith(b"\n")
            if not piece.is_overwritten:
                if drawn_to < piece.start:
                    terminal.pass_over(self.read(max(drawn_to, piece.start - COLOUR_REACH_BYTES), piece.start))
                rows.append(Row(piece.start, drawn_to := piece.end, lines, ends_line, terminal.draw(piece.data)))
            lines += ends_line
        return Window(start, end, rows)


def _cut(block: bytes) -> tuple[int, bool] | None:
    """Say where a full block with no newline ends a piece, and whether that piece is overwritten."""
    if len(block) < BLOCK_BYTES or b"\n" in block:
        return None
    # The margin leaves a whole state of the bar after the cut, and tells a bar from a long line that ends in \r\n.
    if (carriage_return := block.rfind(b"\r", 0, -_BAR_MARGIN_BYTES)) >= 0:
        return carriage_return, True
    at = BLOCK_BYTES - 1
    if (escape := ESCAPE.match(block, max(0, block.rfind(b"\x1b")))) and escape.end() > at:
        return escape.start(), False
    while at > BLOCK_BYTES - 4 and block[at] & 0xC0 == 0x80:  # within a UTF-8 character
        at -= 1
    return at, False


@contextmanager
def open_log(path: Path | None) -> Iterator[LogFile]:
    """Open a log. A task that has printed nothing has no file, and that reads as an empty log."""
    with files.retry_if_stale(lambda: path.open("rb") if path and path.is_file() else io.BytesIO()) as file:
        yield LogFile(file)


def log_tail(path: str | Path, lines: int = 12, max_characters: int = 4000) -> str:
    """Return the last lines of a log as a terminal shows them, without colours. Empty if it cannot be read."""
    try:
        with open_log(Path(path)) as log:
            rows = log.window_before(log.size, lines).rows
    except OSError:
        return ""
    text = "".join(row.text + "\n" * row.ends_line for row in rows).rstrip()
    return text if len(text) <= max_characters else f"…{text[1 - max_characters :]}"

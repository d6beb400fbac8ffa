"""Reading the data lines of a text file, whatever its compression, encoding and line ends."""

from __future__ import annotations

import codecs
import gzip
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import compute

from submitter.stage import InputError, decode_text

from ..arrays import Int64s
from ..task_helpers import log

GZIP_MAGIC = b"\x1f\x8b"
BLANK_OR_COMMENT = r'^[\s,;|"]*$|^\s*(#|%\s)'
SPREADSHEET_ERROR = r"^#(N/A|(NULL|DIV/0|VALUE|REF|NUM)!|NAME\?)"
TRAILING_COMMENT = r'[ \t]+# [^"\t,;\n]*\n'
WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}
"""Maps each byte that `surrogateescape` has escaped to its character in Windows-1252."""
ERROR_HANDLER = "dag-submitter-table"
SAVE_AS_TEXT = "Save it as CSV in UTF-8."


@dataclass(frozen=True)
class Lines:
    """Lines of a file, with their line numbers."""

    text: pa.LargeBinaryArray
    """UTF-8, each with its line end."""
    numbers: Int64s

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice) -> Lines:
        return Lines(self.text[part], self.numbers[part])

    def strings(self) -> list[str]:
        return [line.decode().rstrip("\n") for line in self.text.to_pylist()]

    def joined(self) -> pa.Buffer:
        """Return all lines as one buffer, without copying."""
        _, offsets, data = self.text.buffers()
        bounds = np.frombuffer(offsets, np.int64)[self.text.offset :]
        return data[int(bounds[0]) : int(bounds[len(self)])]


def read_lines(path: Path) -> Lines:
    """Read all lines except blank rows and comments. There may be tens of millions, so Arrow does the filtering."""
    codecs.register_error(ERROR_HANDLER, partial(_on_invalid_bytes, path))
    data = decode_text(_read_bytes(path), ERROR_HANDLER).encode()
    if b"\0" in data:
        raise InputError("not a text file", SAVE_AS_TEXT, file=path)
    if not data.endswith(b"\n"):
        data += b"\n"
    characters = np.frombuffer(data, np.uint8)
    bounds = np.concatenate([[0], np.flatnonzero(characters == ord("\n")) + 1])
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    text = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)

    # A line that starts with a letter or a digit holds data, so only the others are matched against the patterns.
    is_not_alphanumeric = np.array([not chr(byte).isalnum() for byte in range(256)])
    candidates = np.flatnonzero(is_not_alphanumeric[characters[bounds[:-1]]])
    candidate_text = text.take(candidates)
    matches = compute.and_not(
        compute.match_substring_regex(candidate_text, BLANK_OR_COMMENT),
        compute.match_substring_regex(candidate_text, SPREADSHEET_ERROR),
    )
    keep = np.ones(len(text), bool)
    keep[candidates] = ~matches.to_numpy(zero_copy_only=False)
    if not keep.all():
        text = text.filter(keep)
    if b" # " in data or b"\t# " in data:
        text = compute.replace_substring_regex(text, TRAILING_COMMENT, "\n")
    return Lines(text, np.flatnonzero(keep) + 1)


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if data.startswith(GZIP_MAGIC) else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"damaged gzip data ({error})", "Copy or compress it again.", file=path) from error
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", "Check its permissions.", file=path) from error


def _on_invalid_bytes(path: Path, error: UnicodeError) -> tuple[str, int]:
    """Handle a decoding error: read bytes that are not UTF-8 as Windows-1252, and refuse damaged UTF-16 or UTF-32.

    Ids and categories are only compared with each other, so a wrong code page changes only how they are shown.
    """
    assert isinstance(error, UnicodeDecodeError)
    line = decode_text(error.object[: error.start], "replace").count("\n") + 1
    if error.encoding != "utf-8":
        raise InputError(f"damaged {error.encoding.upper()} text", SAVE_AS_TEXT, file=path, place=f"line {line}")
    log(f"warning: {path.name}, line {line}: reading the bytes that are not UTF-8 as Windows-1252")
    # Take all the rest at once. That gives one warning, and is much faster than a call for each byte.
    rest = error.object[error.start :].decode(errors="surrogateescape")
    return rest.translate(WINDOWS_1252), len(error.object)

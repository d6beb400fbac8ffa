"""The lines of a text file that hold data, whatever its compression, encoding and line ends."""

from __future__ import annotations

import codecs
import gzip
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import compute

from submitter.stage import InputError

from ..arrays import Int64s
from ..log import log

GZIP_MAGIC = b"\x1f\x8b"
MARKED_ENCODINGS = {  # UTF-32 comes first because its little-endian mark begins like UTF-16's
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
BLANK_OR_COMMENT = r'^[\s,;|"]*$|^\s*(#|%\s)'
SPREADSHEET_ERROR = r"^#(N/A|(NULL|DIV/0|VALUE|REF|NUM)!|NAME\?)"
TRAILING_COMMENT = r'[ \t]+# [^"\t,;\n]*\n'
WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(128, 256)}
"""For the bytes that the `surrogateescape` handler has set aside."""
SAVE_AS_TEXT = "Save it as CSV in UTF-8."


@dataclass(frozen=True)
class Lines:
    text: pa.LargeBinaryArray
    """UTF-8, each with its line end."""
    numbers: Int64s

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, share: slice) -> Lines:
        return Lines(self.text[share], self.numbers[share])

    def strings(self) -> list[str]:
        return [line.decode().rstrip("\n") for line in self.text.to_pylist()]

    def joined(self) -> pa.Buffer:
        _, offsets, data = self.text.buffers()
        bounds = np.frombuffer(offsets, np.int64)[self.text.offset :]
        return data[int(bounds[0]) : int(bounds[len(self)])]


def read_lines(path: Path) -> Lines:
    """All but blank rows and comments. Arrow does the work, since there may be tens of millions."""
    data = _as_utf8(_read_bytes(path), path)
    if b"\r" in data:
        data = re.sub(rb"\r+\n?", b"\n", data) if b"\r\r\n" in data else data.replace(b"\r\n", b"\n")
        data = data.replace(b"\r", b"\n")
    if not data.endswith(b"\n"):
        data += b"\n"
    characters = np.frombuffer(data, np.uint8)
    bounds = np.concatenate([[0], np.flatnonzero(characters == ord("\n")) + 1])
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    text = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)

    can_hold_no_data = np.array([not chr(byte).isalnum() for byte in range(256)])
    suspects = np.flatnonzero(can_hold_no_data[characters[bounds[:-1]]])
    suspect_text = text.take(suspects)
    matches = compute.and_not(
        compute.match_substring_regex(suspect_text, BLANK_OR_COMMENT),
        compute.match_substring_regex(suspect_text, SPREADSHEET_ERROR),
    )
    keep = np.ones(len(text), bool)
    keep[suspects] = ~matches.to_numpy(zero_copy_only=False)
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


def _as_utf8(data: bytes, path: Path) -> bytes:
    if not data.isascii() or b"\0" in data:
        # Files that were joined keep their marks.
        data = _decode(data, path).lstrip("\ufeff").replace("\n\ufeff", "\n").encode()
    if b"\0" in data:
        raise InputError("not a text file", SAVE_AS_TEXT, file=path)
    return data.removesuffix(b"\x1a")  # the end of a file in DOS


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for marks, name in MARKED_ENCODINGS.items() if data.startswith(marks)), "utf-8")
    if encoding == "utf-8" and data[:2].count(0) == 1:  # UTF-16 without a mark, starting with an ASCII character
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        if encoding != "utf-8":
            raise InputError(
                f"damaged {encoding.upper()} text", SAVE_AS_TEXT, file=path, place=f"line {line}"
            ) from error
    # Ids and categories are only compared with each other, so another code page changes nothing but their looks.
    log(f"warning: {path.name}, line {line}: reading the bytes that are not UTF-8 as Windows-1252")
    return data.decode(errors="surrogateescape").translate(WINDOWS_1252)

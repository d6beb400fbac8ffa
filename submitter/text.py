"""Reads text files as editors on any system save them."""

from __future__ import annotations

import codecs
import os

from .errors import InputError

MOST_BYTES = 256 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str]) -> str:
    """The text, with every line ending in a plain newline."""
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        raise InputError("no such file", "Check the path.", file=path) from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", "Name a readable file.", file=path) from None
    if len(data) > MOST_BYTES:
        raise InputError(f"is larger than the limit of {MOST_BYTES >> 20} MB", "Split it.", file=path)
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Guessing a code page would silently change file names and commands.
        line = data.count(b"\n", 0, error.start) + 1
        cause = f"byte 0x{data[error.start]:02x} is not valid {encoding.removesuffix('-sig').upper()}"
        raise InputError(cause, "Save the file as UTF-8.", file=path, place=f"line {line}") from None
    if "\0" in text:
        raise InputError("is not a text file", "Save it as UTF-8 text.", file=path)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if len(data) >= 4 and data[:4].count(0) == 2:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def read_items(path: str) -> list[str]:
    """One item a line, byte for byte. Blank lines are no items."""
    return [line for line in read_text(path).split("\n") if line.strip()]

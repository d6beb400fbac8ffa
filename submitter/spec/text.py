"""Reads text files as editors on any system save them."""

from __future__ import annotations

import codecs
import os

from ..errors import InputError

MAX_BYTES = 64 << 20
MAX_ITEMS = 1_000_000
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DOS_END_OF_FILE = "\x1a"


class NotUnicode(InputError):
    """A code page is not guessed, because a wrong guess would silently change file names and commands."""

    def __init__(self, path: str | os.PathLike[str], data: bytes, encoding: str, start: int) -> None:
        line = _plain_lines(data[:start].decode(encoding, "replace")).count("\n") + 1
        cause = f"byte 0x{data[start]:02x} is not valid {encoding.upper()}"
        super().__init__(cause, "Save the file as UTF-8.", file=path, place=f"line {line}")
        self.legible = _plain_lines(data.decode(encoding, "replace"))
        """The text, with U+FFFD for what cannot be read."""


def read_text(path: str | os.PathLike[str]) -> str:
    """The text, with every line ending in a plain newline."""
    data = _read_bytes(path)
    encoding = _encoding_of(data)
    if "\0" in data.decode(encoding, "replace"):
        raise InputError("is not a text file", "Save it as UTF-8 text.", file=path)
    try:
        return _plain_lines(data.decode(encoding))
    except UnicodeDecodeError as error:
        raise NotUnicode(path, data, encoding, error.start) from None


def read_items(path: str | os.PathLike[str]) -> list[str]:
    """One item a line, byte for byte. Blank lines are no items."""
    text, start = read_text(path), 0
    items: list[str] = []
    while start < len(text):
        # A piece at a time, so that a list far over the limit is never held whole.
        end = text.find("\n", start + MAX_ITEMS) + 1 or len(text)
        items += filter(str.strip, text[start:end].split("\n"))
        if len(items) > MAX_ITEMS:
            cause = f"it is over the limit of {MAX_ITEMS:,} items"
            raise InputError(cause, "Give each chunk several of them.", file=path)
        start = end
    return items


def _read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise InputError("no such file", "Check the path.", file=path) from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", "Name a readable file.", file=path) from None
    if len(data) > MAX_BYTES:
        raise InputError(f"is larger than the limit of {MAX_BYTES >> 20} MB", "Split it.", file=path)
    return data


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data[:2].count(0) == 1:  # no mark, and an ASCII character first
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def _plain_lines(text: str) -> str:
    # Windows turns a line end into CR CR LF when it converts it twice, and joined files keep their marks.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix(_DOS_END_OF_FILE)

"""Reads text files as editors on any system save them."""

from __future__ import annotations

import json
import os

from ..errors import InputError

MAX_BYTES = 64 << 20
MAX_ITEMS = 1_000_000
MAX_CHUNKS = 10_000_000
MAX_ARGUMENT_BYTES = 131_000
"""Linux takes 128 KB for one argument or environment variable, with its name."""
_DOS_END_OF_FILE = "\x1a"


def is_too_long(text: str) -> bool:
    """Whether the text cannot be passed to a program as one argument or variable."""
    return 4 * len(text) > MAX_ARGUMENT_BYTES and len(text.encode(errors="surrogateescape")) > MAX_ARGUMENT_BYTES


class NotUnicode(InputError):
    """The file is not valid Unicode. We guess no code page, since a wrong guess would change names and commands."""

    def __init__(self, path: str | os.PathLike[str], error: UnicodeDecodeError, legible: str) -> None:
        line = decode_text(error.object[: error.start], "replace").count("\n") + 1
        cause = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}"
        super().__init__(cause, "Save the file as UTF-8.", file=path, place=f"line {line}")
        self.legible = legible
        """The text, with U+FFFD in place of the invalid bytes."""


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and make every line end a newline. `errors` is as for `bytes.decode`."""
    # Despite its module, `detect_encoding` suits any text: it looks only at the byte order mark and at zero bytes.
    text = data.decode(json.detect_encoding(data), errors)
    if "\r" in text:  # CR CR LF is a line end that was converted for Windows twice
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Concatenated files keep their byte order marks.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix(_DOS_END_OF_FILE)


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a text file. One that is binary, too large or not valid Unicode is refused."""
    data = _read_bytes(path)
    legible = decode_text(data, "replace")
    if "\0" in legible:
        raise InputError("is not a text file", "Save it as UTF-8 text.", file=path)
    try:
        return decode_text(data) if "\ufffd" in legible else legible
    except UnicodeDecodeError as error:
        raise NotUnicode(path, error, legible) from None


def read_items(path: str | os.PathLike[str]) -> list[str]:
    """Read a list with one item on each line. Blank lines are skipped, and spaces in an item are kept."""
    text, start = read_text(path), 0
    items: list[str] = []
    while start < len(text):
        # Split a piece at a time, so that a list far over the limit is refused before it fills the memory.
        end = text.find("\n", start + MAX_ITEMS) + 1 or len(text)
        items += filter(str.strip, text[start:end].split("\n"))
        if len(items) > MAX_ITEMS:
            cause = f"it is over the limit of {MAX_ITEMS:,} items"
            raise InputError(cause, "Give each chunk several of them.", file=path)
        start = end
    if any(map(is_too_long, items)):
        raise InputError("an item is over the system's limit of 128 KB", "Write one item on each line.", file=path)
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

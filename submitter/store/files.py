"""Reads and writes the work folder's files. `create` and `replace` are atomic, also on NFS and Lustre."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

encode = json.JSONEncoder(separators=(",", ":")).encode


def to_bytes(text: str) -> bytes:
    """Encode text for the locale or, where that cannot hold it, as UTF-8."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def read_json(path: str) -> Any:
    """The file's content, or None if there is no such file."""
    try:
        with open(path, "rb") as file:
            return json.loads(file.read())
    except FileNotFoundError:
        return None


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def temporary_name(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{folder}/.{name}.{os.urandom(6).hex()}"


def _write_temporary(path: str, text: str, mode: int) -> str:
    temporary = temporary_name(path)
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(to_bytes(text))
            file.flush()
            # Without this, a power cut can leave the final name with no content.
            os.fsync(descriptor)
    except OSError as error:
        os.unlink(temporary)
        raise OSError(error.errno, error.strerror, path) from None
    return temporary


def replace(path: str, text: str, mode: int = 0o666) -> None:
    os.replace(_write_temporary(path, text, mode), path)


def create(path: str, text: str) -> bool:
    """Write a file unless it exists. Of many callers on many hosts, exactly one gets True."""
    temporary = _write_temporary(path, text, 0o666)
    try:
        os.link(temporary, path)
    except FileExistsError:
        # NFS reports this for a link that it made, when its first reply was lost.
        return os.stat(temporary).st_nlink == 2
    finally:
        os.unlink(temporary)
    return True


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def remove_if_empty(path: str) -> None:
    if os.path.exists(path) and not os.path.getsize(path):
        remove(path)


def list_names(folder: str) -> list[str]:
    """A folder's entries, except those still being written."""
    try:
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def last_lines(path: str, count: int, max_bytes: int = 16384) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - max_bytes))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-count:])
    except OSError:
        return ""

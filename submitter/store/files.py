"""Reads and writes the work folder's files. `create` and `replace` are atomic, also on NFS and Lustre."""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ..planning.paths import to_bytes as to_bytes

T = TypeVar("T")
STALE_PAUSES_S = (0.0, 0.01, 0.1, 0.5, 2.0)

encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def retry_if_stale(action: Callable[..., T], *arguments: Any) -> T:
    """Call a function, and again after ESTALE: NFS's error for a file that another host has replaced or removed."""
    for pause_s in STALE_PAUSES_S:
        try:
            return action(*arguments)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause_s)
    return action(*arguments)


def drop_cached(path: str) -> None:
    """Make this host forget what it has cached of a file: its size, or that it is missing."""
    folder = os.path.dirname(path)
    with suppress(OSError):
        # NFS asks its server when a folder is opened, and FUSE when a name is about to be made.
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        os.link(folder, path)  # This always fails, because a folder cannot be linked.


def _read_from(path: str, offset: int) -> bytes:
    with open(path, "rb") as file:
        if offset:
            file.seek(offset if offset > 0 else max(0, os.fstat(file.fileno()).st_size + offset))
        return file.read()


def read_bytes(path: str, offset: int = 0, *, fresh: bool = False) -> bytes | None:
    """The file's content from `offset` on, or None if there is no such file. A negative offset counts from the end.

    A host can remember for a minute that a file was missing. With `fresh`, that is checked with the server.
    """
    try:
        return retry_if_stale(_read_from, path, offset)
    except FileNotFoundError:
        if not fresh:
            return None
    drop_cached(path)
    return read_bytes(path, offset)


def read_json(path: str, *, fresh: bool = False) -> Any:
    """The file's content, or None if there is no such file. `fresh` is as for `read_bytes`."""
    with suppress(ValueError):
        return None if (data := read_bytes(path, fresh=fresh)) is None else json.loads(data)
    # A file that another host has replaced can be cut to the cached size of the old one.
    drop_cached(path)
    return None if (data := read_bytes(path)) is None else json.loads(data)


def size(path: str) -> int | None:
    """The file's size in bytes, or None if there is no such file."""
    try:
        return retry_if_stale(os.stat, path).st_size
    except FileNotFoundError:
        return None


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def temporary_name(path: str) -> str:
    folder, name = os.path.split(path)
    return f"{folder}/.{name}.{os.urandom(6).hex()}"


def is_temporary_name(name: str) -> bool:
    return (
        name.startswith(".") and len(suffix := name.rpartition(".")[2]) == 12 and not suffix.strip("0123456789abcdef")
    )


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
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise OSError(errno.EMLINK, "its file system has no hard links", path) from None
        raise
    finally:
        os.unlink(temporary)
    return True


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        retry_if_stale(os.unlink, path)


def remove_tree(path: str) -> None:
    """Remove a file, or a folder with all that is in it, even if a task has left parts of it read-only."""
    if os.path.islink(path) or not os.path.isdir(path):
        return remove(path)
    import shutil

    try:
        return shutil.rmtree(path)
    except PermissionError:
        folders = [path]
        for folder in folders:
            os.chmod(folder, 0o700)
            with os.scandir(folder) as entries:
                folders += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        return shutil.rmtree(path)


def move(source: str, target: str) -> None:
    """Move a file or folder, also if it is read-only or the target is on another file system."""
    import shutil

    os.makedirs(os.path.dirname(target), exist_ok=True)
    remove_tree(target)
    # Moving a folder rewrites its entry for "..".
    if os.path.isdir(source) and not os.path.islink(source) and not os.access(source, os.W_OK):
        os.chmod(source, os.stat(source).st_mode | 0o200)
    shutil.move(source, target)


def is_same_file(then: str, now: str) -> bool:
    """Whether a stored path still leads to the file or folder at `now`, which must exist."""
    return os.path.exists(then) and os.path.samefile(then, now)


def remove_if_empty(path: str) -> None:
    with suppress(OSError):
        if size(path) == 0:
            remove(path)


def list_names(folder: str) -> list[str]:
    """A folder's entries, except those still being written."""
    try:
        return [name for name in retry_if_stale(os.listdir, folder) if not name.startswith(".")]
    except FileNotFoundError:
        return []


def with_script_file(argv: list[str], log: str) -> list[str]:
    """Move a bash script that is too long to be an argument into a file beside the log, which bash then reads."""
    for index, word in enumerate(argv):
        if len(word) > 30_000 and len(to_bytes(word)) > 131_000 and argv[index - 2 : index] == ["pipefail", "-c"]:
            from shlex import quote

            os.makedirs(os.path.dirname(log), exist_ok=True)
            replace(script := f"{log.removesuffix('.log')}.{index}.sh", word)
            argv = [*argv[:index], f'eval "$(< {quote(script)})"', *argv[index + 1 :]]
    return argv


def last_lines(path: str, count: int, max_bytes: int = 16384) -> str:
    try:
        data = read_bytes(path, -max_bytes) or b""
    except OSError:
        return ""
    return "\n".join(data.decode(errors="replace").splitlines()[-count:])


def last_traceback(log: str) -> str:
    """The Python traceback with which a log ends, with those that led to it. Empty if there is none."""
    text, start = last_lines(log, 200), "Traceback (most recent call last):"
    return text[text.index(start) :] if start in text else ""

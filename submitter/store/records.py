"""The record of the files that a task read and wrote, and how it is checked against the disk. The runner imports this.

Size and time decide when they agree with the record. When only the time differs, the content decides.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .files import retry_if_stale

FileRecord = list[Any]
"""A path, a size, a modification time in nanoseconds and a digest of the content, which may be ""."""
ANY_SIZE = -1
"""The size in the record of something that only has to exist, such as an empty folder."""
MAX_HASHED_BYTES = 2 << 30
"""How much is read for one record, the smallest files first. Size and time alone decide about the rest."""
_BLOCK_BYTES = 1 << 20
_SECOND = 10**9

Flaw = Literal["inputs_changed", "folder_removed"]


class TaskFiles(NamedTuple):
    """The files of one task or, as a node's shared record, those that belong to no single chunk."""

    attempt: int = 0
    """The attempt that succeeded, or 0. In a shared record: 0 if all chunks were done, else `attempts_so_far`."""
    own: Sequence[FileRecord] = ()
    """Paths start from the node's output folder."""
    outputs: Sequence[FileRecord] = ()
    """Declared outputs elsewhere. Paths start from the pipeline's folder, as they do below."""
    written: Mapping[str, bool | None] | None = None
    """The outputs that the attempt wrote, or was about to, each with whether it was new. None takes one back."""
    shared: Sequence[Any] | None = None
    """For a node's only task: the row of the node's shared record."""
    inputs: Sequence[FileRecord] = ()
    """The inputs that this task was the first to hash."""
    holds_path: Sequence[str] | None = None
    """The project's folder at the time, and a file that has that path in it."""
    flaw: Flaw | None = None
    """Why the chunk, or with `folder_removed` the whole node, must not be reused."""
    batch: Sequence[int] = ()
    """The first and the last chunk of the process that made it, if that took several."""

    def row(self) -> Sequence[Any]:
        """The fields for JSON, without the empty ones at the end."""
        count = len(self)
        while count > 1 and not self[count - 1]:
            count -= 1
        return self[:count]


def list_files(
    base: str, names: Iterable[str], skip: Collection[str] = (), follow: Collection[str] = ()
) -> list[FileRecord]:
    """Make records, with no digests, of these paths and all inside them. Links to folders need `follow`."""
    records: list[FileRecord] = []
    todo = list(names)
    for name in todo:
        path = name if name[:1] == "/" else f"{base}/{name}"
        try:
            status = retry_if_stale(os.lstat, path)
            if stat.S_ISLNK(status.st_mode) and (os.path.exists(path) if name in follow else os.path.isfile(path)):
                status = retry_if_stale(os.stat, path)
            entries = retry_if_stale(os.listdir, path) if stat.S_ISDIR(status.st_mode) else None
        except PermissionError:
            records.append([name, ANY_SIZE, 0, ""])
            continue
        except (FileNotFoundError, NotADirectoryError):
            continue
        if entries or (entries is not None and not name):
            # NFS keeps a deleted file under a name of its own while it is open, and Python writes its cache anywhere.
            inside = (f"{name}/{e}" if name else e for e in sorted(entries) if e[:4] != ".nfs" and e != "__pycache__")
            todo += [entry for entry in inside if entry not in skip]
        elif stat.S_ISREG(status.st_mode):
            records.append([name, status.st_size, status.st_mtime_ns, ""])
        else:
            records.append([name, ANY_SIZE, 0, ""])
    return records


class Hasher:
    """Adds digests to records, up to MAX_HASHED_BYTES in all, and notices files that have a given path in them."""

    def __init__(self, roots: Mapping[bytes, str] | None = None, max_bytes: int | None = None) -> None:
        """`roots` are the paths to look for, each by its bytes."""
        self._left_bytes = MAX_HASHED_BYTES if max_bytes is None else max_bytes
        self._roots = roots or {}
        self.holds_path: list[str] | None = None

    def add_digests(self, base: str, records: Sequence[FileRecord]) -> Sequence[FileRecord]:
        for record in sorted(records, key=lambda record: record[1]) if len(records) > 1 else records:
            if 0 < record[1] <= self._left_bytes:
                self._left_bytes -= record[1]
                record[3] = self.digest(base, record)
            if self._roots and record[1] == ANY_SIZE:
                self._note_link(base, record[0])
        return records

    def digest(self, base: str, record: Sequence[Any]) -> str:
        """Hash a file. Returns "" if it cannot be read, or does not have the record's size and time."""
        import hashlib  # Slow to load, and many runners never need it.

        name, hashed, tail = record[0], hashlib.sha256(), b""
        path = name if name[:1] == "/" else f"{base}/{name}"
        try:
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NOFOLLOW)
            except OSError:
                descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
                self._note_link(base, name)
        except OSError:
            return ""
        try:
            for left in range(record[1], 0, -_BLOCK_BYTES):
                hashed.update(block := os.read(descriptor, min(left, _BLOCK_BYTES)))
                if self._roots and not self.holds_path:
                    self._note_roots(tail + block if tail else block, name)
                    tail = block[-4096:]
            status = os.fstat(descriptor)
        except OSError:
            return ""
        finally:
            os.close(descriptor)
        return hashed.hexdigest()[:24] if (status.st_size, status.st_mtime_ns) == (record[1], record[2]) else ""

    def _note_link(self, base: str, name: str) -> None:
        if os.path.islink(path := os.path.join(base, name)):
            self._note_roots(os.fsencode(os.readlink(path)), name)

    def _note_roots(self, data: bytes, name: str) -> None:
        for encoded, root in self._roots.items():
            if encoded in data:
                self.holds_path = [root, name]


def is_same_time(recorded_ns: int, found_ns: int) -> bool:
    """Whether two times agree. Archives and some copies cut a time to whole seconds."""
    return found_ns in (recorded_ns, recorded_ns - recorded_ns % _SECOND)


class Change(NamedTuple):
    path: str
    what: Literal["is missing", "has changed"]

    def of_input(self, cwd: str) -> str:
        what = "has gone" if self.what == "is missing" else self.what
        return f"its input {shown(self.path, cwd)} {what} since the run was submitted"


class Checker:
    """Compares records with the disk. A file that has only a new time gets that time in its record."""

    def __init__(self) -> None:
        self.new_times = 0

    def first_change(self, base: str, records: Iterable[FileRecord], *, are_inputs: bool = False) -> Change | None:
        """Find a file that is gone or has other content. An empty input is a stamp, so its time is its content."""
        for record in records:
            name = record[0]
            path = name if name[:1] == "/" else f"{base}/{name}"
            try:
                status = retry_if_stale(os.stat, path)
            except OSError as error:
                if record[1] == ANY_SIZE and (os.path.lexists(path) or isinstance(error, PermissionError)):
                    continue
                return Change(path, "is missing")
            if (status.st_mtime_ns == record[2] and status.st_size == record[1]) or record[1] == ANY_SIZE:
                continue
            if status.st_size != record[1] or not self._has_content(base, record, status.st_mtime_ns, are_inputs):
                return Change(path, "has changed")
            record[2] = status.st_mtime_ns
            self.new_times += 1
        return None

    @staticmethod
    def _has_content(base: str, record: FileRecord, mtime_ns: int, is_input: bool) -> bool:
        if record[3]:
            return bool(Hasher().digest(base, [record[0], record[1], mtime_ns]) == record[3])
        return is_same_time(record[2], mtime_ns) or (record[1] == 0 and not is_input)

    def of_task(self, record: TaskFiles, out: str, cwd: str) -> Change | None:
        return self.first_change(out, record.own) or (
            self.first_change(cwd, record.outputs) if record.outputs else None
        )


def shown(path: str, cwd: str) -> str:
    """A path as messages and records give it: from the pipeline's folder, if it is inside that."""
    return os.path.normpath(os.path.join(cwd, path)).removeprefix(f"{cwd}/")

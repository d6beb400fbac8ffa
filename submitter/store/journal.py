"""A runner's journal: a header line, then one line when a task starts and one when it ends.

A line that starts with a tab is the record of the task's files. It comes just before the start or the end.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, TypedDict, cast

from ..processes import ProcessId
from . import files
from .records import TaskFiles

Reason = Literal[
    "exit",
    "signal",
    "timeout",
    "out_of_memory",
    "missing_output",
    "changed_input",
    "cannot_start",
    "lost",
    "parked",
    "refused",
    "cancelled",
    "preempted",
    "skipped",  # Its `when` said no.
    "checkpointed",  # It was told to save its work, and starts again.
    "bundle_ended",  # Its bundle was killed or ran out of time, for which the task may not be to blame.
    "interrupted",  # The runner was told to stop. A verdict may give the cause later.
]
"""Why an attempt did not succeed."""
JournalEnd = Literal["finished", "stopped"]


class JournalHeader(TypedDict, total=False):
    """The first line."""

    restart: str
    """On a cluster: how often the scheduler had restarted the array element."""
    stops_within_s: float
    """On a cluster: how long the runner may take to see that its claim is revoked, and to end its task."""
    process: ProcessId
    """On one machine, and in a bundle: the worker."""
    allocation: tuple[str, str, int, float]
    """Of a bundle: its job's name in the scheduler, its host, its slots, and when it started."""


class JournalFooter(TypedDict, total=False):
    """The last line. After `stopped`, a scheduler may still start the element again."""

    end: JournalEnd
    ended: float
    """When a bundle ended."""


class Attempt(NamedTuple):
    """One try at a task. The fields from `ended` on are None while it runs."""

    number: int
    host: str | None = None
    job: str | None = None
    started: float | None = None
    slots: int | None = None
    gpus: int | None = None
    memory_mb: int | None = None
    time_s: int | None = None
    ended: float | None = None
    exit_code: int | None = None
    reason: Reason | None = None
    detail: str | None = None
    peak_mb: float | None = None
    cpu_s: float | None = None

    @property
    def succeeded(self) -> bool:
        return self.ended is not None and self.reason is None


class TaskRecord(NamedTuple):
    """The line that is written when an attempt starts, and again when it ends."""

    node: int
    chunk: int
    attempt: Attempt


class JournalWriter:
    def __init__(self, path: str, *, sync: bool) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC)
        self._sync = sync

    @classmethod
    def claim(cls, path: str, header: JournalHeader, *, sync: bool) -> JournalWriter | None:
        """Create the journal, which claims its work. Returns None if another runner was first."""
        return cls(path, sync=sync) if files.create(path, files.encode(header) + "\n") else None

    def write(
        self, node: int, chunk: int, attempt: Attempt, record: TaskFiles | None = None, *, in_batch: bool = False
    ) -> None:
        # A record and a start are indented, so that a reader can pass over them unparsed. A batch's starts overlap.
        lines = f"\t{files.encode([node, chunk, *record.row()])}\n" if record else ""
        row = files.encode([node, chunk, *(attempt if attempt.ended else attempt[:8])])
        self._append(f"{lines}{row}\n" if attempt.ended or in_batch else f"{lines} {row}\n")
        if self._sync and attempt.ended:
            os.fsync(self._descriptor)

    def close(self, *, stopped: bool = False, ended: float | None = None) -> None:
        footer = JournalFooter(end="stopped" if stopped else "finished")
        self._append(files.encode({**footer, "ended": ended} if ended else footer) + "\n")
        os.close(self._descriptor)

    def _append(self, lines: str) -> None:
        try:
            files.write_all(self._descriptor, lines.encode())
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None


class JournalReader:
    """Reads a journal as it grows. Each `read` returns the records that are new."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.header: JournalHeader = {}
        self.end: JournalEnd | None = None
        self.ended: float | None = None
        self.is_damaged = False
        self._offset = 0
        self._record_lines: list[bytes] = []

    def read(self) -> list[TaskRecord]:
        if not (data := files.read_bytes(self.path, self._offset, fresh=True)):
            return []
        # Zero bytes are damage, or content that NFS has yet to show. So we read past them, and next time start there.
        self._offset += data.partition(b"\0")[0].rfind(b"\n") + 1
        data = data[: data.rfind(b"\n") + 1]
        if has_zeros := b"\0" in data:
            data = re.sub(rb"\0+", b"\n", data)
        lines = data.split(b"\n")[:-1]
        self._record_lines += [line for line in lines if line[:1] == b"\t"] if b"\t" in data else ()
        # A runner runs one task at a time, so every indented start but the last is repeated by its end.
        wanted = [line for line in lines[:-1] if line[:1] not in b" \t"] + lines[-1:]
        rows = _parse(wanted)
        self.is_damaged |= len(rows) < len(wanted) or (has_zeros and b'{"end"' in lines[-1])
        if rows and not self.header and isinstance(rows[0], dict) and rows[0].keys() & {"process", "restart"}:
            self.header = cast("JournalHeader", rows[0])
        if rows and isinstance(rows[-1], dict):
            self.end, self.ended = rows[-1].get("end"), rows[-1].get("ended")
        new = tuple.__new__  # Twice as fast as a named tuple's own constructor.
        return [
            new(TaskRecord, (row[0], row[1], new(Attempt, row[2:]) if len(row) == _END_LENGTH else Attempt(*row[2:])))
            for row in rows
            if type(row) is list and _is_record(tuple(map(type, row)))
        ]

    def take_files(self) -> list[tuple[int, int, TaskFiles]]:
        """Return the records of files that have been read and not yet taken, each with its node and chunk."""
        lines, self._record_lines = self._record_lines, []
        rows = (row for row in _parse(lines) if type(row) is list and 2 < len(row) <= 2 + len(TaskFiles._fields))
        return [
            (row[0], row[1], TaskFiles(*row[2:])) for row in rows if type(row[0]) is type(row[1]) is type(row[2]) is int
        ]


_FIELD_TYPES = (int, int, int, str, str, float, int, int, int, int, float, int, str, str, float, float)
_START_LENGTH, _END_LENGTH = 10, len(_FIELD_TYPES)


@cache
def _is_record(shape: tuple[type, ...]) -> bool:
    """Whether a row with values of these types is a valid record. Journals have many rows, and few shapes."""
    pairs = zip(shape, _FIELD_TYPES, strict=False)
    fits = (kind in (wanted, type(None)) or (kind, wanted) == (int, float) for kind, wanted in pairs)
    return len(shape) in (_START_LENGTH, _END_LENGTH) and shape[:3] == _FIELD_TYPES[:3] and all(fits)


def _parse(lines: list[bytes]) -> Sequence[Any]:
    """Parse lines of JSON, leaving out those that are damaged."""
    try:
        rows: list[Any] = json.loads(b"[" + b",".join(lines) + b"]")
    except (ValueError, RecursionError):
        rows = []
        for line in lines:
            try:
                rows.append(json.loads(line))
            except (ValueError, RecursionError):
                continue
    return rows

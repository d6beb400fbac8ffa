"""A runner's journal: a header line, then one line when a task starts and one when it ends."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import files

INTERRUPTED = "interrupted"
"""The runner was told to stop. Whether that counts as a failure is decided when the cause is known."""
FINISHED, STOPPED = "finished", "stopped"


class Attempt(NamedTuple):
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
    reason: str | None = None
    detail: str | None = None
    peak_mb: float | None = None
    cpu_s: float | None = None

    @property
    def succeeded(self) -> bool:
        return self.ended is not None and self.reason is None


Record = tuple[int, int, Attempt]
"""Node, chunk and attempt."""


class JournalWriter:
    def __init__(self, path: str, *, sync: bool) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC)
        self._sync = sync

    @classmethod
    def claim(cls, path: str, header: dict[str, Any], *, sync: bool) -> JournalWriter | None:
        """Creating the journal is the claim on its work: only one runner can."""
        return cls(path, sync=sync) if files.create(path, files.encode(header) + "\n") else None

    def write(self, node: int, chunk: int, attempt: Attempt) -> None:
        # A start is indented, so that a reader can pass over it unparsed.
        self._append([node, chunk, *(attempt if attempt.ended else attempt[:8])], "" if attempt.ended else " ")
        if self._sync and attempt.ended:
            os.fsync(self._descriptor)

    def close(self, *, stopped: bool = False) -> None:
        """Says that nothing more will come. After a stop, a scheduler may still start the work again."""
        self._append({"end": STOPPED if stopped else FINISHED})
        os.close(self._descriptor)

    def _append(self, row: object, indent: str = "") -> None:
        line = (indent + files.encode(row) + "\n").encode()
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path) from None


class JournalReader:
    """Reads what is new each time."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self.end: str | None = None
        self._offset = 0

    def read(self) -> list[Record]:
        try:
            with open(self.path, "rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        # NFS can show a file's new length before its content, as zero bytes.
        data = data.partition(b"\0")[0]
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        # A runner runs one task at a time, so every start but the last is repeated by its end.
        lines = data.split(b"\n")[:-1]
        rows = _parse([line for line in lines[:-1] if line[:1] != b" "] + lines[-1:])
        if rows and not self.header and isinstance(rows[0], dict) and rows[0].keys() & {"process", "restart"}:
            self.header = rows[0]
        if rows and isinstance(rows[-1], dict):
            self.end = rows[-1].get("end")
        return [
            (row[0], row[1], tuple.__new__(Attempt, row[2:]) if len(row) == _ENDED else Attempt(*row[2:]))
            for row in rows
            if type(row) is list and _IS_RECORD[tuple(map(type, row))]
        ]


_KINDS = (int, int, int, str, str, float, int, int, int, int, float, int, str, str, float, float)
_STARTED, _ENDED = 10, len(_KINDS)


class _Shapes(dict[tuple[type, ...], bool]):
    """Whether a row with values of these types is a record. Journals have many rows, and few shapes."""

    def __missing__(self, shape: tuple[type, ...]) -> bool:
        pairs = zip(shape, _KINDS, strict=False)
        fits = (kind in (wanted, type(None)) or (kind, wanted) == (int, float) for kind, wanted in pairs)
        self[shape] = len(shape) in (_STARTED, _ENDED) and shape[:3] == _KINDS[:3] and all(fits)
        return self[shape]


_IS_RECORD = _Shapes()


def _parse(lines: list[bytes]) -> Sequence[Any]:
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

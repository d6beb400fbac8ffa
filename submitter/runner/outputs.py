"""Keeps a task from passing off an earlier task's file as one of its own `outputs`.

A file that a task created is set aside while the command runs, and put back if it fails. A file that was the user's
before a task changed it stays in place, and is given an old time, so that `make` and `rsync` write it again.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from ..planning import paths
from ..planning.program import Program
from ..store import files
from ..store.recording import list_outputs, own_outputs
from ..store.records import ANY_SIZE, FileRecord, list_files, shown

_OLD_TIME_NS = 10**9


class TaskOutputs:
    """The outputs that one attempt alone writes outside its node's folder."""

    def __init__(self, program: Program, values: Mapping[str, str], cwd: str, work: str, aside: str) -> None:
        self._program, self._values, self._cwd, self._work, self._aside = program, values, cwd, work, aside
        self._indices = own_outputs(program, values["chunk.count"] == "1")
        self._before: dict[str, FileRecord] = {}
        """The files that are in place when the command starts."""
        self._earlier: set[str] = set()
        self._must_write: set[int] = set()
        self._true_times: dict[str, int] = {}
        self.written: dict[str, bool] = {}
        """The paths that the attempt writes, each with whether it is new."""

    def _list(self, index: int) -> list[FileRecord]:
        return list_outputs([self._program.outputs[index]], self._values, self._cwd, self._work)

    def prepare(self, history: Callable[[str], bool | None]) -> None:
        """Set aside what earlier tasks wrote. `history` says if a task created a path; None if none wrote it."""
        for index in self._indices:
            found = paths.find(self._program.outputs[index], self._values, self._cwd)
            self.written.update({shown(name, self._cwd): True for name, matches in found.items() if not matches})
            for record in self._list(index) if any(found.values()) else ():
                if (was_created := history(record[0])) is not None:
                    self._earlier.add(record[0])
                if was_created is not None and index not in self._program.kept_outputs:
                    self._must_write.update([index] if record[1] != ANY_SIZE else [])
                    if was_created:
                        self._set_aside(record[0])
                        continue
                    self._backdate(record)
                self._before[record[0]] = record
            for match in (shown(match, self._cwd) for matches in found.values() for match in matches):
                if index not in self._program.kept_outputs and history(match):
                    _remove_empty_folders(os.path.join(self._cwd, match))

    def _set_aside(self, name: str) -> None:
        path = os.path.join(self._cwd, name)
        # An attempt that was killed has already set the earlier file aside, and this one is its leftover.
        files.remove_tree(path) if os.path.lexists(self._aside + path) else files.move(path, self._aside + path)
        self.written[name] = True

    def _backdate(self, record: FileRecord) -> None:
        if record[1] != ANY_SIZE:
            with suppress(OSError):
                _set_time(os.path.join(self._cwd, record[0]), _OLD_TIME_NS)
                self._true_times[record[0]], record[2] = record[2], _OLD_TIME_NS

    def collect(self) -> tuple[list[FileRecord], str | None]:
        """After the command: list the files to record, and name an output that has only what an earlier task wrote."""
        recorded: dict[str, FileRecord] = {}
        unwritten = None
        for index in self._indices:
            found = self._list(index)
            new = {record[0]: record for record in found if self._before.get(record[0]) != record}
            self.written.update({name: name not in self._before for name in new})
            if index in self._must_write and all(record[1] == ANY_SIZE for record in new.values()):
                unwritten = unwritten or next(iter(paths.find(self._program.outputs[index], self._values, self._cwd)))
            for record in found:
                if record[0] in self._true_times and record[0] not in new:
                    _set_time(os.path.join(self._cwd, record[0]), self._true_times[record[0]])
                    record[2] = self._true_times[record[0]]
            # A folder or a glob can also take in other people's files.
            ours = [record for record in found if record[0] in new or record[0] in self._earlier]
            recorded.update({record[0]: record for record in ours or found})
        return list(recorded.values()), unwritten

    def conclude(self, *, succeeded: bool, is_retry: bool) -> None:
        """Put back what was set aside, or drop the files that have been written anew. The rest stay until `clean`."""
        if not (self._earlier or (is_retry and self._indices)):
            return
        for name, *_ in list_files(self._aside, [""]):
            if not succeeded:
                files.move(f"{self._aside}/{name}", f"/{name}")
            elif os.path.lexists(f"/{name}"):
                files.remove_tree(f"{self._aside}/{name}")
        _remove_empty_folders(self._aside)


def _set_time(path: str, mtime_ns: int) -> None:
    os.utime(path, ns=(os.stat(path).st_atime_ns, mtime_ns))


def _remove_empty_folders(top: str) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)

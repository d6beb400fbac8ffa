"""Checks that a task's declared inputs are the ones that were submitted, and hashes those that are new."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..store.expected import TaskChecks
from ..store.layout import RunFolder
from ..store.records import Change, Checker, FileRecord, Hasher

ALWAYS_CHECKED = 1000
"""A node with more shared inputs than this spends at most a tenth of a runner's time on checking them again."""


class InputWatcher:
    def __init__(self, folder: RunFolder, cwd: str) -> None:
        self._folder, self._cwd = folder, cwd
        self.shared: dict[int, Sequence[FileRecord]] = {}
        """By node: the inputs of all its chunks."""
        self._next_check: dict[int, float] = {}

    def first_change(self, node: int, checks: TaskChecks) -> Change | None:
        shared = self.shared.get(node)
        if shared and (len(shared) <= ALWAYS_CHECKED or time.monotonic() >= self._next_check.get(node, 0)):
            began = time.monotonic()
            if change := self._first_change(shared):
                return change
            self._next_check[node] = began + 10 * (time.monotonic() - began)
        return self._first_change(checks.inputs) if checks.inputs else None

    def _first_change(self, records: Sequence[FileRecord]) -> Change | None:
        records = [record for record in records if record[1] is not None]
        change = Checker().first_change(self._cwd, records, are_inputs=True)
        if change and change.what == "has changed" and any(record[3] is None for record in records):
            # It may only have been touched, which a digest that another task has made since then can show.
            from ..store.run_state import RunState

            hashed = RunState.load(self._folder).records.hashed_inputs
            digests = {(path, size, mtime_ns): digest for path, size, mtime_ns, digest in hashed}
            for record in records:
                record[3] = record[3] or digests.get(tuple(record[:3]), "")
            return Checker().first_change(self._cwd, records, are_inputs=True)
        return change

    def hash_new(self, node: int, checks: TaskChecks) -> Sequence[FileRecord]:
        """Hash the inputs that are this task's to hash, and return their records."""
        shared = self.shared.get(node, ()) if checks.hashes_shared_inputs else ()
        new = [record for record in (*shared, *checks.inputs) if record[3] is None]
        for record in new:
            record[3] = ""
        return Hasher().add_digests(self._cwd, new) if new else ()

"""The local driver's care of files: it checks prerequisites' results, records shared files and frees temporary ones.

Results are checked here and not in the workers, whose size would count in their tasks' peak memory.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

from ..store import task_checks
from ..store.closing import record_shared_files
from ..store.expected import Expected, TaskChecks, first_fault, only_folders
from ..store.leftovers import Leftovers
from ..store.publishing import publish_shared_files
from ..store.run_state import RunState
from ..store.temporary import TemporaryFiles

DELETION_INTERVAL_S = 1.0


class FileChecks:
    def __init__(self, state: RunState) -> None:
        self._state, self._temporary_files = state, TemporaryFiles(state)
        self._leftovers = Leftovers(state)
        self._later_checks: dict[int, list[Expected]] = {}
        self._next_deletion = 0.0

    def before(self, position: int, chunk: int) -> tuple[TaskChecks, str | None]:
        """Return what the task's runner checks, and which of its prerequisites' files is not as they left it."""
        state, is_first = self._state, position not in self._later_checks
        expected = task_checks.expected_of_nodes(state, position) if is_first else self._later_checks[position]
        fault = first_fault(expected, state.plan.cwd) if expected else None
        if is_first and not fault:
            self._later_checks[position] = only_folders(expected)
        if not fault and (partners := task_checks.expected_of_chunks(state, position, chunk)):
            fault = first_fault(partners, state.plan.cwd)
        return task_checks.checks_for(state, position, chunk, is_first=is_first), fault

    def after(self, newly_done: Sequence[int]) -> None:
        """Call this between tasks, with the nodes that have been completed since the last call."""
        self._leftovers.set_aside()
        record_shared_files(self._state, newly_done)
        for position in newly_done:
            publish_shared_files(self._state, position)
        if newly_done or time.monotonic() >= self._next_deletion:
            began = time.monotonic()
            self._temporary_files.delete_unneeded()
            self._next_deletion = began + max(DELETION_INTERVAL_S, 10 * (time.monotonic() - began))

    def record_unfinished_nodes(self) -> None:
        """Record what the nodes have in their folders, when the driver stops before the run's end."""
        with suppress(OSError):
            record_shared_files(self._state, range(len(self._state.nodes)), also_unfinished=True)

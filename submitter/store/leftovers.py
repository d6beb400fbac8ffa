"""Moves the files of chunks that the run goes on without out of the way, before a dependent can read them."""

from __future__ import annotations

import os
from contextlib import suppress

from ..ranges import parse_ranges
from . import files
from .journal import Attempt
from .recording import has_own_files, record_task
from .records import Hasher
from .run_state import RunState


class Leftovers:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._moved: dict[int, set[int]] = {}

    def set_aside(self) -> None:
        """Move what failed attempts have half written, in this run or an earlier one, to the run's folder."""
        state = self._state
        for position, node in enumerate(state.nodes if state.plan.may_leave_out else ()):
            moved = self._moved.setdefault(position, set())
            if len(moved) == len(node.left_out) or not has_own_files(node.planned.program, node.total == 1):
                continue
            chunks = node.left_out.keys() - moved
            moved |= chunks
            if node.planned.wanted is not None:
                chunks &= set(parse_ranges(node.planned.wanted))
            for chunk in chunks:
                self._move(position, chunk)

    def _move(self, position: int, chunk: int) -> None:
        state, cwd, out = self._state, self._state.plan.cwd, self._state.out(position)
        manifest = state.node_manifest(position)
        values = manifest.result_values(chunk, state.nodes[position].latest(chunk) or Attempt(0))
        own = [file[0] for file in record_task(manifest.program, values, 0, (), cwd, Hasher(max_bytes=0)).own]
        identity = manifest.chunks.identity(chunk)
        names = {identity if name.partition("/")[0] == identity else name for name in own}
        created = [path for path, is_new in state.records[position].written.get(chunk, {}).items() if is_new]
        aside = state.folder.leftovers(position, manifest.name)
        moves = [(f"{out}/{name}", name) for name in names] + [(p := os.path.join(cwd, c), p) for c in created]
        for source, name in moves:
            # Another process may have moved it meanwhile.
            with suppress(FileNotFoundError):
                if os.path.lexists(source):
                    files.move(source, f"{aside}/{name}")

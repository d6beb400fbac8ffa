"""Moves the files of chunks that the run goes on without out of the way, before a dependent can read them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..planning.paths import is_plain
from ..planning.program import Program, render
from ..ranges import parse_ranges
from . import files
from .journal import Attempt
from .layout import read_history
from .left_out import is_cut_off
from .outputs import Written
from .recording import has_own_files, list_outputs, own_outputs, record_task
from .records import Checker, Hasher, shown
from .run_state import RunState
from .task_checks import input_files, writer_name


def outputs_that_stay(state: RunState, position: int, chunks: Iterable[int]) -> list[str]:
    """The files that these chunks have changed or may be changing, but did not create. They are never moved."""
    node, manifest, cwd = state.nodes[position], state.node_manifest(position), state.plan.cwd
    outputs = [manifest.program.outputs[index] for index in own_outputs(manifest.program, node.total == 1)]
    found: list[str] = []
    for chunk in chunks:
        if attempt := node.latest(chunk):
            # Until an attempt ends, it has recorded only the files that it creates.
            values = manifest.result_values(chunk, attempt)
            names = (shown(render(output, values), cwd) for output in outputs if is_plain(output))
            is_new = dict.fromkeys(names, False) | dict(state.records[position].written.get(chunk, {}))
            found += (name for name in is_new if not is_new[name] and os.path.isfile(os.path.join(cwd, name)))
    return found


class Leftovers:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._moved: dict[int, set[int]] = {}

    def set_aside(self) -> None:
        """Move what these chunks have written, in this run or an earlier one, to the run's folder."""
        state = self._state
        for position, node in enumerate(state.nodes if state.may_leave_out else ()):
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
        moves = {f"{out}/{name}": f"{aside}/{name}" for name in names}
        # No dependent starts in a run that is cancelled, and its outputs may be a later run's by now.
        if not state.cancelled:
            moves |= {(path := os.path.join(cwd, name)): aside + path for name in created}
            for name, is_changed in self._earlier_outputs(position, chunk, manifest.program, values):
                path = os.path.join(cwd, name)
                moves[path] = (state.folder.edited(state.header.id) if is_changed else aside) + path
        for source, target in moves.items():
            # Another process may have moved it meanwhile.
            with suppress(FileNotFoundError):
                if os.path.lexists(source):
                    files.move(source, target)

    def _earlier_outputs(
        self, position: int, chunk: int, program: Program, values: Mapping[str, str]
    ) -> Iterator[tuple[str, bool]]:
        """List what the chunk created outside its folder in earlier runs, each with whether it has changed since.

        They stay if no dependent could read them: there is none, or it is skipped along with all of this node.
        """
        state, cwd = self._state, self._state.plan.cwd
        indices = [index for index in own_outputs(program, is_only_chunk=False) if index not in program.kept_outputs]
        if not indices or not state.plan.dependents[position] or state.nodes[position].total == 1:
            return
        if is_cut_off(state.nodes, position):
            return
        inputs = {shown(file.path, cwd) for one in (None, chunk) for file in input_files(state, position, one)}
        writer = writer_name(state, position, chunk)
        for name, *_ in list_outputs(program, indices, values, cwd, state.folder.work):
            known = Written(*self._written_before.get(name, (False, None)))
            if known.was_created and known.writer == writer and name not in inputs:
                yield name, bool(known.left_as and Checker().first_change(cwd, [[name, *known.left_as]]))

    @cached_property
    def _written_before(self) -> Mapping[str, Sequence[Any]]:
        return read_history(self._state.folder.work, self._state.plan.cwd, "written")

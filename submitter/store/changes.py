"""Says in words what has changed since an earlier run, so that a node or a chunk must run again."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ..names import some_of
from ..planning.chunks import field_json, field_key
from .earlier_runs import EarlierRuns
from .node_state import NodeState
from .readiness import is_done
from .run_state import RunState
from .task_checks import input_files

MAX_VALUE_LENGTH = 60


def new_results_of(names: list[str]) -> str:
    return f"its prerequisite{'s' * (len(names) > 1)} {some_of(names)} {'have' if names[1:] else 'has'} new results"


def why_prerequisites_differ(nodes: list[NodeState], before: RunState) -> str:
    """Say how these prerequisites have changed. One that is wholly reused may have fewer chunks, or another order."""
    for node in filter(is_done, nodes):
        position = before.plan.positions.get(node.planned.name)
        if position is not None and before.nodes[position].chunks != node.chunks:
            return f"the list of chunks of its prerequisite {node.planned.name} changed"
    return new_results_of([node.planned.name for node in nodes])


def why_new_key(state: RunState, position: int, earlier: EarlierRuns) -> str | None:
    """Compare a node with the last run that had one of its name. Returns None if there is no such run."""
    plan, node = state.plan, state.plan.nodes[position]
    if plan.is_from_host or not (before := earlier.last_with_node(state.header.pipeline, node.name)):
        return None
    old = before.plan.nodes[old_position := before.plan.positions[node.name]]
    if old.key == node.key:
        return "no run has a record of its results"
    changed = [name for name in node.params if name in old.params and plan.params[name] != before.plan.params[name]]
    causes = [
        f"the parameter {p} changed from {_value(before.plan.params[p])} to {_value(plan.params[p])}" for p in changed
    ]
    if before.header.format > 1 and (inputs := _input_changes(state, position, None, before, old_position, None)):
        causes.append(inputs)
    if not changed and json.dumps(node.program[:2] + node.program[4:5]) != json.dumps(
        old.program[:2] + old.program[4:5]
    ):
        is_env = json.dumps(node.program.env) != json.dumps(old.program.env)
        causes.append("its `env` changed" if is_env else "its command or arguments changed")
    elif not changed and len({json.dumps((one.program.call or {}).get("key")) for one in (node, old)}) > 1:
        causes.append("its function or arguments changed")
    if (
        json.dumps([node.program.when, node.is_skipped]) != json.dumps([old.program.when, old.is_skipped])
        and not changed
    ):
        causes.append("its `when` changed")
    old_keys = {before.plan.nodes[other].key for other in (*old.needs, *old.needs_each)}
    sources = (other for other in (*node.needs, *node.needs_each) if other not in node.table_needs)
    if others := [plan.nodes[o].name for o in sources if plan.nodes[o].key not in old_keys]:
        causes.append(new_results_of(others))
    return "; ".join(causes) or "its inputs, prerequisites, roles or chunks changed"


def _value(value: Any) -> str:
    text = value if isinstance(value, str) and value.isprintable() and value.strip() else json.dumps(value)
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[: MAX_VALUE_LENGTH - 3]}..."


def _input_changes(
    state: RunState, position: int, chunk: int | None, before: RunState, old_position: int, old_chunk: int | None
) -> str | None:
    now = {file.path: (file.size, file.first_mtime_ns) for file in input_files(state, position, chunk)}
    then = {file.path: (file.size, file.first_mtime_ns) for file in input_files(before, old_position, old_chunk)}
    groups = {
        ("changed", "changed"): [path for path in now if now[path] != then.get(path, now[path])],
        ("is new", "are new"): [path for path in now if path not in then],
        ("is gone", "are gone"): [path for path in then if path not in now],
    }
    phrases = (
        f"the input{'s' * (len(paths) > 1)} {some_of(paths, 3)} {verbs[len(paths) > 1]}"
        for verbs, paths in groups.items()
        if paths
    )
    return "; ".join(phrases) or None


class ChunkCauses:
    """Collects why a node's chunks run again. It spells out the first cause of each kind, and counts the rest."""

    def __init__(self, state: RunState, position: int, before: RunState, old_position: int) -> None:
        self._state, self._position, self._before, self._old_position = state, position, before, old_position
        self._node, self._old_node = state.nodes[position], before.nodes[old_position]
        self._first: dict[str, tuple[int, str]] = {}
        self._counts: dict[str, int] = {}

    @cached_property
    def old_chunks(self) -> dict[str, int]:
        """The earlier run's chunks, by identity."""
        chunks = self._old_node.chunks
        return {chunks.identity(chunk): chunk for chunk in range(chunks.total)} if chunks else {}

    def add(self, kind: str, chunk: int, cause: str | Callable[[], str]) -> None:
        if kind not in self._first:
            self._first[kind] = chunk, cause if isinstance(cause, str) else cause()
        self._counts[kind] = self._counts.get(kind, 0) + 1

    def add_unfinished(self, chunk: int, identity: str) -> None:
        if self._old_node.left_out.get(self.old_chunks.get(identity, -1)) == "skipped":
            self.add("skipped", chunk, f"it was skipped in run {self._before.header.number}")
        elif identity in self.old_chunks:
            self.add("unfinished", chunk, f"it did not finish in run {self._before.header.number}")
        else:
            self.add("new", chunk, "it is new")

    def add_changed(self, chunk: int, identity: str) -> None:
        self.add("changed", chunk, lambda: self._why_changed(chunk, self.old_chunks.get(identity)))

    def changed_field(self, chunk: int, old_chunk: int) -> str | None:
        """Describe a field that the node uses, and that has another value than in the earlier run."""
        assert self._node.chunks and self._old_node.chunks
        program = self._node.planned.program
        now, then = self._node.chunks.fields_of(chunk), self._old_node.chunks.fields_of(old_chunk)
        for name in {**now, **then} if program.call else program.fields:
            if repr(field_key(now.get(name))) != repr(field_key(then.get(name))):
                before, after = (_value(field_json(fields.get(name))) for fields in (then, now))
                return f"the field {name} changed from {before} to {after}"
        return None

    def _why_changed(self, chunk: int, old_chunk: int | None) -> str:
        node, old, planned = self._node, self._old_node, self._node.planned
        if old_chunk is None or not node.chunks or not old.chunks:
            return "it has changed since an earlier run had it"
        if cause := self.changed_field(chunk, old_chunk):
            return cause
        if list(node.input_stamps[chunk : chunk + 1]) != list(old.input_stamps[old_chunk : old_chunk + 1]):
            inputs = _input_changes(self._state, self._position, chunk, self._before, self._old_position, old_chunk)
            return inputs if inputs and self._before.header.format > 1 else "one of its inputs changed"
        if "chunk.count" in planned.program.uses and self._node.total != self._old_node.total:
            return f"the number of chunks changed from {self._old_node.total} to {self._node.total}"
        if planned.needs_each:
            partners = [self._state.nodes[other] for other in planned.needs_each]
            awaited = ((one, node.chunks.partners(one.planned.name, chunk)) for one in partners)
            if redone := [
                one for one, chunks in awaited if not all(c in one.reused or c in one.left_out for c in chunks)
            ]:
                return new_results_of([partner.planned.name for partner in redone])
            if planned.is_group:
                return f"its members in {partners[0].planned.name}, or their order, changed"
            return new_results_of([partner.planned.name for partner in partners])
        return "its range or position changed"

    def summary(self) -> str | None:
        items, parts = self._node.chunks.items if self._node.chunks else None, []
        for kind, (chunk, cause) in self._first.items():
            subject = f"chunk {chunk}" if items is None else f"the item {_value(items[chunk])}"
            if self._node.total > 1 or items is not None:
                cause = f"{subject}{cause[2:]}" if cause.startswith("it ") else f"for {subject}, {cause}"
            parts.append(cause + (f" (and {self._counts[kind] - 1:,} more)" if self._counts[kind] > 1 else ""))
        return "; ".join(parts) or None

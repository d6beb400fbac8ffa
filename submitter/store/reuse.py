"""Decides which earlier results a new run keeps. It only reads.

A result is kept while the results that it consumed are still the current ones. A result's id is the number of
the run that made it, so the ids of work still to do are known too, and all of reuse is settled before a run starts.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import InputError
from ..planning.plan import Plan, PlannedNode, digest
from ..planning.program import NodeOrder, render
from ..spec.text import read_items
from . import files
from .fan_out import source_path
from .header import newest_first
from .journal import Attempt
from .layout import RunFolder
from .node_state import NodeState, Origin
from .run_state import RunState

Redo = Mapping[int, set[int] | None]
"""By node: the chunks to run again, or None for the whole node."""
_POSITION = {"chunk.index", "chunk.start", "chunk.stop"}
_NEW_KEY = "no earlier run had this command, with these parameters, inputs and prerequisites"
_CHUNK_CHANGED = "the chunk was new, unfinished, changed or to be redone, or one of its outputs was gone"


class Kept(NamedTuple):
    fingerprint: str
    origin: Origin
    attempt: Attempt


@dataclass
class Inheritance:
    """What a new run takes over for one node, and what it must do to the node's folder."""

    owns: bool = True
    start_empty: bool = True
    spare: dict[str, Kept] = field(default_factory=dict)
    """Results of chunks that this run does not have, such as frames outside its range, kept for later runs."""
    to_shelve: list[str] = field(default_factory=list)
    to_restore: list[str] = field(default_factory=list)
    has_leftovers: bool = False
    """Chunks that are gone may have left files in `out`, and there is no telling which."""


@dataclass
class Lineage:
    """The earlier runs that matter for some keys."""

    owners: dict[str, RunFolder] = field(default_factory=dict)
    holders: dict[str, list[RunFolder]] = field(default_factory=dict)
    """The owner, and the runs since then that read its results."""
    runs: list[RunFolder] = field(default_factory=list)
    """From the newest, back to the oldest owner."""


def trace(work: str, keys: set[str]) -> Lineage:
    lineage, sought = Lineage(), set(keys)
    for folder, header in newest_first(work):
        lineage.runs.append(folder)
        for key in sought & header.keys.keys():
            lineage.holders.setdefault(key, []).append(folder)
            if header.keys[key]:
                lineage.owners[key] = folder
                sought.remove(key)
        if not sought:
            break
    return lineage


def spare_folder(out: str) -> str:
    return f"{os.path.dirname(out)}/spare"


class _Ids:
    """The ids of a run's results, finished or to come."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.positions = {node.key: position for position, node in enumerate(state.plan.nodes)}
        self._of_nodes: dict[int, str] = {}
        self._spares: dict[str, Any] | None = None

    def of_chunk(self, node: NodeState, chunk: int) -> str:
        run = node.reused[chunk].run if chunk in node.reused else self.state.header.number
        return f"{run}:{node.chunks.identity(chunk) if node.chunks else ''}"

    def of_node(self, position: int) -> str:
        # Filled in order, because a long chain of empty nodes would overflow a recursion.
        for earlier in range(len(self._of_nodes), position + 1):
            node = self.state.nodes[earlier]
            if node.total:
                ids = [self.of_chunk(node, chunk) for chunk in range(node.total)]
            else:
                ids = sorted(self._of_nodes[other] for other in self.state.whole_needs(earlier))
                ids += [] if node.chunks else [str(self.state.header.number)]
            self._of_nodes[earlier] = digest(ids)
        return self._of_nodes[position]

    def of_needs(self, position: int) -> dict[str, str]:
        plan = self.state.plan
        return {plan.nodes[other].key: self.of_node(other) for other in plan.nodes[position].needs}

    def fingerprints(self, position: int) -> list[str]:
        """For each chunk, all that its result depends on besides the node's key and `needs`."""
        node = self.state.nodes[position]
        if (chunks := node.chunks) is None:
            return []
        uses, indices = set(node.planned.program.uses), range(chunks.total)
        columns: list[Any] = []
        if chunks.size is not None:
            columns.append(map(chunks.span, indices))
        if chunks.items is not None and uses & _POSITION:
            columns.append(indices)
        if "chunk.count" in uses:
            columns.append([chunks.total] * chunks.total)
        if node.planned.input_stamps:
            columns.append(node.planned.input_stamps)
        for partner in sorted((self.state.nodes[other] for other in node.planned.needs_each), key=_key_of):
            known = partner.total == chunks.total
            columns.append([self.of_chunk(partner, chunk) if known else os.urandom(8).hex() for chunk in indices])
        return [files.encode(row) for row in zip(*columns, strict=True)] if columns else [""] * chunks.total

    def results(self, position: int) -> dict[str, Kept]:
        """By identity."""
        if self._spares is None:
            self._spares = files.read_json(self.state.folder.inherited) or {}
        spare = self._spares.get(str(position), {}).get("spare", {})
        kept = {identity: Kept(row[0], Origin(*row[1]), Attempt(*row[2])) for identity, row in spare.items()}
        node, fingerprints = self.state.nodes[position], self.fingerprints(position)
        for chunk, attempt in node.results.items():
            if node.chunks:
                origin = node.reused.get(chunk) or Origin(self.state.header.number, position, chunk)
                kept[node.chunks.identity(chunk)] = Kept(fingerprints[chunk], origin, attempt)
        return kept


def _key_of(node: NodeState) -> str:
    return node.planned.key


def inherit(state: RunState, lineage: Lineage, redo: Redo) -> list[Inheritance]:
    """Fills a new run's state with the results that it reuses."""
    new = _Ids(state)
    earlier: dict[str, _Ids] = {}
    plans: dict[str, Plan] = {}
    inheritances: list[Inheritance] = []
    complete: list[bool] = []
    for position, node in enumerate(state.nodes):
        needs_met = all(complete[other] for other in state.whole_needs(position))
        if node.chunks is None and node.planned.source and needs_met:
            _expand_now(state, position)
        redone = _chunks_to_redo(node, redo.get(position, set()))
        inheritance, owner = Inheritance(), lineage.owners.get(node.planned.key)
        if owner is None:
            node.fresh_because = _NEW_KEY if state.header.number > 1 else None
        elif redone is None or not node.planned.reuse:
            node.fresh_because = "it was to be redone" if node.planned.reuse else "the node has `reuse: false`"
        elif not os.path.isdir(state.out(position)):
            node.fresh_because = "its output folder was removed"
        elif node.planned.program.outputs and _was_overwritten(
            node.planned, lineage.runs[: lineage.runs.index(owner)], plans
        ):
            node.fresh_because = "a run with other settings has since written the same outputs"
        else:
            if owner.path not in earlier:
                earlier[owner.path] = _Ids(RunState.load(owner))
            old = earlier[owner.path]
            old_position = old.positions[node.planned.key]
            partners_kept = not any(inheritances[other].start_empty for other in node.planned.needs_each)
            if node.chunks and partners_kept and old.of_needs(old_position) == new.of_needs(position):
                inheritance = _keep(new, position, old, old_position, redone)
                node.fresh_because = _CHUNK_CHANGED if len(node.results) < node.total else None
            else:
                node.fresh_because = "a prerequisite has new results"
        inheritances.append(inheritance)
        complete.append(needs_met and node.chunks is not None and len(node.results) == node.total)
    return inheritances


def _expand_now(state: RunState, position: int) -> None:
    try:
        state.expand(position, read_items(source_path(state, position)))
    except InputError:
        # With prerequisites, the list is their product, and its absence is the run's failure to report.
        if not state.whole_needs(position):
            raise


def _chunks_to_redo(node: NodeState, chunks: set[int] | None) -> set[int] | None:
    if chunks and node.chunks and max(chunks) >= node.total:
        cause = f"{node.planned.name!r} has no chunk {max(chunks)}"
        raise InputError(cause, f"It has {node.total}, numbered from 0.", place="--redo")
    return chunks


def _keep(ids: _Ids, position: int, old: _Ids, old_position: int, redone: set[int]) -> Inheritance:
    state = ids.state
    node, order, out = state.nodes[position], state.node_order(position), state.out(position)
    has_folders = "chunk.out" in order.program.uses
    in_place, shelved = (set(files.list_names(path)) if has_folders else set() for path in (out, spare_folder(out)))
    inheritance, candidates = Inheritance(start_empty=False), old.results(old_position)
    for chunk, fingerprint in enumerate(ids.fingerprints(position)):
        identity = order.chunks.identity(chunk)
        kept = candidates.pop(identity, None)
        if kept is None or kept.fingerprint != fingerprint or chunk in redone:
            continue
        if has_folders and identity not in in_place:
            if identity not in shelved:
                continue
            inheritance.to_restore.append(identity)
        folder = f"{spare_folder(out)}/{identity}" if has_folders and identity not in in_place else None
        if missing_output(state, order, chunk, kept.attempt, folder):
            continue
        node.results[chunk], node.reused[chunk] = kept.attempt, kept.origin
    # Files that are named by position may have been written over since.
    by_position = order.chunks.items is None or bool(_POSITION.intersection(order.program.uses))
    if candidates and by_position and not has_folders and not node.results:
        return Inheritance()
    inheritance.spare = {} if by_position and order.chunks.items is not None and not has_folders else candidates
    inheritance.has_leftovers = bool(candidates) and not has_folders and "out" in order.program.uses
    # A dependent that lists `out` must not find the folders of chunks that are gone.
    if in_place:
        earlier = old.state.nodes[old_position]
        earlier_chunks = set(map(earlier.chunks.identity, earlier.tries)) if earlier.chunks else set()
        current = set(map(order.chunks.identity, range(node.total)))
        inheritance.to_shelve = sorted(in_place & (candidates.keys() | earlier_chunks) - current)
    inheritance.owns = len(node.results) < node.total or bool(inheritance.to_shelve or inheritance.to_restore)
    return inheritance


def missing_output(
    state: RunState, order: NodeOrder, chunk: int, attempt: Attempt, own_folder: str | None = None
) -> str | None:
    if not order.program.outputs:
        return None
    values = order.chunk_values(chunk) | ({"chunk.out": own_folder} if own_folder else {})
    grant = {"slots": attempt.slots, "gpus": attempt.gpus, "memory_mb": attempt.memory_mb, "attempt": attempt.number}
    values.update({name: str(value) for name, value in grant.items()})
    paths = (os.path.join(state.plan.cwd, render(output, values)) for output in order.program.outputs)
    return next((path for path in paths if not os.path.exists(files.to_bytes(path))), None)


def _was_overwritten(node: PlannedNode, later: list[RunFolder], plans: dict[str, Plan]) -> bool:
    """Outputs outside the node's own folder are shared with its other keys."""
    shared = [output for output in node.program.outputs if not output or output[0] not in (["out"], ["chunk.out"])]
    for folder in later if shared else ():
        if folder.path not in plans:
            plans[folder.path] = Plan.from_json(files.read_json(folder.plan))
        plan = plans[folder.path]
        other = plan.nodes[plan.positions[node.name]] if node.name in plan.positions else node
        if other.key != node.key and any(output in other.program.outputs for output in shared):
            return True
    return False


def inherited_json(state: RunState, inheritances: list[Inheritance]) -> dict[int, Any]:
    data: dict[int, Any] = {}
    for position, (node, inheritance) in enumerate(zip(state.nodes, inheritances, strict=True)):
        entry: dict[str, Any] = {
            "results": [[chunk, *origin, *node.results[chunk]] for chunk, origin in node.reused.items()]
        }
        if node.chunks and node.planned.source:
            entry["items"] = node.chunks.items
        if inheritance.spare and inheritance.owns:
            entry["spare"] = inheritance.spare
        if node.fresh_because:
            entry["fresh_because"] = node.fresh_because
        if len(entry) > 1 or entry["results"]:
            data[position] = entry
    return data

"""Decides which earlier results a new run reuses. Start at `decide_reuse`. Nothing here writes to disk.

A result is reused if its node has the same key, and the results that it was made from are still the current ones.
A result's id is the number of the run that makes it, with its chunk's identity (its number or its item). So the ids
of work that is still to do are known too, and all reuse is decided before a run starts.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import InputError
from ..planning.plan import Plan, PlannedNode, digest
from ..planning.program import NodeManifest, render
from ..spec.text import read_items
from . import files
from .journal import Attempt
from .layout import RunFolder
from .lookup import newest_first
from .node_state import NodeState, Origin
from .readiness import dependencies, is_done
from .run_state import RunState

logger = logging.getLogger(__name__)

Redo = Mapping[int, set[int] | None]
"""By node: the chunks to run again, or None for the whole node."""
_POSITION_PLACEHOLDERS = {"chunk.index", "chunk.start", "chunk.stop"}
_NEW_KEY = "no earlier run had this command, with these parameters, inputs and prerequisites"
_CHUNK_CHANGED = "the chunk was new, unfinished, changed or to be redone, or one of its outputs was gone"


class EarlierResult(NamedTuple):
    fingerprint: str
    origin: Origin
    attempt: Attempt


@dataclass
class NodeReuse:
    """What a new run must do to one node's folder, given what it reuses."""

    changes_folder: bool = True
    start_empty: bool = True
    spare: dict[str, EarlierResult] = field(default_factory=dict)
    """Results of chunks that this run does not have, such as frames outside its range, kept for later runs."""
    to_set_aside: list[str] = field(default_factory=list)
    """Chunk folders to move to the spare folder, from which `to_restore` moves others back."""
    to_restore: list[str] = field(default_factory=list)
    has_leftovers: bool = False
    """Chunks that are gone may have left files in `out`, and there is no telling which."""


@dataclass
class EarlierRuns:
    """The earlier runs that used some node keys."""

    owners: dict[str, RunFolder] = field(default_factory=dict)
    """By key: the last run that changed its results."""
    holders: dict[str, list[RunFolder]] = field(default_factory=dict)
    """By key: the owner, and the later runs that only read its results."""
    runs: list[RunFolder] = field(default_factory=list)
    """From the newest, back to the oldest owner."""


def find_earlier_runs(work: str, keys: set[str]) -> EarlierRuns:
    earlier_runs, sought = EarlierRuns(), set(keys)
    for folder, header in newest_first(work):
        earlier_runs.runs.append(folder)
        for key in sought & header.keys.keys():
            earlier_runs.holders.setdefault(key, []).append(folder)
            if header.keys[key]:  # that run changed the node's folder
                earlier_runs.owners[key] = folder
                sought.remove(key)
        if not sought:
            break
    return earlier_runs


def spare_folder(out: str) -> str:
    return f"{os.path.dirname(out)}/spare"


class _ResultIds:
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
                ids = sorted(self._of_nodes[other] for other in dependencies(node).on_nodes)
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
        if chunks.items is not None and uses & _POSITION_PLACEHOLDERS:
            columns.append(indices)
        if "chunk.count" in uses:
            columns.append([chunks.total] * chunks.total)
        if node.planned.input_stamps:
            columns.append(node.planned.input_stamps)
        for dependency in sorted(dependencies(node).on_chunks, key=lambda d: self.state.plan.nodes[d.node].key):
            other = self.state.nodes[dependency.node]
            if other.chunks is None or node.error is not None:
                # What the chunks will be made from is not known, so they must match nothing.
                columns.append([os.urandom(8).hex()] * chunks.total)
            else:
                columns.append(
                    [" ".join([self.of_chunk(other, c) for c in dependency.prerequisites(i)]) for i in indices]
                )
        return [files.encode(row) for row in zip(*columns, strict=True)] if columns else [""] * chunks.total

    def results(self, position: int) -> dict[str, EarlierResult]:
        """The node's results, including its spare ones, by chunk identity."""
        if self._spares is None:
            self._spares = files.read_json(self.state.folder.inherited) or {}
        spare = self._spares.get(str(position), {}).get("spare", {})
        kept = {identity: EarlierResult(row[0], Origin(*row[1]), Attempt(*row[2])) for identity, row in spare.items()}
        node, fingerprints = self.state.nodes[position], self.fingerprints(position)
        for chunk, attempt in node.results.items():
            if node.chunks:
                origin = node.reused.get(chunk) or Origin(self.state.header.number, position, chunk)
                kept[node.chunks.identity(chunk)] = EarlierResult(fingerprints[chunk], origin, attempt)
        return kept


def decide_reuse(state: RunState, earlier_runs: EarlierRuns, redo: Redo) -> list[NodeReuse]:
    """Put into a new run's state the results that it reuses, and note why the others are not reused."""
    new = _ResultIds(state)
    earlier: dict[str, _ResultIds] = {}
    plans: dict[str, Plan] = {}
    reuses: list[NodeReuse] = []
    complete: list[bool] = []
    for position, node in enumerate(state.nodes):
        needs_met = all(complete[other] for other in dependencies(node).on_nodes)
        if node.chunks is None and node.planned.source and needs_met:
            _expand_now(state, position)
        if (redone := redo.get(position, set())) and node.chunks:
            state.locate(node.planned.name, max(redone), "--redo")  # raises if there is no such chunk
        reuse, owner = NodeReuse(), earlier_runs.owners.get(node.planned.key)
        if owner is None:
            node.not_reused_because = _NEW_KEY if state.header.number > 1 else None
        elif redone is None or not node.planned.reuse:
            node.not_reused_because = "it was to be redone" if node.planned.reuse else "the node has `reuse: false`"
        elif not os.path.isdir(state.out(position)):
            node.not_reused_because = "its output folder was removed"
        elif node.planned.program.outputs and _was_overwritten(
            node.planned, earlier_runs.runs[: earlier_runs.runs.index(owner)], plans
        ):
            node.not_reused_because = "a run with other settings has since written the same outputs"
        else:
            if owner.path not in earlier:
                earlier[owner.path] = _ResultIds(RunState.load(owner))
            old = earlier[owner.path]
            old_position = old.positions[node.planned.key]
            prerequisite_folders_kept = not any(reuses[other].start_empty for other in node.planned.needs_each)
            if node.chunks and prerequisite_folders_kept and old.of_needs(old_position) == new.of_needs(position):
                reuse = _reuse_chunks(new, position, old, old_position, redone)
                node.not_reused_because = _CHUNK_CHANGED if len(node.results) < node.total else None
            else:
                node.not_reused_because = "a prerequisite has new results"
        logger.debug("%s reuses %d results (%s)", node.planned.name, len(node.results), node.not_reused_because or "-")
        reuses.append(reuse)
        complete.append(needs_met and is_done(node))
    return reuses


def _expand_now(state: RunState, position: int) -> None:
    try:
        state.expand(position, read_items(state.item_list_path(position)))
    except InputError:
        # If a prerequisite should have written the list, the run reports that as its failure.
        if not dependencies(state.nodes[position]).on_nodes:
            raise


def _reuse_chunks(ids: _ResultIds, position: int, old: _ResultIds, old_position: int, redone: set[int]) -> NodeReuse:
    """Reuse each chunk whose fingerprint is unchanged, and whose files are still there."""
    state = ids.state
    node, manifest, out = state.nodes[position], state.node_manifest(position), state.out(position)
    has_folders = "chunk.out" in manifest.program.uses
    in_place, set_aside = (set(files.list_names(path)) if has_folders else set() for path in (out, spare_folder(out)))
    reuse, candidates = NodeReuse(start_empty=False), old.results(old_position)
    for chunk, fingerprint in enumerate(ids.fingerprints(position)):
        identity = manifest.chunks.identity(chunk)
        kept = candidates.pop(identity, None)
        if kept is None or kept.fingerprint != fingerprint or chunk in redone:
            continue
        if has_folders and identity not in in_place:
            if identity not in set_aside:
                continue
            reuse.to_restore.append(identity)
        folder = f"{spare_folder(out)}/{identity}" if has_folders and identity not in in_place else None
        if missing_output(state, manifest, chunk, kept.attempt, folder):
            continue
        node.results[chunk], node.reused[chunk] = kept.attempt, kept.origin
    # The rest plans the changes to the folder. Files that are named by position may have been written over since.
    by_position = manifest.chunks.items is None or bool(_POSITION_PLACEHOLDERS.intersection(manifest.program.uses))
    if candidates and by_position and not has_folders and not node.results:
        return NodeReuse()
    reuse.spare = {} if by_position and manifest.chunks.items is not None and not has_folders else candidates
    reuse.has_leftovers = bool(candidates) and not has_folders and "out" in manifest.program.uses
    # A dependent that lists `out` must not find the folders of chunks that are gone.
    if in_place:
        earlier = old.state.nodes[old_position]
        earlier_chunks = set(map(earlier.chunks.identity, earlier.running_or_failed)) if earlier.chunks else set()
        current = set(map(manifest.chunks.identity, range(node.total)))
        reuse.to_set_aside = sorted(in_place & (candidates.keys() | earlier_chunks) - current)
    reuse.changes_folder = len(node.results) < node.total or bool(reuse.to_set_aside or reuse.to_restore)
    return reuse


def missing_output(
    state: RunState, manifest: NodeManifest, chunk: int, attempt: Attempt, own_folder: str | None = None
) -> str | None:
    """Return the first of a finished chunk's `outputs` that does not exist."""
    if not manifest.program.outputs:
        return None
    values = manifest.chunk_values(chunk) | ({"chunk.out": own_folder} if own_folder else {})
    grant = {"slots": attempt.slots, "gpus": attempt.gpus, "memory_mb": attempt.memory_mb, "attempt": attempt.number}
    values.update({name: str(value) for name, value in grant.items()})
    paths = (os.path.join(state.plan.cwd, render(output, values)) for output in manifest.program.outputs)
    return next((path for path in paths if not os.path.exists(files.to_bytes(path))), None)


def _was_overwritten(node: PlannedNode, later: list[RunFolder], plans: dict[str, Plan]) -> bool:
    """Whether a later run of the node, with another key, wrote the same outputs outside its own folder."""
    shared = [output for output in node.program.outputs if not output or output[0] not in (["out"], ["chunk.out"])]
    for folder in later if shared else ():
        if folder.path not in plans:
            plans[folder.path] = Plan.from_json(files.read_json(folder.plan))
        plan = plans[folder.path]
        other = plan.nodes[plan.positions[node.name]] if node.name in plan.positions else node
        if other.key != node.key and any(output in other.program.outputs for output in shared):
            return True
    return False


def inherited_json(state: RunState, reuses: list[NodeReuse]) -> dict[int, Any]:
    """The content of `inherited.json`."""
    data: dict[int, Any] = {}
    for position, (node, reuse) in enumerate(zip(state.nodes, reuses, strict=True)):
        entry: dict[str, Any] = {
            "results": [[chunk, *origin, *node.results[chunk]] for chunk, origin in node.reused.items()]
        }
        if node.chunks and node.planned.source:
            entry["items"] = node.chunks.items
        if reuse.spare and reuse.changes_folder:
            entry["spare"] = reuse.spare
        if node.not_reused_because:
            entry["fresh_because"] = node.not_reused_because
        if len(entry) > 1 or entry["results"]:
            data[position] = entry
    return data

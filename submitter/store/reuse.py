"""Decides which earlier results a new run reuses. Start at `decide_reuse`. Nothing here writes to disk.

A result is reused if its node has the same key, the results that it was made from are still the current ones, and
its files are on disk as its record has them.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..spec.text import read_items
from . import changes
from .chunk_reuse import ChunkReuse, NodeReuse
from .earlier_runs import EarlierRuns, ResultIds
from .readiness import dependencies, is_done
from .run_state import RunState
from .temporary import still_needed

logger = logging.getLogger(__name__)

Redo = Mapping[int, set[int] | None]
"""By node: the chunks to run again, or None for the whole node."""


def decide_reuse(state: RunState, earlier: EarlierRuns, redo: Redo, *, strict: bool) -> list[NodeReuse]:
    """Put into a new run's state the results that it reuses, and note why the others are not reused."""
    earlier.find_owners(node.key for node in state.plan.nodes)
    new, olds = ResultIds(state), dict[str, ResultIds]()
    reuses: list[NodeReuse] = []
    complete: set[int] = set()  # The nodes that are wholly reused, as are all that they need.
    has_earlier_runs = any(earlier)
    for position, node in enumerate(state.nodes):
        owner, old = earlier.owners.get(node.planned.key), None
        if owner:
            old = olds[owner.header.id] = olds.get(owner.header.id) or ResultIds(owner)
        if node.chunks is None and node.planned.source and complete.issuperset(dependencies(node).on_nodes):
            _expand_now(new, position, old, reuses, strict)
        if (redone := redo.get(position, set())) and node.chunks:
            state.locate(node.planned.name, max(redone), "--redo")  # raises if there is no such chunk
        reuse = NodeReuse()
        if old is None:
            node.not_reused_because = changes.why_new_key(state, position, earlier) if has_earlier_runs else None
        elif redone is None or not node.planned.reuse:
            node.not_reused_because = "it was to be redone" if node.planned.reuse else "the node has `reuse: false`"
        elif cause := _changed_prerequisites(new, position, old, reuses):
            node.not_reused_because = cause
        else:
            reuse = ChunkReuse(new, position, old, earlier).decide(redone)
        logger.debug("%s reuses %d results (%s)", node.planned.name, len(node.results), node.not_reused_because or "-")
        reuses.append(reuse)
        if is_done(node) and complete.issuperset(dependencies(node).on_nodes):
            complete.add(position)
    # Dependents come first, because making their files again needs their prerequisites' files too.
    for position in reversed(range(len(reuses))):
        if reuses[position].deleted:
            _remake_if_needed(state, position, reuses[position])
    return reuses


def _expand_now(new: ResultIds, position: int, old: ResultIds | None, reuses: list[NodeReuse], strict: bool) -> None:
    state, node = new.state, new.state.nodes[position]
    if any(reuses[other].deleted for other in dependencies(node).on_nodes):
        # The list may be among the deleted files. The earlier run read it from the same results.
        before = old.state.nodes[old.positions[node.planned.key]].chunks if old else None
        if old and before and not _changed_needs(new, position, old):
            state.expand(position, list(before.items or ()))
        return
    try:
        state.expand(position, read_items(state.item_list_path(position)))
    except InputError:
        # If a prerequisite should have written the list, the run reports that as its failure.
        if strict and not dependencies(node).on_nodes:
            raise


def _changed_needs(new: ResultIds, position: int, old: ResultIds) -> list[int]:
    nodes, now = new.state.plan.nodes, new.of_needs(position)
    before = old.of_needs(old.positions[nodes[position].key])
    return [other for other in nodes[position].needs if now[nodes[other].key] != before.get(nodes[other].key)]


def _changed_prerequisites(new: ResultIds, position: int, old: ResultIds, reuses: list[NodeReuse]) -> str | None:
    """Say which prerequisites keep all of a node's results from being reused."""
    node = new.state.nodes[position]
    changed = _changed_needs(new, position, old) + [o for o in node.planned.needs_each if reuses[o].start_empty]
    if changed:
        return changes.why_prerequisites_differ([new.state.nodes[other] for other in changed], old.state)
    return None if node.chunks else "its chunks are known only when its prerequisites have run"


def _remake_if_needed(state: RunState, position: int, reuse: NodeReuse) -> None:
    """Run a temporary node's chunks again where something needs their files. They keep their results' ids."""
    node, records = state.nodes[position], state.records[position]
    is_wanted_itself = not node.planned.temporary or not state.plan.dependents[position]
    chunks = set(reuse.deleted) if is_wanted_itself else still_needed(state, position, reuse.deleted)
    if reuse.shared_is_deleted and (chunks or not is_done(node)):
        chunks, reuse.start_empty, reuse.spare, records.shared = set(reuse.deleted), True, {}, None
    for chunk in chunks:
        result = reuse.deleted.pop(chunk)
        del node.results[chunk], node.reused[chunk]
        reuse.to_remove += filter(None, [records.tasks.pop(chunk, None)])
        node.remade[chunk] = result.id_run or result.origin.run
        assert node.chunks
        reuse.spare[node.chunks.identity(chunk)] = result._replace(is_deleted=True)
    if chunks:
        reuse.changes_folder, records.shared = True, records.shared and records.shared._replace(attempt=1)
        reuse.unrecorded = [chunk for chunk in reuse.unrecorded if chunk not in chunks]
        causes = [node.not_reused_because, "its temporary files were deleted, and are needed again"]
        node.not_reused_because = "; ".join(filter(None, causes))


def inherited_json(state: RunState, reuses: list[NodeReuse]) -> dict[int, Any]:
    """The content of `inherited.json`."""
    data: dict[int, Any] = {}
    for position, (node, reuse) in enumerate(zip(state.nodes, reuses, strict=True)):
        entry: dict[str, Any] = {
            "results": [(chunk, *origin, *node.results[chunk]) for chunk, origin in node.reused.items()]
        }
        if node.chunks and node.planned.source:
            entry["items"] = node.chunks.items
        if reuse.spare and reuse.changes_folder:
            entry["spare"] = reuse.spare
        if node.remade:
            entry["remade"] = list(node.remade.items())
        if node.not_reused_because:
            entry["fresh_because"] = node.not_reused_because
        if len(entry) > 1 or entry["results"]:
            data[position] = entry
    return data

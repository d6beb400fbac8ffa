"""Decides which earlier results a new run reuses. Start at `decide_reuse`. Nothing here writes to disk.

A result is reused if its node has the same key, the results that it was made from are still the current ones, and
its files are on disk as its record has them.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..planning.chunks import Chunks
from ..planning.plan import Plan
from ..planning.selection import select
from ..ranges import format_ranges, parse_ranges
from ..spec.text import read_items
from . import changes
from .chunk_reuse import ChunkReuse, NodeReuse
from .earlier_runs import EarlierRuns, ResultIds
from .left_out import is_cut_off, update_left_out
from .readiness import Readiness, can_make_chunks, dependencies, is_done, undecided_prerequisites
from .run_state import RunState
from .temporary import still_needed

logger = logging.getLogger(__name__)

Redo = Mapping[int, Sequence[int | str] | None]
"""By node: the chunks to run again, by number or as the text after `NODE@`. None is the whole node."""
Turns = Mapping[str, Sequence[str]]
"""By key: the ids of the live runs that a node must wait for."""


def decide_reuse(state: RunState, earlier: EarlierRuns, redo: Redo, turns: Turns, *, strict: bool) -> list[NodeReuse]:
    """Put into a new run's state the results that it reuses, and note why the others are not reused."""
    earlier.find_owners(node.key for node in state.plan.nodes)
    decider = _Decider(state, earlier, [False] * len(state.nodes), strict)
    for position, node in enumerate(state.nodes):
        redone, after = redo.get(position, ()), turns.get(node.planned.key)
        if after or decider.must_wait(position, redone):
            decider.chunks_to_redo(position, redone or ())  # raises now if there is no such chunk
            node.chunks, node.deferred = None, {"redo": redone} | ({"after": after} if after else {})
            decider.reuses[position] = NodeReuse(start_empty=False)
        else:
            decider.decide(position, redone)
    decider.remake_what_is_needed()
    return list(decider.reuses.values())


def decide_deferred(
    state: RunState, earlier: EarlierRuns, due: Sequence[int], held: Collection[int]
) -> dict[int, NodeReuse]:
    """Do as `decide_reuse` during the run, for the nodes that are due and those that were only waiting for them.

    Those in `held` stay deferred.
    """
    deferred = {p: node.deferred for p, node in enumerate(state.nodes) if node.deferred is not None and p not in held}
    earlier.find_owners(state.plan.nodes[position].key for position in deferred)
    decider = _Decider(state, earlier, Readiness(state).complete, strict=False)
    for position, entry in deferred.items():
        node = state.nodes[position]
        if node.error is not None or (position not in due and decider.must_wait(position, entry["redo"])):
            continue
        node.deferred = None
        state.set_chunks(position, node.planned.chunks)
        try:
            # A file that a later node has changed in place cannot be told from the first one now.
            decider.decide(position, None if node.planned.rewritten_by else entry["redo"], in_run=True)
        except InputError as error:
            node.chunks, node.deferred, node.error = None, entry, " ".join(str(error).replace("\n", ".", 1).split())
            decider.reuses[position] = NodeReuse()
    decider.remake_what_is_needed()
    for position, reuse in decider.reuses.items():
        state.nodes[position].is_only_reused = "after" in deferred[position] and not reuse.changes_folder
    # The run's header already says that it changes these nodes, so later runs look for their spare results here.
    return {position: replace(reuse, changes_folder=True) for position, reuse in decider.reuses.items()}


def is_read_as_a_whole(plan: Plan, position: int) -> bool:
    """Whether a dependent names the node's folder, and so may read files of chunks that are gone."""
    name = f"nodes.{plan.nodes[position].name}.out"
    return any(name in plan.nodes[other].program.uses for other in plan.dependents[position])


class _Decider:
    """Decides for one node after another, prerequisites first."""

    def __init__(self, state: RunState, earlier: EarlierRuns, complete: list[bool], strict: bool) -> None:
        self._state, self._earlier, self._strict = state, earlier, strict
        self._complete = complete
        """By node: it is done, as are all that it needs."""
        self._new, self._olds = ResultIds(state), dict[str, ResultIds]()
        self._has_earlier_runs = any(earlier)
        self.reuses: dict[int, NodeReuse] = {}

    def must_wait(self, position: int, redone: Sequence[int | str] | None) -> bool:
        """Whether the node's chunks, or the results that they would be made from, are not known yet."""
        nodes, planned = self._state.nodes, self._state.plan.nodes[position]
        may_reuse = planned.key in self._earlier.owners and redone is not None and planned.reuse
        if (may_reuse or planned.rule) and undecided_prerequisites(nodes, position):
            return True
        if not planned.rule or is_cut_off(nodes, position):
            return False
        is_deleted = planned.source and any(self._deleted(other) for other in planned.needs)
        return bool(is_deleted) or not can_make_chunks(nodes, position, self._complete)

    def _deleted(self, position: int) -> bool:
        return position in self.reuses and bool(self.reuses[position].deleted)

    def decide(self, position: int, redone: Sequence[int | str] | None, *, in_run: bool = False) -> None:
        state, node, old = self._state, self._state.nodes[position], None
        if owner := self._earlier.owners.get(node.planned.key):
            old = self._olds[owner.header.id] = self._olds.get(owner.header.id) or ResultIds(owner)
        if node.planned.rule:
            _make_chunks(state, position)
        elif node.chunks is None and node.planned.source and self._needs_are_complete(position):
            self._read_item_list(position, old)
        chunks = None if redone is None else self.chunks_to_redo(position, redone)
        reuse = NodeReuse()
        if old is None:
            is_news = self._has_earlier_runs
            node.not_reused_because = changes.why_new_key(state, position, self._earlier) if is_news else None
        elif chunks is None or not node.planned.reuse:
            node.not_reused_because = "it was to be redone" if node.planned.reuse else "the node has `reuse: false`"
        elif cause := _changed_prerequisites(self._new, position, old, self.reuses):
            node.not_reused_because = cause
        else:
            reuse = ChunkReuse(self._new, position, old, self._earlier).decide(chunks)
        # At submission, such a node gets another folder instead.
        if in_run and reuse.has_leftovers and is_read_as_a_whole(state.plan, position):
            reuse, node.results, node.reused, node.remade = NodeReuse(), {}, {}, {}
            state.records[position].tasks, state.records[position].shared = {}, None
            node.not_reused_because = "its folder held files of chunks that are gone or have changed"
        logger.debug("%s reuses %d results (%s)", node.planned.name, len(node.results), node.not_reused_because or "-")
        self.reuses[position] = reuse
        if state.may_leave_out:
            update_left_out(state.nodes, position)
        self._complete[position] = is_done(node) and self._needs_are_complete(position)

    def _needs_are_complete(self, position: int) -> bool:
        return all(self._complete[other] for other in dependencies(self._state.nodes[position]).on_nodes)

    def chunks_to_redo(self, position: int, redone: Iterable[int | str]) -> set[int]:
        node, chunks = self._state.nodes[position], set[int]()
        for entry in redone if node.chunks else ():
            chunks.update(
                select(node.planned.name, node.chunks, entry, "--redo") if isinstance(entry, str) else [entry]
            )
        if chunks:
            self._state.locate(node.planned.name, max(chunks), "--redo")  # raises if there is no such chunk
        return chunks

    def _read_item_list(self, position: int, old: ResultIds | None) -> None:
        state, node = self._state, self._state.nodes[position]
        if is_cut_off(state.nodes, position):
            return state.expand(position, [])
        if any(map(self._deleted, dependencies(node).on_nodes)):
            # The list may be among the deleted files. The earlier run read it from the same results.
            before = old.state.nodes[old.positions[node.planned.key]].chunks if old else None
            if old and before and not _changed_needs(self._new, position, old):
                state.expand(position, list(before.items or ()))
            return None
        try:
            return state.expand(position, read_items(state.item_list_path(position)))
        except InputError:
            # If a prerequisite should have written the list, the run reports that as its failure.
            if self._strict and not dependencies(node).on_nodes:
                raise
        return None

    def remake_what_is_needed(self) -> None:
        # Dependents come first, because making their files again needs their prerequisites' files too.
        for position, reuse in reversed(self.reuses.items()):
            if reuse.deleted:
                _remake_if_needed(self._state, position, reuse)


def _make_chunks(state: RunState, position: int) -> None:
    """Apply the rule of a node whose chunks planning could not know, and list their inputs. Raises InputError."""
    from ..planning.inputs import InputLister, is_shared
    from ..planning.items import ItemRule, make_chunks
    from .history import FileHistory

    node, plan, work = state.nodes[position], state.plan, state.folder.work
    rule, empty = ItemRule(*node.planned.rule), Chunks.of_items([])
    if is_cut_off(state.nodes, position):
        chunks = empty._replace(fields=dict.fromkeys(rule.fields), links=dict.fromkeys(node.linked_names, ()))
    else:
        table = state.item_list_path(position) if node.planned.source else None
        chunks = make_chunks(rule, table, lambda name: state.nodes[plan.positions[name]].chunks or empty)
    lister = InputLister(plan.cwd, work, FileHistory(work, plan.cwd), plan.nodes)
    own = [template for template in node.planned.inputs if not is_shared(template)]
    node.input_stamps = lister.stamps(replace(node.planned, inputs=own), chunks)[1]
    state.add_inputs(position, lister.files())
    state.set_chunks(position, chunks)


def _changed_needs(new: ResultIds, position: int, old: ResultIds) -> list[int]:
    nodes, now = new.state.plan.nodes, new.of_needs(position)
    before = old.of_needs(old.positions[nodes[position].key])
    return [
        other
        for other in nodes[position].needs
        if now.get(nodes[other].key) != before.get(nodes[other].key) and nodes[other].key in now
    ]


def _changed_prerequisites(
    new: ResultIds, position: int, old: ResultIds, reuses: Mapping[int, NodeReuse]
) -> str | None:
    """Say which prerequisites keep all of a node's results from being reused."""
    node = new.state.nodes[position]
    changed = _changed_needs(new, position, old)
    changed += [other for other in node.planned.needs_each if other in reuses and reuses[other].start_empty]
    if changed:
        return changes.why_prerequisites_differ([new.state.nodes[other] for other in changed], old.state)
    return None if node.chunks else "its chunks are known only when its prerequisites have run"


def _remake_if_needed(state: RunState, position: int, reuse: NodeReuse) -> None:
    """Run a temporary node's chunks again where something needs their files. They keep their results' ids."""
    node, records = state.nodes[position], state.records[position]
    is_wanted_itself = not node.planned.temporary or not state.plan.dependents[position]
    chunks = set(reuse.deleted) if is_wanted_itself else still_needed(state, position, reuse.deleted)
    if node.planned.wanted is not None:
        chunks.intersection_update(parse_ranges(node.planned.wanted))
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


def inherited_entry(state: RunState, position: int, reuse: NodeReuse) -> dict[str, Any]:
    """What was decided for one node, as `inherited.json` has it."""
    node = state.nodes[position]
    entry: dict[str, Any] = {
        "results": [(chunk, *origin, *node.results[chunk]) for chunk, origin in node.reused.items()]
    }
    if node.chunks and node.planned.rule:
        entry.update(chunks=node.chunks, input_stamps=node.input_stamps, inputs=state.later_inputs[position])
    elif node.chunks and node.planned.source:
        entry["items"] = node.chunks.items
    optional = {
        "spare": reuse.changes_folder and reuse.spare,
        "remade": list(node.remade.items()),
        "fresh_because": node.not_reused_because,
        "deferred": node.deferred,
        "only_reused": node.is_only_reused,
        "asked_again": node.asked_again and format_ranges(node.asked_again),
    }
    return entry | {key: value for key, value in optional.items() if value}


def inherited_json(state: RunState, reuses: list[NodeReuse]) -> dict[int, Any]:
    """The content of `inherited.json`."""
    entries = (inherited_entry(state, position, reuse) for position, reuse in enumerate(reuses))
    return {position: entry for position, entry in enumerate(entries) if len(entry) > 1 or entry["results"]}

"""Gives nodes their chunks during a run, and decides for the deferred ones what they reuse.

A node is *deferred* if that could not be decided at submission. Its table may be written by a task, or it went on
without a chunk that is now tried again, or an earlier run is still using its folder. Until the ledger has the
decision, it has no chunks, and its folder stays as it was.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from ..spec.text import read_items
from . import files
from .ledger import ItemListsRead, ReuseDecided
from .left_out import is_cut_off
from .run_state import Conflict, RunState


def missing_lists(state: RunState, due: Sequence[int]) -> list[str]:
    """Those of these nodes' item lists and tables that this host does not see. One may only be late to show."""
    paths = [state.item_list_path(p) for p in due if state.plan.nodes[p].source and not is_cut_off(state.nodes, p)]
    for path in paths:
        files.drop_cached(path)
    return [path for path in paths if not os.path.exists(path)]


def expand(state: RunState, due: Sequence[int]) -> bool:
    """Add the chunks of some of the nodes that are due to the ledger. Raises Conflict.

    Returns False if all of them must wait for other runs.
    """
    if with_lists := [position for position in due if state.nodes[position].deferred is None]:
        state.commit(ItemListsRead({position: _read_list(state, position) for position in with_lists}))
        return True
    return _decide(state, due)


def _read_list(state: RunState, position: int) -> list[str] | str:
    try:
        return [] if is_cut_off(state.nodes, position) else read_items(state.item_list_path(position))
    except InputError as error:
        where = f"{error.file}, {error.place}" if error.place else error.file
        return f"its item list cannot be read: {where}: {error.cause}"


def _decide(state: RunState, due: Sequence[int]) -> bool:
    # Few runs need these, and they are slow to load.
    from .adoption import record_reused_files
    from .common_outputs import set_aside_common_outputs
    from .creation import prepare_folders
    from .earlier_runs import EarlierRuns
    from .history import FileHistory
    from .publishing import publish
    from .reuse import decide_deferred, inherited_entry
    from .shared_nodes import is_unfinished_in, open_holders

    def is_overtaken() -> bool:
        return os.path.exists(state.folder.entry(state.entries + 1))

    # These are read before the results are, so that a run which has ended has all of its results there.
    holders = open_holders(state, [position for position, node in enumerate(state.nodes) if node.awaited_runs])
    held = {p for p, runs in holders.items() if any(is_unfinished_in(run, state.plan.nodes[p].key) for run in runs)}
    while True:
        if held.issuperset(due):
            return False
        # Deciding changes a state, and this one must stay as the ledger has it until the decision is in.
        draft, earlier = RunState.load(state.folder), EarlierRuns(state.folder.work, before=state.header.number)
        if draft.entries != state.entries:
            raise Conflict
        reuses = decide_deferred(draft, earlier, due, held)
        if not (in_use := {p for p in reuses if holders.get(p) and not draft.nodes[p].is_only_reused}):
            break
        held |= in_use
    decided = {position: reuse for position, reuse in reuses.items() if draft.nodes[position].error is None}
    prepare_folders(draft, decided, earlier, is_overtaken)
    entries: dict[int, dict[str, Any]] = {
        position: {"error": draft.nodes[position].error} for position in reuses.keys() - decided.keys()
    }
    for position, reuse in decided.items():
        record_reused_files(draft, position, reuse)
        entries[position] = {**inherited_entry(draft, position, reuse), "records": draft.records.entry(position)}
    if is_overtaken():
        raise Conflict
    if state.header.names_files:
        set_aside_common_outputs(draft, FileHistory(state.folder.work, state.plan.cwd).written, decided)
    # No task may find an old version of what is reused, even if this process is killed just after the commit.
    if publishes := any(draft.nodes[p].reused and state.plan.nodes[p].program.publish for p in decided):
        publish(draft, only_known=True)
    state.commit(ReuseDecided(dict(sorted(entries.items()))))
    if publishes:
        publish(draft)
    return True

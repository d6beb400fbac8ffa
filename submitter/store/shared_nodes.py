"""Lets runs take turns at a node that they share, with no process to keep order.

A run that would change a node's folder while an earlier run is using it defers that node. It decides what it reuses
once each earlier run has ended, or has finished the node and left nothing in the folder to change. The run's driver,
or its follow-up job on a timer, asks again until then.
"""

from __future__ import annotations

from contextlib import suppress

from ..errors import StorageError
from .earlier_runs import EarlierRuns
from .layout import RunFolder
from .ledger import has_ended
from .readiness import is_done
from .run_state import RunState


def open_holders(state: RunState, positions: list[int]) -> dict[int, list[RunState]]:
    """By node: the earlier runs that have it too, and have not ended. One that has stalled may yet be resumed."""
    earlier = EarlierRuns(state.folder.work, before=state.header.number)
    keys = {position: state.plan.nodes[position].key for position in positions}
    earlier.find_owners(keys.values())

    def holders(key: str) -> list[RunState]:
        runs = (earlier.load(folder) for folder in earlier.holders.get(key, ()) if not has_ended(folder))
        return [run for run in runs if run and not run.closed and not run.original]

    return {position: holders(key) for position, key in keys.items()}


def is_unfinished_in(other: RunState, key: str) -> bool:
    return not all(is_done(node) for node in other.nodes if node.planned.key == key)


def waiting_keys(state: RunState) -> set[str]:
    return {node.planned.key for node in state.nodes if node.awaited_runs}


def untouched_keys(later: RunFolder, *, is_asker_open: bool) -> tuple[set[str], set[str]]:
    """The shared nodes that a later run has only reused, and those that it is sure to go on waiting for.

    If the asking run has ended, a later one that is open may be deciding at this moment.
    """
    with suppress(StorageError):
        state = RunState.load(later, journals=False)
        reused = {node.planned.key for node in state.nodes if node.is_only_reused}
        return reused, waiting_keys(state) if is_asker_open or state.closed else set()
    return set(), set()

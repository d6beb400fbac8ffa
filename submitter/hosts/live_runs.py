"""Finds, and waits for, the work that a host application's earlier submissions have not finished."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..api.run import Run
from ..errors import InputError
from ..store.readiness import UNFINISHED_STATES
from ..store.status import NodeStatus, Status


class InFlight(NamedTuple):
    """A node's unfinished chunks in a live run. `chunks` is None for a fan-out whose chunks are not known yet."""

    run: str
    node: str
    chunks: set[str] | None


def tasks_of(run: Run, status: Status) -> Iterator[tuple[dict[str, Any], NodeStatus]]:
    """Yield each of the application's nodes in the run, as a dict with its `uid` and `data`, and its status."""
    for name, node in run.metadata.get("host_nodes", {}).items():
        if name in status.nodes:
            yield node, status.nodes[name]


def in_flight(work: str, *, besides: str | None = None) -> dict[str, list[InFlight]]:
    """Return the unfinished nodes of every live run except `besides`, by uid."""
    flights: dict[str, list[InFlight]] = {}
    for run in Run.all(work=work, unfinished=True):
        if run.id == besides or not (status := run.status()).is_live:
            continue
        for node, progress in tasks_of(run, status):
            if progress.state in UNFINISHED_STATES and progress.total != 0:
                chunks = {task.item or "" for task in progress.tasks if task.state in UNFINISHED_STATES}
                flights.setdefault(node["uid"], []).append(InFlight(run.id, progress.name, chunks or None))
    return flights


def main() -> None:
    """Wait for a node of another run, and fail if it does. The arguments are `WORK RUN NODE [CHUNK ...]`."""
    work, run_id, name, *chunks = sys.argv[1:]
    try:
        run, pause_s = Run.open(run_id, work=work), 0.1
    except InputError:
        sys.exit(f"{name} was left to run {run_id}, which has been removed. Submit the project again.")
    while True:
        status = run.status()
        node = status.nodes[name]
        states = {task.state for task in node.tasks if (task.item or "") in chunks} if chunks else {node.state}
        # As in that run, dependents go on without some chunks that a user has skipped, but not without all.
        is_left_out = status.run_state.nodes[status.plan.positions[name]].is_left_out
        done = {"succeeded"} if is_left_out else {"succeeded", "skipped"}
        if states <= done and not ("skipped" in states and node.state in UNFINISHED_STATES):
            return
        if not status.is_live or not states <= {*done, *UNFINISHED_STATES}:
            sys.exit(f"{name} did not finish in run {run_id}.\n{run.explain(name)}")
        time.sleep(pause_s)
        pause_s = min(1.2 * pause_s, 10.0)

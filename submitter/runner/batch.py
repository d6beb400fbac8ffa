"""Runs several chunks in one process, and works out which of them it finished if it fails."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from ..planning.chunks import split_into_batches
from ..planning.program import Batch, NodeManifest, batch_values
from ..store.journal import Attempt
from ..store.records import TaskFiles
from .supervisor import STOPPED, Outcome
from .task import Grant, OpenAttempt, TaskOrder, TaskRunner

_MAY_BE_UNFINISHED = "its process did not write the next chunk, so this one may be unfinished"


def run_batch(
    runner: TaskRunner, node: NodeManifest, orders: Sequence[TaskOrder], grant: Grant
) -> list[tuple[Attempt, TaskFiles | None]]:
    """Run the chunks of one batch. A chunk that is skipped or cannot start divides it into two processes."""
    attempts = {order.chunk: runner.begin(node, order, grant, in_batch=True) for order in orders}
    ended = {chunk: runner.end(one, one.outcome) for chunk, one in attempts.items() if one.outcome}
    startable = [chunk for chunk in attempts if chunk not in ended]
    for batch in split_into_batches(startable, lambda chunk: attempts[chunk].values, *Batch(*node.program.batch)):
        ended.update(zip(batch, _run_process(runner, node, [attempts[chunk] for chunk in batch], grant), strict=True))
    return [ended[order.chunk] for order in orders]


def _run_process(
    runner: TaskRunner, node: NodeManifest, members: list[OpenAttempt], grant: Grant
) -> list[tuple[Attempt, TaskFiles | None]]:
    first, count = members[0], len(members)
    before, began = [member.files.list_own_outputs() for member in members], runner.now()
    if runner.is_stopping():
        outcome = Outcome(None, *STOPPED)
    else:
        _share_log(runner, members)
        values = first.values | batch_values([member.values for member in members])
        outcome = runner.execute(
            node, first.chunk, values, grant._replace(time_s=grant.time_s and grant.time_s * count)
        )
    # Some programs exit with 0 after a crash, which then shows only in the missing files.
    ended_early = outcome.reason or not all(members[-1].files.list_own_outputs())
    # A process goes through its chunks in order, so it had finished those before the last one that it wrote.
    written = [one.files.has_written(was) for one, was in zip(members, before, strict=True)] if ended_early else []
    last_written = max((index for index, is_written in enumerate(written) if is_written), default=0)
    share_s, cpu_s = (runner.now() - began) / count, outcome.cpu_s and round(outcome.cpu_s / count, 3)
    ended = []
    for index, member in enumerate(members):
        own = outcome._replace(cpu_s=cpu_s)
        if index < last_written and written[index]:
            own = own._replace(exit_code=0, reason=None, detail=None)
        elif ended_early and not outcome.reason and all(member.files.list_own_outputs()):
            own = own._replace(reason="missing_output", detail=_MAY_BE_UNFINISHED)
        span = (round(began + index * share_s, 6), round(began + (index + 1) * share_s, 6))
        ended.append(runner.end(member, own, span, (first.chunk, members[-1].chunk)))
    return ended


def _share_log(runner: TaskRunner, members: list[OpenAttempt]) -> None:
    """Make the log of each later chunk a link to that of the first, which the process writes."""
    first, *rest = (runner.log_path(member.node, member.chunk, member.attempt.number) for member in members)
    with suppress(OSError):
        os.makedirs(os.path.dirname(first), exist_ok=True)
        for path in rest:
            os.symlink(os.path.basename(first), temporary := f"{path}.link")
            os.replace(temporary, path)

"""Ends a run: completes its records, publishes, runs its `finally` command, and records its final state."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from .. import processes
from ..names import some_of
from ..planning.program import render
from . import files, notices
from .common_outputs import conclude_outputs
from .driver import Activity
from .ledger import CloseTimeNoted, Event, FinalState, PublishingFailed, RunClosed
from .leftovers import Leftovers
from .lookup import run_numbers
from .node_state import span_of
from .publishing import publish
from .readiness import is_done
from .recording import hasher_for, record_complete_node, record_node, record_task
from .records import Hasher, TaskFiles
from .repeats import write_listing
from .run_records import attempts_so_far
from .run_state import RunState
from .status import Status
from .task_checks import added_inputs
from .temporary import TemporaryFiles
from .timings import save_timings

NOTICE_WAIT_S = 2.0
"""The run has ended by then. This lets a prompt notice leave before a container or a job ends with the caller."""


def close(state: RunState, outcome: FinalState, *also: Event, should_stop: Callable[[], bool] = lambda: False) -> None:
    """Close the run. Raises Conflict. A kill or a conflict repeats the command, so it must be idempotent."""
    if not state.original:
        # Without these records, the next submission makes them from what it finds.
        with suppress(OSError):
            Leftovers(state).set_aside()
            record_shared_files(state, range(len(state.nodes)), also_unfinished=True)
            _note_added_inputs(state)
        with suppress(OSError):
            conclude_outputs(state, is_latest=_is_latest(state))
        if state.plan.publishes and (errors := publish(state)) and outcome == "succeeded":
            outcome, also = "failed", (PublishingFailed(f"Publishing failed. {some_of(errors, 3)}"), *also)
        # A submission cancels the stopped run that it takes over from, and may need the files itself.
        if outcome != "cancelled":
            TemporaryFiles(state).delete_unneeded()
        if outcome == "succeeded":
            with suppress(OSError):
                write_listing(state)
        with suppress(OSError):
            save_timings(state)
    # Taken before `finally`, so that the command reads the status that the run is left with.
    ended = time.time()
    exit_code = _run_finally(state, outcome, ended, should_stop) if state.plan.final_argv else None
    own = ((result for chunk, result in node.results.items() if chunk not in node.reused) for node in state.nodes)
    spans = list(map(span_of, own)) if outcome == "succeeded" else []
    state.commit(RunClosed(outcome, exit_code, spans), CloseTimeNoted(ended), *also)
    if notices.send_due(state):
        notices.wait_for_senders(NOTICE_WAIT_S)


def _is_latest(state: RunState) -> bool:
    # Asking for the next run's folder would make this host remember it as missing, and fail that run's first jobs.
    return state.header.number + 1 not in run_numbers(state.folder.work)


def record_shared_files(state: RunState, positions: Iterable[int], *, also_unfinished: bool = False) -> None:
    """Make the shared record of each of these nodes that is done and has none yet."""
    folder, cwd = state.folder, state.plan.cwd
    for position in positions:
        node = state.nodes[position]
        has_run = node.results and attempts_so_far(node) > 1
        if not has_run or not (also_unfinished or is_done(node)) or state.records.current_shared(position):
            continue
        manifest, records = state.node_manifest(position), state.records[position]
        if is_done(node):
            records.shared = record_complete_node(folder, manifest, records.tasks.values(), cwd)
        else:
            records.shared = record_unfinished_node(state, position, hasher_for(cwd, folder.work))
            files.replace(folder.shared_record(position, is_complete=False), files.encode(records.shared.row()))


def record_unfinished_node(state: RunState, position: int, hasher: Hasher) -> TaskFiles:
    """Record the shared files of a node that has chunks still to do."""
    node, manifest, cwd = state.nodes[position], state.node_manifest(position), state.plan.cwd
    tasks = list(state.records[position].tasks.values())
    # What a failed chunk has left of its own files is no part of any result.
    for chunk in node.running_or_failed.keys() - node.results.keys():
        values = manifest.result_values(chunk, node.history(chunk)[-1])
        tasks.append(record_task(manifest.program, values, 0, (), cwd, Hasher(max_bytes=0)))
    record = record_node(manifest, tasks, cwd, state.folder.work, hasher)
    # A file of the reused results that has gone meanwhile stays in the record, so that it is missed.
    if node.reused and (before := state.records[position].shared) and before.attempt == 1:
        found = {file[0] for file in record.own}
        record = record._replace(own=[*record.own, *(file for file in before.own if file[0] not in found)])
    return record._replace(attempt=attempts_so_far(node))


def _note_added_inputs(state: RunState) -> None:
    """Note the files that have appeared in input folders and globs since the run was submitted."""
    if added := added_inputs(state):
        files.replace(state.folder.added_inputs, files.encode(added))


def _run_finally(state: RunState, outcome: FinalState, ended: float, should_stop: Callable[[], bool]) -> int:
    import subprocess
    import tempfile

    paths = state.out_placeholders(state.plan.positions)
    argv = files.with_script_file(
        [render(word, paths) for word in state.plan.final_argv or ()], state.folder.finally_log
    )
    report = Status(state, Activity(driven=False)).json_pieces(state=outcome, ended=ended)
    env = {name: value for name, value in os.environ.items() if name not in state.plan.secret_variables}
    env |= {"SUBMIT_RUN": state.header.id, "SUBMIT_STATE": outcome, "SUBMIT_FINALLY": os.urandom(6).hex()}
    with open(state.folder.finally_log, "ab") as log, tempfile.TemporaryFile(dir=state.folder.path) as status:
        status.writelines(piece.encode() for piece in report)
        status.seek(0)
        try:
            process = subprocess.Popen(
                argv, stdin=status, stdout=log, stderr=log, cwd=state.plan.cwd, env=env, start_new_session=True
            )
        except OSError as error:
            log.write(f"It could not be started: {error}\n".encode(errors="replace"))
            return 127
    with process:
        try:
            while process.poll() is None and not should_stop():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(timeout=0.1)
            if process.returncode is None:
                with open(state.folder.finally_log, "a") as note:
                    note.write("It was stopped. On a cluster, `options.follow_up.time` gives it more time.\n")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            processes.send(processes.with_variable(f"SUBMIT_FINALLY={env['SUBMIT_FINALLY']}"), signal.SIGKILL)
    return process.returncode

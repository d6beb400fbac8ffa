"""Ends a run: runs its `finally` command, and records its final state."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Callable
from contextlib import suppress

from .. import processes
from ..planning.program import render
from .driver import Activity
from .ledger import Event, FinalState, RunClosed
from .node_state import span_of
from .run_state import RunState
from .status import Status


def close(state: RunState, outcome: FinalState, *also: Event, should_stop: Callable[[], bool] = lambda: False) -> None:
    """Close the run. Raises Conflict. A kill or a conflict repeats the command, so it must be idempotent."""
    exit_code = _run_finally(state, outcome, should_stop) if state.plan.final_argv else None
    own = ((result for chunk, result in node.results.items() if chunk not in node.reused) for node in state.nodes)
    spans = list(map(span_of, own)) if outcome == "succeeded" else []
    state.commit(RunClosed(outcome, exit_code, spans), *also)


def _run_finally(state: RunState, outcome: FinalState, should_stop: Callable[[], bool]) -> int:
    import subprocess
    import tempfile

    paths = state.out_placeholders(state.plan.positions)
    argv = [render(word, paths) for word in state.plan.final_argv or ()]
    report = json.dumps({**Status(state, Activity(driven=False)).to_json(), "state": outcome}).encode()
    env = {name: value for name, value in os.environ.items() if name not in state.plan.secret_variables}
    env |= {"SUBMIT_RUN": state.header.id, "SUBMIT_STATE": outcome, "SUBMIT_FINALLY": os.urandom(6).hex()}
    with open(state.folder.finally_log, "ab") as log, tempfile.TemporaryFile(dir=state.folder.path) as status:
        status.write(report)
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
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            processes.send(processes.with_variable(f"SUBMIT_FINALLY={env['SUBMIT_FINALLY']}"), signal.SIGKILL)
    return process.returncode

"""Ends a run: its `finally` command, then the entry that makes its state final."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Callable
from contextlib import suppress

from .. import processes
from ..planning.program import render
from .node_state import span_of
from .run_state import RunState
from .status import Activity, Status


def close(state: RunState, outcome: str, give_up: Callable[[], bool] = lambda: False, **also: object) -> None:
    """Raises Conflict. A kill between the two steps repeats the command, which is why it must be idempotent."""
    exit_code = _run_finally(state, outcome, give_up) if state.plan.final_argv else None
    own = ((result for chunk, result in node.results.items() if chunk not in node.reused) for node in state.nodes)
    spans = list(map(span_of, own)) if outcome == "succeeded" else []
    state.commit(closed=outcome, final_exit_code=exit_code, spans=spans, **also)


def _run_finally(state: RunState, outcome: str, give_up: Callable[[], bool]) -> int:
    import subprocess
    import tempfile

    paths = state.paths(list(range(len(state.nodes))))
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
            while process.poll() is None and not give_up():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(timeout=0.1)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            processes.send(processes.carrying(f"SUBMIT_FINALLY={env['SUBMIT_FINALLY']}"), signal.SIGKILL)
    return process.returncode

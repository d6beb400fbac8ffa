"""The program of each task. Its arguments are `SNAPSHOT_FOLDER COMMAND...`. Stored runs name this module.

It runs Meshroom's command on the frozen project, and succeeds only if Meshroom has then marked the chunk as computed.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from . import status_files
from .snapshot import Snapshot, with_recorded_variables, working_copy

STOP_CHECK_S = 2.0
MAX_WAIT_FOR_REPORT_S = 10.0
MAX_WAIT_FOR_QUEUED_S = 600.0
"""A prerequisite that has been submitted again may be waiting for the very slots that this task holds."""
STOPPED = "It was stopped from Meshroom."


def _check_prerequisites(snapshot: Snapshot, name: str, run_id: str) -> None:
    """Refuse to compute from a node whose data has been deleted, or wait while it is computed again."""
    from_nodes = {
        Path(file): other
        for other in snapshot.nodes[name]["needs"]
        for data in [snapshot.nodes[other]["data"]]
        for file in (*data.get("computed", ()), *data["status_files"].values())
    }

    def is_lacking(file: Path) -> bool:
        record = status_files.read(file)
        return record.get("status") != "SUCCESS" and not record.get("skipped")

    lacking, pause_s, queued_s = list(filter(is_lacking, from_nodes)), 0.1, 0.0
    while lacking:
        from .repair import update_live_runs  # slow to import, and most tasks never come here

        # A user may have skipped them a moment ago, or the run that has them may have been killed.
        update_live_runs(snapshot.work)
        statuses = {file: status_files.status_of(file) for file in lacking if is_lacking(file)}
        # Nothing corrects the status of a local compute that has died.
        running = (file for file, status in statuses.items() if status == "RUNNING")
        is_on_farm = any(not status_files.is_computed_locally(status_files.read(file)) for file in running)
        queued_s = 0 if is_on_farm else queued_s + pause_s
        for file, status in statuses.items():
            if status not in (*status_files.UNFINISHED, "SUCCESS") or queued_s > MAX_WAIT_FOR_QUEUED_S:
                sys.exit(f"{from_nodes[file]} is no longer computed, and run {run_id} cannot go on. Submit again.")
        if lacking := list(statuses):
            time.sleep(pause_s := min(1.5 * pause_s, 15.0))


def _mark_and_wait(path: Path, snapshot: Snapshot, record: Mapping[str, str]) -> None:
    """Mark the chunk SUBMITTED, and wait for any `repair` in progress, which could overwrite Meshroom's result."""
    if status_files.is_computed_locally(found := status_files.read(path)):
        sys.exit(". ".join(status_files.local_compute_error(path)))
    if found.get("status") not in ("SUBMITTED", "SUCCESS"):
        status_files.mark(path, "SUBMITTED", record)
    holder, deadline = status_files.read(Path(snapshot.report_lease)), time.monotonic() + MAX_WAIT_FOR_REPORT_S
    while holder and holder == status_files.read(Path(snapshot.report_lease)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _compute(argv: Sequence[str], env: Mapping[str, str], is_stopped: Callable[[], bool]) -> int:
    try:
        process = subprocess.Popen(argv, env=env)
    except OSError as error:
        print(f"{argv[0]} cannot be started: {error.strerror}. Workers need Meshroom at that path.", file=sys.stderr)
        return 127
    while not is_stopped():
        with suppress(subprocess.TimeoutExpired):
            code = process.wait(STOP_CHECK_S)
            return code if code >= 0 else 128 - code
    # The runner ends whatever Meshroom has started.
    process.terminate()
    process.wait()
    sys.exit(STOPPED)


def main() -> None:
    folder, run_id, name = Path(sys.argv[1]), os.environ["SUBMIT_RUN"], os.environ["SUBMIT_NODE"]
    snapshot, attempt = Snapshot.load(folder), int(os.environ["SUBMIT_ATTEMPT"])
    data = snapshot.nodes[name]["data"]
    path = status_files.status_file(data, os.environ.get("SUBMIT_ITEM", ""))

    def is_stopped() -> bool:
        return status_files.is_stop_requested(path, run_id, attempt)

    if is_stopped():
        sys.exit(STOPPED)
    _check_prerequisites(snapshot, name, run_id)
    try:
        if not status_files.lists_chunks(data):
            _mark_and_wait(path, snapshot, data["record"])
            if attempt == 1:
                status_files.clear_notes(path)
        with working_copy(folder, Path(snapshot.project), run_id) as copy:
            argv = [str(copy) if word == snapshot.project else word for word in sys.argv[2:]]
            code = _compute(argv, with_recorded_variables(os.environ, snapshot.variables), is_stopped)
    except OSError as error:
        sys.exit(f"Workers must be able to write in the project's folder: {error}")
    record = status_files.read(path)
    if code:
        # Meshroom exits with 1 however its program ended. The runner must see a kill, to tell a lack of memory.
        was_killed = record.get("returnCode") in (-signal.SIGKILL, 128 + signal.SIGKILL)
        sys.exit(128 + signal.SIGKILL if was_killed else code)
    if record.get("status") != "SUCCESS" and not status_files.lists_chunks(data):
        sys.exit(
            f"Meshroom has ended without computing {path.parent}. "
            "Check that workers have the same version of Meshroom and of this node as the window."
        )

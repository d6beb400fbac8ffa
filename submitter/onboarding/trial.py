"""Sends a small run, to try the shared folder, the workers' Python and submission from workers."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .. import __version__
from ..api.pipeline import Pipeline
from ..api.run import Run
from ..engine import Engine, SchedulerEngine
from ..errors import InputError, SchedulerError, SubmitError
from ..store import lookup
from ..store.status import Status
from .finding import Finding

_REPORT = "import platform, submitter; print(platform.python_version(), submitter.__version__)"
_FIX_PYTHON = "Install dag-submitter where workers see it, and set `python` or `setup` in the profile's options."
_FIX_FOLDER = "Keep the pipeline, and --work, on a file system that the workers mount at the same path, and can write."


def trial(choice: str | None, engine: Engine, python: str | None, parent: str, timeout_s: float) -> Iterator[Finding]:
    try:
        folder = tempfile.mkdtemp(prefix=".submit-doctor-", dir=parent)
        # As open as its parent, because some sites run jobs as another user.
        shutil.copymode(parent, folder)
    except OSError as error:
        yield Finding("shared folder", "failed", f"cannot write in {parent}: {error.strerror}", _FIX_FOLDER)
        return
    pipeline = Pipeline("doctor", folder=folder, defaults={"cpu": "none", "ram": "none"})
    pipeline.add("python", [python or sys.executable, "-c", _REPORT])
    # The second attempt can only come from a worker.
    pipeline.add("retry", "test {{ attempt }} = 2", retries=1)
    run = None
    try:
        run = pipeline.submit(engine=choice, warn=lambda _: None)
        status = _watch(run, timeout_s)
        yield from _judge(run, status, isinstance(engine, SchedulerEngine), os.path.abspath(parent))
    except (SchedulerError, InputError) as error:
        yield Finding(
            "small job",
            "failed",
            str(error),
            "Give the profile what the site requires: often an account, a queue or a time.",
        )
    finally:
        if run is not None:
            with suppress(SubmitError):
                run.cancel()
                run.wait(timeout=30)
            lookup.forget(run.id)
        shutil.rmtree(folder, ignore_errors=True)


def _watch(run: Run, timeout_s: float) -> Status:
    """Only looks, because `wait` would do the workers' part for them."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.1
    while (status := run.status(fresh=True)).state in ("queued", "running") and time.monotonic() < deadline:
        time.sleep(pause_s)
        pause_s = min(1.5 * pause_s, 5.0)
    return status


def _judge(run: Run, status: Status, is_cluster: bool, folder: str) -> Iterator[Finding]:
    task = status.nodes["python"].task(0)
    if task.state != "succeeded":
        if status.state in ("queued", "running"):
            yield Finding(
                "small job", "failed", run.explain("python"), "The queue may be busy: try a longer --timeout."
            )
            return
        said = "\n".join(filter(None, [run.log("python"), *(task.detail or "").splitlines()[1:], *status.notes]))
        # A job that cannot reach the folder cannot leave its complaint there either.
        if any(path.stat().st_size for path in Path(status.work).rglob("*.out")) or task.started:
            yield Finding("shared folder", "ok", f"workers write in {folder}")
            yield Finding("workers' Python", "failed", said, _FIX_PYTHON)
        else:
            yield Finding("shared folder", "failed", f"the job ended, and left nothing in {folder}", _FIX_FOLDER)
        return
    yield Finding("small job", "ok", f"ran on {task.host}" + (f" as job {task.job}" if task.job else ""))
    if not is_cluster:
        return
    yield Finding("shared folder", "ok", f"workers write in {folder}")
    python, version = run.log("python").split()[-2:]
    same = version == __version__
    yield Finding(
        "workers' Python",
        "ok" if same else "warning",
        f"{python}, with dag-submitter {version}",
        "" if same else _FIX_PYTHON,
    )
    if status.nodes["retry"].state == "succeeded":
        yield Finding("submission from workers", "ok", "a follow-up job submitted a retry")
    else:
        detail = "\n".join(status.notes) or "no retry came in time"
        yield Finding(
            "submission from workers", "warning", detail, "Use `submit PIPELINE --wait` for retries and fan-outs."
        )

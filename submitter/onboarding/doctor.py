"""`submit doctor`: checks a site step by step, ending with a small test run."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .. import __version__
from ..api.launch import start
from ..api.pipeline import NodeKeys, Pipeline, frozen_plan
from ..api.run import Run
from ..engine import Engine, Owner, RunFolder, SchedulerEngine, Site
from ..errors import InputError, QueueFull, SchedulerError, SubmitError
from ..planning.notify import Notify
from ..planning.planner import engine_options
from ..registry import engine_class
from ..spec.profile import find_profile
from ..store import lookup
from ..store.status import Status
from .cures import ProfileLine, Trial
from .site_rules import FIX_REFUSAL, Finding, SiteRules, with_lines
from .survey import host_groups, listed_limits, survey

_PRINT_VERSIONS = "import platform, submitter; print(platform.python_version(), submitter.__version__)"
_FIX_PYTHON = "Install dag-submitter where workers see it, and set `python` or `setup` in the profile's options."
_FIX_FOLDER = "Keep the pipeline, and --work, on a file system that the workers mount at the same path, and can write."
_FIX_COMMANDS = "Use a login host, or load the scheduler's module."
_FIX_TIMEOUT = "The queue may be busy: try a longer --timeout."
_FIX_SUBMISSION = "Use `submit PIPELINE --wait` for retries and fan-outs."
_FIX_VISIBILITY = (
    "Runs cannot be followed like this. Remove any wrapper or default that filters the scheduler's listing."
)


def examine(choice: str | None, folder: str, timeout_s: float) -> Iterator[Finding]:
    """Run the checks on the engine or profile named by `choice`, and yield each result as soon as it is known."""
    profile = find_profile(choice)
    options = engine_options(profile)
    engine = engine_class(profile.file.engine)(options)
    yield Finding("profile", "ok", f"engine {profile.file.engine}")
    if missing := [program for program in ("bash", *engine.programs) if not shutil.which(program)]:
        yield Finding("commands", "failed", f"not on the PATH: {', '.join(missing)}", _FIX_COMMANDS)
        return
    yield Finding("commands", "ok", ", ".join(("bash", *engine.programs)))
    try:
        site = survey(engine)
    except SchedulerError as error:
        yield Finding("scheduler", "failed", str(error), "Check that the scheduler's own commands work for you here.")
        return
    yield Finding("hosts", "ok" if site.hosts else "warning", "\n".join(host_groups(site)[:12]) or "none is listed")
    node: NodeKeys = {"cpu": "none", "ram": "none", "resources": {"memory": "200M"}}
    if isinstance(engine, SchedulerEngine):
        yield _check_limits(engine, site)
        is_refused, rules = False, SiteRules(Trial(profile, site, folder, engine.choices()))
        try:
            for finding in rules.check():
                is_refused |= finding.result == "failed"
                yield finding
        except (SchedulerError, OSError) as error:
            yield Finding("small job", "warning", f"it could not be tested beforehand: {error}")
        if is_refused:
            return
        node["gpu"] = "normal" if rules.needs_gpu else "none"
    else:
        note = "" if site.hosts[0].gpus else ", and GPU levels run on the CPU"
        yield Finding("levels", "ok", f"a level that asks for too much gets the whole machine{note}")
    yield from _test_run(choice, engine, options.get("python"), node, folder, timeout_s)


def _check_limits(engine: SchedulerEngine, site: Site) -> Finding:
    cap = engine.options.max_queued
    facts = [
        f"arrays are split at {min(site.most_elements, engine.options.max_array or site.most_elements):,}",
        f"at most {cap:,} jobs are queued"
        if cap
        else "`max_queued` is not set, so a cap is found when a job is refused",
        listed_limits(site),
    ]
    return Finding("limits", "ok", "\n".join(filter(None, facts)))


def _test_run(
    choice: str | None, engine: Engine, python: str | None, node: NodeKeys, parent: str, wait_s: float
) -> Iterator[Finding]:
    """Submit a small run that tests the shared folder, the workers' Python and submission from workers."""
    try:
        folder = tempfile.mkdtemp(prefix=".submit-doctor-", dir=parent)
        # It gets its parent's permissions, because some sites run jobs as another user.
        shutil.copymode(parent, folder)
    except OSError as error:
        yield Finding("shared folder", "failed", f"cannot write in {parent}: {error.strerror}", _FIX_FOLDER)
        return
    pipeline = Pipeline("doctor", folder=folder, defaults=node)
    pipeline.add("python", [python or sys.executable, "-c", _PRINT_VERSIONS])
    # The second attempt can only be submitted from a worker.
    pipeline.add("retry", "test {{ attempt }} = 2", retries=1)
    pipeline.add("dependent", "true", needs=["python"])
    run = None
    try:
        # In a bundle, the retry would not be submitted from a worker. And nobody is to be told of this run.
        plan = replace(frozen_plan(pipeline, engine=choice, bundle=False, warn=lambda _: None), notify=Notify())
        run = start(plan, lookup.work_folder(None, plan.cwd), "doctor", {}, lambda _: None, paused=False, attach=False)
        if isinstance(engine, SchedulerEngine):
            yield (visibility := _check_visibility(engine, run))
            if visibility.result == "failed":
                return
        status = _poll(run, wait_s)
        yield from _check_outcome(run, status, isinstance(engine, SchedulerEngine), os.path.abspath(parent))
    except QueueFull as error:
        yield Finding("small job", "failed", str(error), "Try again once some of your jobs have ended.")
    except (SchedulerError, InputError) as error:
        # A test without a real job to depend on cannot show that a site forbids this flag.
        if "kill-on-invalid-dep" in str(error):
            yield with_lines("small job", "failed", str(error), [ProfileLine("options", "kill_on_invalid_dep: false")])
        else:
            yield Finding("small job", "failed", str(error), FIX_REFUSAL)
    finally:
        if run is not None:
            with suppress(SubmitError):
                run.cancel()
                run.wait(timeout=30)
            lookup.forget(run.id)
        shutil.rmtree(folder, ignore_errors=True)


def _check_visibility(engine: SchedulerEngine, run: Run) -> Finding:
    owner, status = engine.owner(), run.status()
    if not engine.query_owners(run.id, RunFolder.numbered(status.work, 1), [owner]) and not run.status().is_final:
        return Finding("visibility", "failed", "the scheduler took our jobs, and does not list them", _FIX_VISIBILITY)
    why = engine.why_hidden(Owner("someone else", owner.scheduler))
    note = f"\nonly you can act on your live runs: {why}" if why else ""
    return Finding("visibility", "ok", f"the scheduler lists our jobs{note}")


def _poll(run: Run, timeout_s: float) -> Status:
    """Poll until the run stops. `Run.wait` would submit the retry itself, which is the workers' part of the test."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.1
    while (status := run.status(fresh=True)).state in ("queued", "running") and time.monotonic() < deadline:
        time.sleep(pause_s)
        pause_s = min(1.5 * pause_s, 5.0)
    return status


def _check_outcome(run: Run, status: Status, is_cluster: bool, folder: str) -> Iterator[Finding]:
    task = status.nodes["python"].task(0)
    folder_is_shared = Finding("shared folder", "ok", f"workers write in {folder}")
    if task.state != "succeeded":
        if status.state in ("queued", "running"):
            yield Finding("small job", "failed", run.explain("python"), _FIX_TIMEOUT)
        # A job that cannot reach the folder cannot write its error there either.
        elif any(path.stat().st_size for path in Path(status.work).rglob("*.out")) or task.started:
            output = [run.log("python"), *(task.detail or "").splitlines()[1:], *status.notes]
            yield folder_is_shared
            yield Finding("workers' Python", "failed", "\n".join(filter(None, output)), _FIX_PYTHON)
        else:
            yield Finding("shared folder", "failed", f"the job ended, and left nothing in {folder}", _FIX_FOLDER)
        return
    yield Finding("small job", "ok", f"ran on {task.host}" + (f" as job {task.job}" if task.job else ""))
    if not is_cluster:
        return
    yield folder_is_shared
    python, version = run.log("python").split()[-2:]
    versions = f"{python}, with dag-submitter {version}"
    if version == __version__:
        yield Finding("workers' Python", "ok", versions)
    else:
        yield Finding("workers' Python", "warning", versions, _FIX_PYTHON)
    # The retry itself may still be waiting, since it keeps off the host of its first attempt.
    retry = status.nodes["retry"].task(0)
    if retry.attempts > 1 or (retry.attempts == 1 and retry.state == "queued"):
        yield Finding("submission from workers", "ok", "a follow-up job submitted a retry")
    else:
        detail = "\n".join(status.notes) or "no retry was submitted before the timeout"
        yield Finding("submission from workers", "warning", detail, _FIX_SUBMISSION)

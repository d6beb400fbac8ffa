"""`submit doctor`: checks a site step by step, ending with a small test run."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .. import __version__
from ..api.pipeline import NodeKeys, Pipeline
from ..api.run import Run
from ..cluster.routing import FOLLOW_UP_REMEDY
from ..engine import Choice, Engine, Owner, RunFolder, SchedulerEngine, Site
from ..errors import InputError, SchedulerError, SubmitError
from ..names import some_of
from ..planning.planner import engine_options
from ..registry import engine_class
from ..spec.fields import LEVELS
from ..spec.profile import find_profile
from ..spec.units import format_time
from ..store import lookup
from ..store.status import Status
from .cures import MAX_VALUES, SMALL_NODE, Change, ProfileLine, Trial, exact_memory
from .site_profile import describe_queues, fitted_levels, usable_queues
from .survey import host_groups, listed_limits, survey

_PRINT_VERSIONS = "import platform, submitter; print(platform.python_version(), submitter.__version__)"
_FIX_PYTHON = "Install dag-submitter where workers see it, and set `python` or `setup` in the profile's options."
_FIX_FOLDER = "Keep the pipeline, and --work, on a file system that the workers mount at the same path, and can write."
_FIX_COMMANDS = "Use a login host, or load the scheduler's module."
_FIX_LEVELS = "Nodes at these levels are refused. Change the profile's `levels`."
_FIX_REFUSAL = "Add what the site requires to the profile: often an account, a queue or a time limit."
_FIX_TIMEOUT = "The queue may be busy: try a longer --timeout."
_FIX_SUBMISSION = "Use `submit PIPELINE --wait` for retries and fan-outs."
_FIX_VISIBILITY = (
    "Runs cannot be followed like this. Remove any wrapper or default that filters the scheduler's listing."
)
Result = Literal["ok", "warning", "failed"]


class Finding(NamedTuple):
    """The result of one check."""

    check: str
    result: Result
    detail: str
    fix: str = ""
    lines: Sequence[ProfileLine] = ()
    """The lines that cure it, to be added to the profile or to replace those with the same key."""

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "lines": [line._asdict() for line in self.lines]}


def _with_lines(check: str, result: Result, detail: str, lines: Sequence[ProfileLine]) -> Finding:
    places = (f"Under `{under}` in the profile" if under else "At the profile's top level" for under, _ in lines)
    fix = "\n".join(f"{place}, put:\n  {line}" for place, (_, line) in zip(places, lines, strict=True))
    return Finding(check, result, detail, fix, lines)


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
    if isinstance(engine, SchedulerEngine):
        yield _check_limits(engine, site)
        is_refused = False
        try:
            for finding in _SiteRules(Trial(profile, site, folder)).check():
                is_refused |= finding.result == "failed"
                yield finding
        except (SchedulerError, OSError) as error:
            yield Finding("small job", "warning", f"it could not be tested beforehand: {error}")
        if is_refused:
            return
    else:
        note = "" if site.hosts[0].gpus else ", and GPU levels run on the CPU"
        yield Finding("levels", "ok", f"a level that asks for too much gets the whole machine{note}")
    yield from _test_run(choice, engine, options.get("python"), folder, timeout_s)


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


class _SiteRules:
    """Asks whether the site would take each kind of job. Each check assumes that the earlier cures are applied."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._choices = trial.engine.choices()

    def check(self) -> Iterator[Finding]:
        for fault in self._trial.engine.site_faults():
            changes = [Change(("options", key), value) for key, value in fault.options.items()]
            yield self._finding(fault.check, "failed" if changes else "warning", fault.detail, fault.fix, changes)
        yield from self._small_job()
        if not self._trial.fault(SMALL_NODE):
            yield self._follow_up()
            yield from self._levels()

    def _finding(self, check: str, result: Result, why: str, advice: str, cure: Sequence[Change] | None) -> Finding:
        if not cure:
            return Finding(check, result, why, advice)
        finding = _with_lines(check, result, why, self._trial.lines(cure))
        self._trial = self._trial.changed(cure)
        return finding

    def _queue_names(self) -> list[str]:
        return list(describe_queues(self._trial.site, self._choices))[:MAX_VALUES]

    def _small_job(self) -> Iterator[Finding]:
        if why := self._trial.fault(SMALL_NODE):
            choices = [c for c in self._choices if c.option != "queue"] + [
                Choice("queue", q) for q in self._queue_names()
            ]
            cure = self._trial.cure(partial(Trial.fault, node=SMALL_NODE), self._trial.option_changes(choices))
            yield self._finding("small job", "failed", why, _FIX_REFUSAL, cure)

    def _follow_up(self) -> Finding:
        if not isinstance(found := self._trial.follow_up(), str):
            placement, is_exclusive = found
            facts = [f"queue {placement.queue}" if placement.queue else "the default queue"]
            facts += [format_time(placement.time_s)] if placement.time_s else []
            if is_exclusive:
                return Finding("follow-up job", "warning", f"it takes a whole host in {facts[0]}", FOLLOW_UP_REMEDY)
            has_queues = "queue" not in self._trial.engine.capabilities.ignores
            return Finding("follow-up job", "ok", ", ".join(facts) if has_queues else "it needs no queue")
        values: list[tuple[str, Any]] = [("gpus", 1), *(("queue", name) for name in self._queue_names())]
        values += [(choice.option, choice.value) for choice in self._choices if choice.option in ("qos", "account")]
        values += [("time", "10m"), ("time", "1m"), ("time", "1h"), ("memory", "200M"), ("memory", "4G")]
        candidates = [Change(("options", "follow_up", key), value) for key, value in values]
        cure = self._trial.cure(lambda trial: why if isinstance(why := trial.follow_up(), str) else "", candidates)
        return self._finding("follow-up job", "failed", found, FOLLOW_UP_REMEDY, cure)

    def _levels(self) -> Iterator[Finding]:
        has_fault = False
        for axis in ("cpu", "ram", "gpu"):
            nodes = {level: {**SMALL_NODE, axis: level} for level in LEVELS}
            reported: set[str] = set()
            for level, node in nodes.items():
                if level not in reported and (why := self._trial.fault(node)):
                    alike = [other for other in LEVELS[LEVELS.index(level) :] if self._trial.fault(nodes[other]) == why]
                    cure = self._trial.cure(partial(Trial.fault, node=node), self._level_changes(axis, level))
                    # A level that the cure does not help gets a finding of its own.
                    alike = [other for other in alike if not cure or not self._trial.changed(cure).fault(nodes[other])]
                    reported.update(alike)
                    has_fault, names = True, some_of([f"{axis} {other}" for other in alike])
                    yield self._finding("levels", "warning", f"{names}: {why}", _FIX_LEVELS, cure)
        if not has_fault:
            yield Finding("levels", "ok", "each level fits some host")

    def _level_changes(self, axis: str, level: str) -> list[Change]:
        """The changes that may let a level run: first those that keep what it asks for."""
        trial = self._trial
        changes = [change for change in trial.option_changes(self._choices) if change.path[-1] == "gpu_flag"]
        if not trial.profile.file.queues and not trial.engine.capabilities.picks_queue:
            queues = usable_queues(trial, self._choices, describe_queues(trial.site, self._choices))[0]
            changes += [Change(("queues",), queues)] * bool(queues)
        fitted = fitted_levels([host for host in trial.site.hosts if host.in_default_queue])
        # Levels replace the built-in ones as a whole, and each axis's entries are for the levels above them too.
        written = trial.data.get("levels") or {"all": {"slots": 1}, **fitted_levels([])}
        below = LEVELS[: LEVELS.index(level) + 1]
        own = {str(name).lower(): (name, entry) for name, entry in (written.get(axis) or {}).items()}
        name, entry = own.get(level) or (level, next((own[o][1] for o in reversed(below) if o in own), {}))
        entry = entry or next((fitted[axis][other] for other in reversed(below) if other in fitted[axis]), {})
        largest = max(trial.site.hosts, key=lambda host: host.memory_mb, default=None)
        entries = [{**entry, "queue": queue} for queue in self._queue_names()]
        entries.append({key: value for key, value in entry.items() if key != "features"})
        entries += [{**entry, "memory": exact_memory(largest.memory_mb)}] if largest and "memory" in entry else []
        entries += [fitted[axis][other] for other in reversed(below) if other in fitted[axis]][:1]
        if "levels" in trial.data:
            return changes + [Change(("levels", axis, name), other) for other in entries]
        return changes + [Change(("levels",), {**written, axis: {**written[axis], name: other}}) for other in entries]


def _test_run(choice: str | None, engine: Engine, python: str | None, parent: str, wait_s: float) -> Iterator[Finding]:
    """Submit a small run that tests the shared folder, the workers' Python and submission from workers."""
    try:
        folder = tempfile.mkdtemp(prefix=".submit-doctor-", dir=parent)
        # It gets its parent's permissions, because some sites run jobs as another user.
        shutil.copymode(parent, folder)
    except OSError as error:
        yield Finding("shared folder", "failed", f"cannot write in {parent}: {error.strerror}", _FIX_FOLDER)
        return
    smallest: NodeKeys = {"cpu": "none", "ram": "none", "resources": {"memory": "200M"}}
    pipeline = Pipeline("doctor", folder=folder, defaults=smallest)
    pipeline.add("python", [python or sys.executable, "-c", _PRINT_VERSIONS])
    # The second attempt can only be submitted from a worker.
    pipeline.add("retry", "test {{ attempt }} = 2", retries=1)
    pipeline.add("dependent", "true", needs=["python"])
    run = None
    try:
        run = pipeline.submit(engine=choice, warn=lambda _: None)
        if isinstance(engine, SchedulerEngine):
            yield (visibility := _check_visibility(engine, run))
            if visibility.result == "failed":
                return
        status = _poll(run, wait_s)
        yield from _check_outcome(run, status, isinstance(engine, SchedulerEngine), os.path.abspath(parent))
    except (SchedulerError, InputError) as error:
        # A test without a real job to depend on cannot show that a site forbids this flag.
        if "kill-on-invalid-dep" in str(error):
            yield _with_lines("small job", "failed", str(error), [ProfileLine("options", "kill_on_invalid_dep: false")])
        else:
            yield Finding("small job", "failed", str(error), _FIX_REFUSAL)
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
    if status.nodes["retry"].state == "succeeded":
        yield Finding("submission from workers", "ok", "a follow-up job submitted a retry")
    else:
        detail = "\n".join(status.notes) or "no retry was submitted before the timeout"
        yield Finding("submission from workers", "warning", detail, _FIX_SUBMISSION)

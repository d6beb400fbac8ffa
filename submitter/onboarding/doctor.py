"""Checks a site step by step, and says what works and how to fix what does not."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from typing import Literal

from ..cluster.job_requests import with_default_queue
from ..engine import Engine, SchedulerEngine, Site
from ..errors import SchedulerError
from ..names import some_of
from ..planning.planner import engine_options, resources_for
from ..registry import engine_class
from ..spec.fields import LEVELS
from ..spec.profile import Profile, find_profile
from .finding import Finding
from .survey import host_groups, listed_limits, survey
from .trial import trial


def examine(choice: str | None, folder: str, timeout_s: float) -> Iterator[Finding]:
    profile = find_profile(choice)
    options = engine_options(profile)
    engine = engine_class(profile.file.engine)(options)
    yield Finding("profile", "ok", f"engine {profile.file.engine}")
    if missing := [program for program in ("bash", *engine.programs) if not shutil.which(program)]:
        yield Finding(
            "commands",
            "failed",
            f"not on the PATH: {', '.join(missing)}",
            "Use a login host, or load the scheduler's module.",
        )
        return
    yield Finding("commands", "ok", ", ".join(("bash", *engine.programs)))
    try:
        site = survey(engine)
    except SchedulerError as error:
        yield Finding("scheduler", "failed", str(error), "Check that the scheduler's own commands work for you here.")
        return
    yield Finding("hosts", "ok" if site.hosts else "warning", "\n".join(host_groups(site)[:12]) or "none is listed")
    if isinstance(engine, SchedulerEngine):
        yield _limits(engine, site)
    yield from _levels(profile, engine, site)
    yield from trial(choice, engine, options.get("python"), folder, timeout_s)


def _limits(engine: SchedulerEngine, site: Site) -> Finding:
    cap = engine.options.max_queued
    facts = [
        f"arrays are split at {min(site.most_elements, engine.options.max_array or site.most_elements):,}",
        f"at most {cap:,} jobs are queued" if cap else "a cap on queued jobs is found by refusal (`max_queued`)",
        listed_limits(site),
    ]
    return Finding("limits", "ok", "\n".join(filter(None, facts)))


def _levels(profile: Profile, engine: Engine, site: Site) -> Iterator[Finding]:
    if not isinstance(engine, SchedulerEngine):
        note = "" if site.hosts[0].gpus else ", and GPU levels run on the CPU"
        yield Finding("levels", "ok", f"a level that asks for too much gets the whole machine{note}")
        return
    misfits: dict[str, list[str]] = {}
    for axis in ("cpu", "ram", "gpu"):
        for level in LEVELS:
            levels = {"cpu": "normal", "ram": "normal", "gpu": "none", axis: level}
            resources = with_default_queue(
                engine, resources_for(profile.file.levels, levels["cpu"], levels["ram"], levels["gpu"])
            )
            if not site.suitable(resources):
                misfits.setdefault(site.why_unsuitable(resources), []).append(f"{axis} {level}")
    for why, names in misfits.items():
        result: Literal["failed", "warning"] = (
            "failed" if "gpu none" in names and engine.options.check_hosts else "warning"
        )
        yield Finding(
            "levels",
            result,
            f"{some_of(names)}: {why}",
            "Nodes at these levels are refused. Change the profile's `levels`.",
        )
    if not misfits:
        yield Finding("levels", "ok", "each level fits some host")

"""Drafts a profile from what the scheduler says of its hosts and limits."""

from __future__ import annotations

import json
import shutil

from ..engine import SchedulerEngine
from ..engine.site import Host
from ..errors import InputError
from ..planning.job_templates import BUILT_IN, render_template
from ..planning.planner import engine_options
from ..registry import engine_class, installed
from ..spec.profile import Profile, built_in_levels
from .survey import host_groups, listed_limits, survey


def detect_engine() -> str:
    """The engine whose commands are here. For writing a profile only: a run never goes to a cluster unasked."""
    found: list[str] = []
    for name in installed("engine"):
        try:
            programs = engine_class(name).programs
        except InputError:
            continue
        found += [name] if programs and all(map(shutil.which, programs)) else []
    if len(found) > 1:
        raise InputError(f"the commands of {' and '.join(found)} are all here", "Choose one with --engine.")
    return found[0] if found else "local"


def draft_profile(profile: Profile) -> str:
    engine = engine_class(profile.file.engine)(engine_options(profile))
    site = survey(engine)
    if not site.hosts:
        raise InputError("the scheduler lists no hosts", "Write the profile by hand, with `check_hosts: false`.")
    usual = [host for host in site.hosts if host.in_default_queue]
    queue = None if usual else site.hosts[0].queue
    usual = usual or [host for host in site.hosts if host.queue == queue]
    gpu_hosts = [host for host in usual if host.gpus] or [host for host in site.hosts if host.gpus]
    plain_features = {feature for host in site.hosts if not host.gpus for feature in host.features}
    times = [host.most_time_s for host in site.hosts]
    return render_template(
        BUILT_IN,
        {},
        "starters/profile.yaml.j2",
        engine=profile.file.engine,
        is_cluster=isinstance(engine, SchedulerEngine),
        options=profile.file.options or {},
        groups=host_groups(site),
        limits=listed_limits(site),
        queue=queue,
        queues=", ".join(dict.fromkeys(host.queue for host in site.hosts if host.queue)),
        levels=_fitted_levels(usual, gpu_hosts[0].queue if gpu_hosts and gpu_hosts[0] not in usual else None),
        gpu_features=", ".join(sorted({name for host in gpu_hosts for name in host.features} - plain_features)),
        slots=max(host.slots for host in usual),
        most_memory=_exactly(max(host.memory_mb for host in site.hosts)),
        most_time=f"{max(filter(None, times))}s" if all(times) else None,
    )


def _exactly(megabytes: int) -> str:
    return f"{megabytes // 1024}G" if megabytes % 1024 == 0 else f"{megabytes}M"


def _fitted_levels(hosts: list[Host], gpu_queue: str | None) -> dict[str, dict[str, str]]:
    """The built-in levels, cut down to what the largest host has."""
    largest = max(hosts, key=lambda host: (host.memory_mb, host.slots))
    levels: dict[str, dict[str, str]] = {}
    for axis in ("cpu", "ram", "gpu"):
        for level, entry in getattr(built_in_levels(), axis).items():
            parts = [
                f"slots: {[min(end, largest.slots) for end in entry.slots]}" if entry.slots else "",
                f"memory: {_exactly(min(entry.memory, largest.memory_mb))}" if entry.memory else "",
                f"gpus: {entry.gpus[0]}" if entry.gpus else "",
                f"queue: {json.dumps(gpu_queue)}" if entry.gpus and gpu_queue else "",
            ]
            levels.setdefault(axis, {})[level] = f"{{{', '.join(filter(None, parts))}}}"
    return levels

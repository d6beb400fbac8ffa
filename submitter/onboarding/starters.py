"""`submit init`: writes a first pipeline, or a profile drafted from the scheduler's hosts and limits."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from ..engine import Host, SchedulerEngine
from ..errors import InputError
from ..names import suggest
from ..planning.job_templates import BUILT_IN, render_template
from ..planning.planner import engine_options
from ..registry import engine_class, installed
from ..spec.profile import Profile, built_in_levels
from ..spec.schema import pipeline_schema
from .survey import host_groups, listed_limits, survey

SCHEMA_FILE = "pipeline.schema.json"


def _write_new(folder: Path, texts: Mapping[str, str]) -> Path:
    """Write the files, overwriting none but the schema, and return the first one's path."""
    paths = {folder / name: text for name, text in texts.items()}
    for path in paths:
        if path.name != SCHEMA_FILE and (path.exists() or path.is_symlink()):
            raise InputError("it exists already, and was not overwritten", "Name another folder.", file=path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in paths.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", "Name another folder.", file=error.filename) from None
    return next(iter(paths))


def write_pipeline(folder: Path, example: str) -> Path:
    entries = (files(BUILT_IN) / "starters").iterdir()
    starters = {entry.name.removesuffix(".json"): entry for entry in entries if entry.name.endswith(".json")}
    if example not in starters:
        raise InputError(f"unknown example {example!r}", suggest(example, sorted(starters)), place="--example")
    text = starters[example].read_text().replace("{\n", f'{{\n  "$schema": "./{SCHEMA_FILE}",\n', 1)
    return _write_new(folder, {"pipeline.json": text, SCHEMA_FILE: json.dumps(pipeline_schema(), indent=2) + "\n"})


def write_profile(folder: Path, profile: Profile) -> Path:
    return _write_new(folder, {"profile.yaml": _draft_profile(profile)})


def detect_engine() -> str:
    """Find the engine whose commands are on the PATH. Only `init` does this: a run never picks a cluster itself."""
    found: list[str] = []
    for name in installed("engine"):
        try:
            programs = engine_class(name).programs
        except InputError:
            continue
        found += [name] if programs and all(map(shutil.which, programs)) else []
    if len(found) > 1:
        raise InputError(f"the commands of {' and '.join(found)} are all on the PATH", "Choose one with --engine.")
    return found[0] if found else "local"


def _draft_profile(profile: Profile) -> str:
    engine = engine_class(profile.file.engine)(engine_options(profile))
    site = survey(engine)
    if not site.hosts:
        raise InputError("the scheduler lists no hosts", "Write the profile by hand, with `check_hosts: false`.")
    default_hosts = [host for host in site.hosts if host.in_default_queue]
    queue = None if default_hosts else site.hosts[0].queue
    default_hosts = default_hosts or [host for host in site.hosts if host.queue == queue]
    gpu_hosts = [host for host in default_hosts if host.gpus] or [host for host in site.hosts if host.gpus]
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
        levels=_fitted_levels(
            default_hosts, gpu_hosts[0].queue if gpu_hosts and gpu_hosts[0] not in default_hosts else None
        ),
        gpu_features=", ".join(sorted({name for host in gpu_hosts for name in host.features} - plain_features)),
        slots=max(host.slots for host in default_hosts),
        max_memory=_exact_memory(max(host.memory_mb for host in site.hosts)),
        max_time=f"{max(filter(None, times))}s" if all(times) else None,
    )


def _exact_memory(megabytes: int) -> str:
    return f"{megabytes // 1024}G" if megabytes % 1024 == 0 else f"{megabytes}M"


def _fitted_levels(hosts: list[Host], gpu_queue: str | None) -> dict[str, dict[str, str]]:
    """Return the built-in levels as YAML text, reduced to what the largest host has."""
    largest = max(hosts, key=lambda host: (host.memory_mb, host.slots))
    levels: dict[str, dict[str, str]] = {}
    for axis in ("cpu", "ram", "gpu"):
        for level, entry in getattr(built_in_levels(), axis).items():
            parts = [
                f"slots: {[min(end, largest.slots) for end in entry.slots]}" if entry.slots else "",
                f"memory: {_exact_memory(min(entry.memory, largest.memory_mb))}" if entry.memory else "",
                f"gpus: {entry.gpus[0]}" if entry.gpus else "",
                f"queue: {json.dumps(gpu_queue)}" if entry.gpus and gpu_queue else "",
            ]
            levels.setdefault(axis, {})[level] = f"{{{', '.join(filter(None, parts))}}}"
    return levels

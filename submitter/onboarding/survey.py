"""Asks an engine for its hosts and limits, and describes them in a few lines."""

from __future__ import annotations

import os

from ..engine import UNKNOWN_MEMORY_MB, Engine, Host, MachineEngine, SchedulerEngine, Site
from ..errors import InputError
from ..names import some_of
from ..spec.units import format_memory, format_time


def survey(engine: Engine) -> Site:
    """Return the hosts and limits of a cluster, or of this machine. Raises SchedulerError."""
    if isinstance(engine, SchedulerEngine):
        return engine.site()
    if isinstance(engine, MachineEngine):
        machine = engine.machine()
        return Site([Host(os.uname().nodename, machine.slots, machine.memory_mb, len(machine.gpus))])
    raise InputError("the engine is of no known kind", "Derive it from SchedulerEngine.")


def host_groups(site: Site) -> list[str]:
    """Describe the hosts, with one line for each group of identical ones."""
    groups: dict[str, list[str]] = {}
    for host in site.hosts:
        facts = [
            f"{host.slots} slots",
            format_memory(host.memory_mb) if host.memory_mb < UNKNOWN_MEMORY_MB else "",
            f"{host.gpus} GPU{'s' * (host.gpus > 1)}" if host.gpus else "",
            f"features {' '.join(host.features)}" if host.features else "",
            f"queue {host.queue}" if host.queue else "",
            f"at most {format_time(host.most_time_s)}" if host.most_time_s else "",
            "whole hosts only" if host.is_exclusive else "",
        ]
        groups.setdefault(", ".join(filter(None, facts)), []).append(host.name)
    return [f"{some_of(names, 3)}: {facts}" for facts, names in groups.items()]


def listed_limits(site: Site) -> str:
    return ", ".join(f"{name} {value}" for name, value in site.limits.items())

"""A cluster's hosts and limits, and which hosts suit a request."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from glob import has_magic

from ..names import suggest
from ..planning.resources import Resources
from ..spec.units import format_memory, format_time

MAX_ELEMENTS = 100_000
"""The most elements in one array, even if the scheduler allows more."""
UNKNOWN_MEMORY_MB = 1 << 30
"""Stands for the memory of a host that reports none, so that no work is refused for it."""


@dataclass(frozen=True)
class Host:
    """A host as one queue offers it. A host in two queues is listed twice."""

    name: str
    slots: int
    memory_mb: int
    gpus: int = 0
    features: Collection[str] = ()
    queue: str | None = None
    in_default_queue: bool = True
    most_time_s: int | None = None
    """The longest time that a job may ask for here, or None if there is no limit."""
    free_slots: int = 0
    is_up: bool = True
    """False if no job can start here until an administrator acts."""
    is_exclusive: bool = False
    """Whether this queue gives each job the whole host."""

    def is_excluded_by(self, resources: Resources) -> bool:
        too_small = self.memory_mb < (resources.min_host_memory_mb or 0)
        return too_small or any(fnmatchcase(self.name, pattern) for pattern in resources.exclude_hosts)


@dataclass(frozen=True)
class Site:
    """A cluster's hosts and limits."""

    hosts: Sequence[Host]
    """Empty if the site does not show them."""
    most_elements: int = MAX_ELEMENTS
    """The largest array that the scheduler accepts, like Slurm's MaxArraySize."""
    limits: Mapping[str, str] = field(default_factory=dict)
    """The scheduler's other limits, by its own names. `submit doctor` shows them."""

    @property
    def queues(self) -> list[str]:
        return list(dict.fromkeys(host.queue for host in self.hosts if host.queue))

    def suitable(self, resources: Resources) -> list[Host]:
        tests = [test for _, test in _requirements(resources)]
        return [host for host in self.hosts if all(test(host) for test in tests)]

    def excluded(self, resources: Resources) -> list[str]:
        """Name the hosts that `exclude_hosts` and `min_host_memory` rule out, for schedulers that need a list."""
        if not self.hosts:
            return sorted(name for name in resources.exclude_hosts if not has_magic(name))
        return sorted({host.name for host in self.hosts if host.is_excluded_by(resources)})

    def why_unsuitable(self, resources: Resources) -> str:
        """Describe the first requirement that leaves no host, or return an empty string if some host suits."""
        candidates = list(self.hosts)
        met: list[str] = []
        for description, test in _requirements(resources):
            if not (remaining := [host for host in candidates if test(host)]):
                among = f" that {' and '.join(met)}" if met else ""
                return f"no host{among} {description}.{self._hint(resources, description)}"
            if len(remaining) < len(candidates):
                met.append(description)
            candidates = remaining
        return ""

    def _hint(self, resources: Resources, description: str) -> str:
        features = {feature for host in self.hosts for feature in host.features}
        unknown = [feature for feature in resources.features if feature not in features and feature in description]
        if unknown:
            return f" {suggest(unknown[0], sorted(features))}"
        if resources.queue and "queue" in description:
            return f" {suggest(resources.queue, sorted(self.queues))}"
        anywhere = self.suitable(replace(resources, queue=",".join(self.queues)))
        plainest_first = sorted(anywhere, key=lambda host: (host.gpus > 0, host.is_exclusive))
        fitting = list(dict.fromkeys(host.queue for host in plainest_first if host.queue))
        return (
            f" It fits the queue {' or '.join(fitting[:3])}: put `queue: {fitting[0]}` in its `resources`."
            if fitting
            else ""
        )


def _requirements(resources: Resources) -> list[tuple[str, Callable[[Host], bool]]]:
    """List what a host must meet, each as a description and a test."""
    slots, gpus = resources.slots[0], resources.gpus[0]
    memory_mb, time_s = resources.memory_mb or 0, resources.time_s or 0
    host_memory_mb, avoided = resources.min_host_memory_mb or 0, resources.exclude_hosts
    queues = resources.queue.split(",") if resources.queue else None
    return [
        (
            f"is in the queue {resources.queue}" if queues else "is in the default queue",
            lambda host: host.queue in queues if queues and host.queue else host.in_default_queue,
        ),
        (f"is outside {', '.join(avoided)}", lambda host: not any(fnmatchcase(host.name, glob) for glob in avoided)),
        (f"has {format_memory(host_memory_mb)} of memory in all", lambda host: host.memory_mb >= host_memory_mb),
        *((f"has the feature {feature}", _has_feature(feature)) for feature in resources.features),
        (f"has {gpus} GPU{'s' * (gpus != 1)}", lambda host: host.gpus >= gpus),
        (f"has {slots} slots", lambda host: host.slots >= slots),
        (f"has {format_memory(memory_mb)} of memory", lambda host: host.memory_mb >= memory_mb),
        (f"allows a job of {format_time(time_s)}", lambda host: (host.most_time_s or time_s) >= time_s),
    ]


def _has_feature(feature: str) -> Callable[[Host], bool]:
    """Make the test for a feature, in which `a|b` means either."""
    return lambda host: any(choice in host.features for choice in feature.split("|"))

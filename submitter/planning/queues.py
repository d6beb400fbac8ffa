"""The profile's queues and limits, and the rule that sends a job to a queue that fits it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .resources import Resources, lowest

FOLLOW_UP_NODE_OPTIONS = ("account", "qos", "directives")
"""The keys of `options.follow_up` that reach the engine as a node's options would."""


class Limits(NamedTuple):
    """What a queue or a QOS allows one job. None is no limit."""

    time_s: int | None = None
    slots: int | None = None
    memory_mb: int | None = None
    gpus: int | None = None
    min_gpus: int = 0
    features: Sequence[str] | None = None
    options: Mapping[str, Any] = {}
    """Node options that jobs need in this queue."""

    def allow(self, resources: Resources) -> bool:
        memory_mb = max(resources.memory_mb or 0, resources.min_host_memory_mb or 0)
        asked = (resources.time_s or 0, resources.slots[0], memory_mb, resources.gpus[0])
        has_features = self.features is None or all(
            set(feature.split("|")).intersection(self.features) for feature in resources.features
        )
        is_within = all(limit is None or amount <= limit for amount, limit in zip(asked, self[:4], strict=True))
        return is_within and has_features and resources.gpus[0] >= self.min_gpus


class Route(NamedTuple):
    """One way to submit a job."""

    resources: Resources
    options: Mapping[str, Any]
    """The node's options, with those that the queue adds."""
    max_time_s: int | None = None


@dataclass(frozen=True)
class QueueRules:
    queues: Mapping[str, Limits] = field(default_factory=dict)
    """In order of preference."""
    qos: Mapping[str, Limits] = field(default_factory=dict)
    default_time_s: int | None = None
    """The time limit of a job whose node gives none."""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> QueueRules:
        queues, qos = ({name: Limits(*row) for name, row in data.get(key, {}).items()} for key in ("queues", "qos"))
        return cls(queues, qos, data.get("default_time_s"))

    def routes(self, resources: Resources, options: Mapping[str, Any], profile: Mapping[str, Any]) -> Iterator[Route]:
        """Yield the queue that the node or the profile's options name, or else each one that fits, best first.

        If none fits, the only route names no queue, and leaves the choice to the scheduler.
        """
        named = resources.queue or profile.get("queue")
        fitting: list[str | None] = (
            [] if named else [name for name, limits in self.queues.items() if limits.allow(resources)]
        )
        for queue in fitting or [named]:
            # A job in several queues must be within the limits of each.
            limits = [self.queues.get(name, Limits()) for name in (queue or "").split(",")]
            merged = {**limits[0].options, **{key: value for key, value in options.items() if value}}
            limits.append(self.qos.get(merged.get("qos") or profile.get("qos") or "", Limits()))
            max_time_s, (low, high) = lowest(*(entry.time_s for entry in limits)), resources.slots
            slots = (low, max(low, lowest(high, *(entry.slots for entry in limits)) or high))
            time_s = resources.time_s or (self.default_time_s and lowest(self.default_time_s, max_time_s))
            yield Route(replace(resources, queue=queue, slots=slots, time_s=time_s), merged, max_time_s)

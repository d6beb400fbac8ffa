"""What a task or a job asks of a host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_PLAN_FIELDS = {"memory": "memory_mb", "time": "time_s", "min_host_memory": "min_host_memory_mb"}


@dataclass(frozen=True)
class Resources:
    slots: tuple[int, int] = (1, 1)
    gpus: tuple[int, int] = (0, 0)
    memory_mb: int | None = None
    time_s: int | None = None
    features: Sequence[str] = ()
    exclude_hosts: Sequence[str] = ()
    min_host_memory_mb: int | None = None
    queue: str | None = None
    licenses: Sequence[str] = ()
    hosts: int = 1
    """How many hosts a node with roles spans. The other amounts are for each host."""
    outright: Sequence[str] = ()
    """The keys that the node sets explicitly under `resources`, and not through its levels."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Resources:
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in data.items()
        }
        return cls(**fields)


def with_overrides(resources: Resources, overrides: Mapping[str, Any]) -> Resources:
    """Apply the fields that one chunk's item sets."""
    keys = {field: key for key, field in _PLAN_FIELDS.items()}
    outright = (*resources.outright, *(keys.get(field, field) for field in overrides))
    return Resources.from_json({**vars(resources), **overrides, "outright": outright})


def plan_fields(request: Mapping[str, Any]) -> dict[str, Any]:
    """Convert validated keys of `resources` to fields of `Resources`."""
    return {
        _PLAN_FIELDS.get(key, key): tuple(sorted(set(value))) if isinstance(value, list) else value
        for key, value in request.items()
    }


def lowest(*limits: int | None) -> int | None:
    """The lowest of the limits that are set."""
    return min((limit for limit in limits if limit), default=None)

"""Turns cpu, ram and gpu levels into resources."""

from __future__ import annotations

from functools import cache
from typing import Any

from ..spec.fields import LEVELS, ResourceRequest
from ..spec.profile import Levels
from .plan import Resources

_FIELD_NAMES = {"memory": "memory_mb", "time": "time_s", "min_host_memory": "min_host_memory_mb"}


@cache
def built_in_levels() -> Levels:
    return Levels.model_validate(
        {
            "all": {"slots": 1},
            "cpu": {"normal": {"slots": [1, 2]}, "intensive": {"slots": [2, 4]}},
            "ram": {
                "normal": {"slots": [1, 2], "memory": "1G"},
                "intensive": {"slots": [2, 4], "memory": "4G"},
                "extreme": {"slots": [2, 4], "memory": "16G"},
            },
            "gpu": {"normal": {"gpus": 1}},
        }
    )


def resolve(levels: Levels | None, cpu: str, ram: str, gpu: str, own: ResourceRequest | None = None) -> Resources:
    levels = levels or built_in_levels()
    gpu_entry = _entry(levels.gpu, gpu, lowest="none" if gpu == "none" else "normal")
    entries = (
        levels.all,
        _entry(levels.cpu, cpu),
        _entry(levels.ram, ram),
        gpu_entry or _entry(built_in_levels().gpu, gpu),
    )
    merged: dict[str, Any] = {}
    for entry in filter(None, entries):
        for key, value in entry.given().items():
            merged[key] = _merge(merged[key], value) if key in merged else value
    outright = own.given() if own else {}
    merged.update(outright)
    merged.pop("hosts", None)
    fields = {
        _FIELD_NAMES.get(key, key): tuple(sorted(set(value))) if isinstance(value, list) else value
        for key, value in merged.items()
    }
    return Resources(**fields, outright=tuple(outright))  # type: ignore[arg-type]


def _entry(axis: dict[Any, ResourceRequest], level: str, lowest: str = "none") -> ResourceRequest | None:
    """The level's entry, or the next lower one that there is."""
    candidates = LEVELS[LEVELS.index(lowest) : LEVELS.index(level) + 1]
    return next((axis[candidate] for candidate in reversed(candidates) if candidate in axis), None)


def _merge(first: Any, second: Any) -> Any:
    if isinstance(first, tuple):
        return max(first[0], second[0]), max(first[1], second[1])
    if isinstance(first, list):
        return first + second
    # Queues cannot be merged: the later entry is the more specific.
    return second if isinstance(first, str) else max(first, second)

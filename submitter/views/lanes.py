"""Packs attempts into a few lanes for each host, for the timeline."""

from __future__ import annotations

import heapq
import math
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

MAX_BARS = 1500
MAX_LANES_PER_HOST = 16
MAX_HOSTS = 60

Row = tuple[float, float, str, str, int]
"""A bar's first five fields. A tuple, because a large run has very many."""


@dataclass(slots=True)
class Bar:
    start: float
    end: float
    state: str
    node: str
    chunk: int
    tasks: int = 1


class HostLanes(NamedTuple):
    name: str
    lanes: list[list[Bar]]


def host_lanes(by_host: dict[str, list[Row]], origin: float, length: float) -> list[HostLanes]:
    # Past what a screen can show, neighbours in a lane become one bar.
    merge_within = length / 400 if sum(map(len, by_host.values())) > MAX_BARS else -math.inf
    names = sorted(by_host)
    groups = [(name, by_host[name]) for name in names[:MAX_HOSTS]]
    if rest := names[MAX_HOSTS:]:
        groups.append((f"{len(rest)} more hosts", [row for name in rest for row in by_host[name]]))
    return [HostLanes(name, _lanes(rows, origin, merge_within)) for name, rows in groups]


def _lanes(rows: list[Row], origin: float, merge_within: float) -> list[list[Bar]]:
    lanes: list[list[Bar]] = []
    free_at: list[tuple[float, int]] = []
    for start, end, state, node, chunk in sorted(rows, key=itemgetter(0)):
        start, end = start - origin, end - origin
        if free_at and (free_at[0][0] <= start or len(lanes) == MAX_LANES_PER_HOST):
            index = free_at[0][1]
            heapq.heapreplace(free_at, (end, index))
        else:
            heapq.heappush(free_at, (end, index := len(lanes)))
            lanes.append([])
        last = lanes[index][-1] if lanes[index] else None
        if last and start - last.end <= merge_within and (last.state, last.node) == (state, node):
            last.end, last.tasks = max(last.end, end), last.tasks + 1
        else:
            lanes[index].append(Bar(start, end, state, node, chunk))
    return lanes

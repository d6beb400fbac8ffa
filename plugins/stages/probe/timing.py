"""Times round trips of each message size within a time budget, over any transport."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from submitter import SubmitError

from .report import Row

SIZES = (0, *(10**power for power in range(8)))
MIN_ITERATIONS, MAX_ITERATIONS = 5, 100_000
_WARM_UP_SHARE, _MIN_WARM_UPS = 0.1, 2

Payload = NDArray[np.uint8]
RoundTrip = Callable[[Payload], Payload]
Clock = Callable[[], float]


def measure(round_trip: RoundTrip, budget_s: float, clock: Clock = time.perf_counter) -> list[Row]:
    """Time each message size. Each gets an equal share of the budget, and at least `MIN_ITERATIONS` round trips."""
    share_s = budget_s / len(SIZES)
    rows = []
    for size in SIZES:
        # Random, so that a compressing link gains nothing.
        payload = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
        _repeat(round_trip, payload, _WARM_UP_SHARE * share_s, _MIN_WARM_UPS, clock)
        trips_s = _repeat(round_trip, payload, (1 - _WARM_UP_SHARE) * share_s, MIN_ITERATIONS, clock)
        rows.append(_summarise(size, trips_s))
    return rows


def _repeat(round_trip: RoundTrip, payload: Payload, budget_s: float, min_trips: int, clock: Clock) -> list[float]:
    trips_s: list[float] = []
    deadline = clock() + budget_s
    while len(trips_s) < min_trips or (len(trips_s) < MAX_ITERATIONS and clock() < deadline):
        # Changed each time, so that a stale buffer cannot be mistaken for the echo.
        payload[:1] += 1
        payload[-1:] += 2
        started = clock()
        echo = round_trip(payload)
        trips_s.append(clock() - started)
        if not np.array_equal(echo, payload):
            raise SubmitError(f"the echo of a message of {payload.size:,} bytes differs from what was sent")
    return trips_s


def _summarise(size: int, trips_s: list[float]) -> Row:
    one_way_us = 1e6 * np.array(trips_s) / 2
    median_us = float(np.median(one_way_us))
    return Row(
        bytes=size,
        iterations=len(trips_s),
        median_us=median_us,
        p99_us=float(np.percentile(one_way_us, 99, method="higher")),
        megabytes_per_s=size / median_us,
        megabits_per_s=8 * size / median_us,
    )

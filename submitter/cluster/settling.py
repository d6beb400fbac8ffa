"""Records what has ended, and takes out of the queue what must not run."""

from __future__ import annotations

import time

from .desk import Desk, as_ranges
from .patience import Patience
from .queue import Elements
from .review import ElementKey, review

CANCEL_PATIENCE_S = 45.0


class Settler:
    def __init__(self, desk: Desk, patience: Patience) -> None:
        self._desk, self._patience = desk, patience
        self._never_started: set[ElementKey] = set()
        self._in_doubt_since: dict[ElementKey, float] = {}

    def settle(self, asked_at: float) -> bool:
        """Judge what has ended. Returns whether anything is still in doubt."""
        desk = self._desk
        overdue = {key for key, since in self._in_doubt_since.items() if asked_at - since >= desk.orders.grace_s}
        found = review(desk.state, desk.queue, overdue | self._never_started, desk.post_mortem)
        if found.settled or found.parked:
            desk.state.commit(
                settled=as_ranges(found.settled), withdrawn=as_ranges(found.parked), verdicts=found.verdicts
            )
        self._in_doubt_since = {key: self._in_doubt_since.get(key, time.monotonic()) for key in found.doubts}
        return bool(found.doubts)

    def note_never_started(self, elements: Elements) -> None:
        """No result of theirs can turn up late, so they need no grace."""
        self._never_started.update(_keys(elements))

    def withdraw(self, elements: Elements) -> bool:
        """Returns whether it is worth waiting for them to leave the queue."""
        self._desk.withdraw(elements)
        # A list, so that the wait starts for every one of them.
        overdue = [self._patience.has_waited(("cancel", key), CANCEL_PATIENCE_S) for key in _keys(elements)]
        return not all(overdue)


def _keys(elements: Elements) -> list[ElementKey]:
    return [(number, index) for number, indices in elements.items() for index in indices]

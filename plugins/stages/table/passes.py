"""An owner's record of the keys that each coming pass needs."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..arrays import Keys


class PassName(NamedTuple):
    table: str
    number: int
    width: int

    def __str__(self) -> str:
        return f"pass {self.number} of table {self.table!r} at width {self.width}"


class PassLedger:
    """Any number of passes may be open at once. Each of `clients` reports once to each, even with no keys."""

    def __init__(self, clients: int) -> None:
        self._clients = range(clients)
        self._reports: defaultdict[PassName, dict[int, Keys | Exception]] = defaultdict(dict)
        self._taken: set[PassName] = set()
        self._changed = threading.Condition()

    def report(self, name: PassName, client: int, keys: Keys, load: Callable[[Keys], None]) -> None:
        """It counts only once `load` has returned. If that fails, so does the pass."""
        if client not in self._clients:
            raise ValueError(f"there is no client {client}: the table was set up for {len(self._clients)}")
        try:
            load(keys)
        except Exception as error:
            self._record(name, client, error)
            raise
        self._record(name, client, keys.copy())

    def wait(self, name: PassName, timeout_s: float) -> None:
        """Until the pass is complete, as one that has been taken is."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._absent(name), timeout_s):
                late = ", ".join(f"client {client}" for client in self._absent(name))
                raise ValueError(f"{name} has no keys from {late} after {timeout_s:g} s")

    def take(self, name: PassName) -> Keys:
        """The distinct keys of a complete pass, in order, once."""
        with self._changed:
            self._refuse_if_taken(name)
            self.wait(name, 0)
            reports = self._reports.pop(name)
            self._taken.add(name)
        return np.unique(np.concatenate([keys for keys in reports.values() if isinstance(keys, np.ndarray)]))

    def _absent(self, name: PassName) -> list[int]:
        reports = self._reports.get(name, {})
        for client, report in reports.items():
            if isinstance(report, Exception):
                raise ValueError(f"{name} failed to load for client {client}: {report}")
        return [] if name in self._taken else [client for client in self._clients if client not in reports]

    def _record(self, name: PassName, client: int, report: Keys | Exception) -> None:
        with self._changed:
            self._refuse_if_taken(name)
            if client in self._reports[name]:
                raise ValueError(f"client {client} has already sent its keys for {name}")
            self._reports[name][client] = report
            self._changed.notify_all()

    def _refuse_if_taken(self, name: PassName) -> None:
        if name in self._taken:
            raise ValueError(f"{name} has already been taken")

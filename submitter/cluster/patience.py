"""How long one `advance` has waited for each thing, on its own clock."""

from __future__ import annotations

import time
from collections.abc import Hashable


class Patience:
    def __init__(self) -> None:
        self._since: dict[Hashable, float] = {}

    def has_waited(self, what: Hashable, seconds: float) -> bool:
        """The first question about a thing starts its wait."""
        return time.monotonic() - self._since.setdefault(what, time.monotonic()) >= seconds

    def forget(self, what: Hashable) -> None:
        self._since.pop(what, None)

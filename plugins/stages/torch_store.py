"""A `torch.distributed` store in the roles' private folder.

PyTorch's `FileStore` needs `flock` to work across hosts, and its `TCPStore` is open to every user of the cluster.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

from torch.distributed import Store  # type: ignore[attr-defined]

from submitter.stage import Meeting

POLL_INTERVAL_S = 0.05


class MeetingStore(Store):
    """Each change to a key is a new numbered file. Only one rank can create it, so no lock is needed."""

    def __init__(self, meeting: Meeting, name: str) -> None:
        super().__init__()
        self._meeting, self._name = meeting, name

    def set(self, key: str, value: str | bytes) -> None:
        self._update(key, lambda _: _as_bytes(value))

    def add(self, key: str, value: int) -> int:
        return int(self._update(key, lambda old: b"%d" % (int(old or 0) + value)))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._latest(key)[1] or b""

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._meeting.peek(self._file(key, 0)) is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        timeout_s = (timeout or self.timeout).total_seconds()  # type: ignore[attr-defined]
        deadline = time.monotonic() + timeout_s
        for key in keys:
            while not self.check([key]):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no rank of {self._name} set the key {key!r} within {timeout_s:g} s")
                time.sleep(POLL_INTERVAL_S)

    def clone(self) -> MeetingStore:
        return self

    def _file(self, key: str, version: int) -> str:
        # A key can be long, and has slashes.
        return f"{self._name}.store.{hashlib.sha256(key.encode()).hexdigest()[:32]}.{version}"

    def _latest(self, key: str) -> tuple[int, bytes | None]:
        """Return how often the key has been set, and its last value."""
        versions, value = 0, None
        while (text := self._meeting.peek(self._file(key, versions))) is not None:
            versions, value = versions + 1, bytes.fromhex(text)
        return versions, value

    def _update(self, key: str, change: Callable[[bytes | None], bytes]) -> bytes:
        while True:
            versions, old = self._latest(key)
            if self._meeting.publish_if_first(self._file(key, versions), (new := change(old)).hex()):
                return new


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value

"""Shared memory into which an owner on the same host gathers a client's rows, sparing them TCP and two copies.

It has no name in any folder, so nothing is left when its users die. The owner reaches it through /proc.
"""

from __future__ import annotations

import mmap
import os
import threading
from contextlib import suppress

import numpy as np

from ..arrays import Floats

_PREFIX = "/dev/shm/dag-submitter-rows-"


class Hatch:
    """The client's side. Raises OSError where shared memory is missing or full."""

    def __init__(self, values: int) -> None:
        token = os.urandom(16).hex()
        self._descriptor = os.open(_PREFIX + token, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.unlink(_PREFIX + token)
            # A page that turned out to have no room would kill the owner.
            os.posix_fallocate(self._descriptor, 0, values * np.float32().nbytes)
            self.values = _mapped(self._descriptor)
        except OSError:
            self.close()
            raise
        self.address = [os.getpid(), self._descriptor, token]

    def close(self) -> None:
        os.close(self._descriptor)


class Hatches:
    """The owner's side. It keeps them mapped, since mapping one takes half as long as filling it."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Floats] = {}
        self._lock = threading.Lock()

    def reach(self, address: object) -> Floats | None:
        """None unless the client is on this host, and visible from here."""
        match address:
            case [int(pid), int(descriptor), str(token)]:
                link = f"/proc/{pid}/fd/{descriptor}", f"{_PREFIX}{token} (deleted)"
                with self._lock, suppress(OSError, ValueError):
                    if link not in self._known:
                        self._known = {other: values for other, values in self._known.items() if _leads_to(*other)}
                        self._known[link] = _open(*link)
                    return self._known[link]
        return None


def _leads_to(path: str, name: str) -> bool:
    try:
        return os.readlink(path) == name
    except OSError:
        return False


def _open(path: str, name: str) -> Floats:
    # On another host those numbers mean some other file, so it is checked before it is really opened.
    handle = os.open(path, os.O_PATH)
    try:
        if not _leads_to(own := f"/proc/self/fd/{handle}", name):
            raise FileNotFoundError(name)
        with open(own, "r+b", 0) as file:
            return _mapped(file.fileno())
    finally:
        os.close(handle)


def _mapped(descriptor: int) -> Floats:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.float32)

"""Shared memory through which an owner on the same host returns a client's rows. That saves TCP and two copies.

The file is unlinked at once, so nothing is left behind if a process dies. The owner opens it through /proc.
"""

from __future__ import annotations

import mmap
import os
import threading
from contextlib import suppress

import numpy as np

from ..arrays import Floats

ADDRESS_KEY = "hatch"
"""In a pull request's header: the address of the client's buffer."""
ROW_COUNT_KEY = "in_hatch"
"""In a reply's header: how many rows the owner has written to that buffer."""
_PREFIX = "/dev/shm/dag-submitter-rows-"


class SharedBuffer:
    """A buffer that a client creates for its rows. Raises OSError if shared memory is missing or full."""

    def __init__(self, values: int) -> None:
        token = os.urandom(16).hex()
        self._descriptor = os.open(_PREFIX + token, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.unlink(_PREFIX + token)
            # Reserve the space now. Otherwise, writing to a full /dev/shm would kill the owner with SIGBUS.
            os.posix_fallocate(self._descriptor, 0, values * np.float32().nbytes)
            self.values = _map_floats(self._descriptor)
        except OSError:
            self.close()
            raise
        self.address = [os.getpid(), self._descriptor, token]

    def close(self) -> None:
        os.close(self._descriptor)


class BufferCache:
    """The clients' buffers that an owner has open. They stay mapped, since mapping takes half as long as filling."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, str], Floats] = {}
        self._lock = threading.Lock()

    def open(self, address: object) -> Floats | None:
        """Map the buffer with this `SharedBuffer.address`. Return None if it is on another host, or not accessible."""
        match address:
            case [int(pid), int(descriptor), str(token)]:
                link = f"/proc/{pid}/fd/{descriptor}", f"{_PREFIX}{token} (deleted)"
                with self._lock, suppress(OSError, ValueError):
                    if link not in self._buffers:
                        self._buffers = {other: values for other, values in self._buffers.items() if _links_to(*other)}
                        self._buffers[link] = _open(*link)
                    return self._buffers[link]
        return None


def _links_to(path: str, name: str) -> bool:
    try:
        return os.readlink(path) == name
    except OSError:
        return False


def _open(path: str, name: str) -> Floats:
    # On another host, this pid and descriptor are some other file. So check the name before opening it for writing.
    handle = os.open(path, os.O_PATH)
    try:
        if not _links_to(own := f"/proc/self/fd/{handle}", name):
            raise FileNotFoundError(name)
        with open(own, "r+b", 0) as file:
            return _map_floats(file.fileno())
    finally:
        os.close(handle)


def _map_floats(descriptor: int) -> Floats:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.float32)

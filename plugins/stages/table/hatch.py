"""A file in memory through which an owner on the same host passes rows, sparing them TCP and one copy.

It has no name in any folder, so nothing is left when its client dies. The owner reaches it through /proc.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

from ..arrays import Floats

_PREFIX = "/dev/shm/dag-submitter-rows-"


class Hatch:
    """The client's side. Raises OSError where there is no shared memory."""

    def __init__(self) -> None:
        token = os.urandom(16).hex()
        self._file = open(os.open(_PREFIX + token, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "rb", 0)  # noqa: SIM115
        os.unlink(_PREFIX + token)
        self.address = [os.getpid(), self._file.fileno(), token]

    def read_into(self, rows: Floats, offset: int) -> None:
        if os.preadv(self._file.fileno(), [rows.data], offset) != rows.nbytes:
            raise ValueError("the owner announced rows that it did not write")

    def close(self) -> None:
        self._file.close()


@contextmanager
def reach(address: object) -> Iterator[BinaryIO | None]:
    """The owner's side. None unless the client is on this host, and visible from here."""
    with ExitStack() as opened:
        found = None
        match address:
            case [int(pid), int(descriptor), str(token)]:
                try:
                    # On another host those numbers mean some other file, so it is checked before it is really opened.
                    handle = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH)
                    opened.callback(os.close, handle)
                    if os.readlink(path := f"/proc/self/fd/{handle}") == f"{_PREFIX}{token} (deleted)":
                        found = opened.enter_context(open(path, "r+b", 0))
                except OSError:
                    pass
        yield found


def write(hatch: BinaryIO, rows: Floats, offset: int) -> bool:
    """False if shared memory is full."""
    try:
        return os.pwrite(hatch.fileno(), rows.data, offset) == rows.nbytes
    except OSError:
        return False

"""A lock that works across hosts, and expires if its holder dies. It saves duplicate work; safety never needs it."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import is_disk_full
from ..processes import identify, is_alive
from . import files

logger = logging.getLogger(__name__)

HEARTBEAT_S = 2.0
EXPIRY_S = 70.0
"""A lease with no heartbeat for this long, on the waiter's clock, has expired. NFS caches times for up to 60 s."""


@contextmanager
def lease(path: str) -> Iterator[None]:
    holder = {**identify(os.getpid()), "nonce": os.urandom(6).hex()}
    try:
        _acquire(path, holder)
    except OSError as error:
        # `clean` and `cancel` are needed most on a full disk, where nobody else can start anything either.
        if not is_disk_full(error):
            raise
    released = threading.Event()

    def heartbeat() -> None:
        while not released.wait(HEARTBEAT_S):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=heartbeat, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        _remove_if_held_by(path, holder)


def is_held(path: str) -> bool:
    """Whether a live process on this machine holds the lease."""
    holder = files.read_json(path, fresh=True)
    return holder is not None and is_alive(holder) is True


def _acquire(path: str, holder: dict[str, Any]) -> None:
    last_seen, unchanged_since, delay = None, time.monotonic(), 0.005
    while not files.create(path, files.encode(holder)):
        while (current := files.read_json(path, fresh=True)) is not None:
            with suppress(FileNotFoundError):
                if (seen := (current, files.retry_if_stale(os.stat, path).st_mtime_ns)) != last_seen:
                    last_seen, unchanged_since = seen, time.monotonic()
            if is_alive(current) is False or time.monotonic() - unchanged_since > EXPIRY_S:
                logger.info("taking over the expired lease %s from %s", path, current)
                _remove_if_held_by(path, current)
                break
            time.sleep(delay)
            delay = min(delay * 1.5, 0.25)


def _remove_if_held_by(path: str, holder: dict[str, Any]) -> None:
    if files.read_json(path) == holder:
        files.remove(path)

"""A lock that works across hosts and outlives no holder. It saves duplicate work; safety never rests on it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..processes import identify, is_alive
from . import files

HEARTBEAT_S = 2.0
SILENCE_S = 70.0
"""Longer than NFS caches a file's time. Measured on the waiter's own clock."""


@contextmanager
def lease(path: str) -> Iterator[None]:
    holder = {**identify(os.getpid()), "nonce": os.urandom(6).hex()}
    _acquire(path, holder)
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_S):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        _remove_if_held_by(path, holder)


def is_held(path: str) -> bool:
    """By a live process on this machine."""
    holder = files.read_json(path)
    return holder is not None and is_alive(holder) is True


def _acquire(path: str, holder: dict[str, Any]) -> None:
    last_sign, quiet_since, delay = None, time.monotonic(), 0.005
    while not files.create(path, files.encode(holder)):
        while (current := files.read_json(path)) is not None:
            with suppress(FileNotFoundError):
                if (sign := (current, os.stat(path).st_mtime_ns)) != last_sign:
                    last_sign, quiet_since = sign, time.monotonic()
            if is_alive(current) is False or time.monotonic() - quiet_since > SILENCE_S:
                _remove_if_held_by(path, current)
                break
            time.sleep(delay)
            delay = min(delay * 1.5, 0.25)


def _remove_if_held_by(path: str, holder: dict[str, Any]) -> None:
    if files.read_json(path) == holder:
        files.remove(path)

"""Waits for sockets, and runs their handlers on the thread that wants their input.

Handing a message from one thread to another costs as much as sending a small one. So a caller that waits does the I/O
itself, and a background thread takes over only while the caller is busy with something else.
"""

from __future__ import annotations

import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable

Handler = Callable[[int], None]
"""Takes a socket's epoll events, and never blocks."""

STAND_IN_AFTER_S = 0.005
TICK_S = 5.0


class Poller:
    """Runs handlers one at a time. `tick` runs among them, at least every `TICK_S` seconds."""

    def __init__(self, tick: Callable[[], None] = lambda: None) -> None:
        self._tick = tick
        self._epoll = select.epoll()
        self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # The descriptor stays open after `close`, because another thread may call `wake` at any time.
        weakref.finalize(self, os.close, self._alarm)
        self._epoll.register(self._alarm, select.EPOLLIN)
        self._handlers: dict[int, Handler] = {}
        self._turn = threading.RLock()  # re-entrant, so that a signal handler that closes does not hang
        self._caller_left_at = 0.0
        self._stopping = threading.Event()
        self._stand_in = threading.Thread(target=self._run_in_background, name="transport", daemon=True)

    def watch(self, watched: socket.socket, handler: Handler) -> None:
        self._handlers[watched.fileno()] = handler
        self._epoll.register(watched, select.EPOLLIN)

    def watch_for_room(self, watched: socket.socket, wanted: bool) -> None:
        """Say whether the handler also runs when the socket can be written to. Any thread may call this."""
        self._epoll.modify(watched, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def forget(self, watched: socket.socket) -> None:
        self._epoll.unregister(watched)
        del self._handlers[watched.fileno()]

    def run_until(self, is_done: Callable[[], bool], deadline: float) -> bool:
        """Run handlers until `is_done`, and return False if the deadline comes first. Once past, they run once."""
        with self._turn:
            while not is_done():
                left_s = deadline - time.monotonic()
                self._step(min(max(left_s, 0), TICK_S))
                if left_s <= 0:
                    break
            self._caller_left_at = time.monotonic()
            return is_done()

    def wake(self) -> None:
        """Make `run_until` test its condition. This takes no lock, so a signal handler may call it."""
        os.eventfd_write(self._alarm, 1)

    def start(self) -> None:
        self._stand_in.start()

    def stop(self) -> None:
        """End the background thread. From then on, only `run_until` runs handlers."""
        self._stopping.set()
        with self._turn:  # so that no other thread takes the alarm that is meant for the background thread
            self.wake()
            self._stand_in.join()

    def close(self) -> None:
        self._epoll.close()
        self._handlers.clear()

    def _step(self, timeout_s: float) -> None:
        for descriptor, events in self._epoll.poll(timeout_s):
            if handler := self._handlers.get(descriptor):
                handler(events)
            elif descriptor == self._alarm:
                os.eventfd_read(self._alarm)
        self._tick()

    def _run_in_background(self) -> None:
        activity = select.poll()
        activity.register(self._epoll, select.POLLIN)
        while not self._stopping.is_set():
            if self._caller_is_away():
                activity.poll(1000 * TICK_S)
            if self._caller_is_away() and self._turn.acquire(blocking=False):
                try:
                    self._step(0)
                finally:
                    self._turn.release()
            else:
                self._stopping.wait(STAND_IN_AFTER_S)

    def _caller_is_away(self) -> bool:
        return time.monotonic() - self._caller_left_at > STAND_IN_AFTER_S

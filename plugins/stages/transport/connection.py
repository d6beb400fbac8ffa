"""One TCP connection, which never blocks, and which copies bytes only between the kernel and their own arrays."""

from __future__ import annotations

import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import islice

import numpy as np

from .frames import Reading
from .poller import Poller

PAUSE = memoryview(b"")
"""Yielded between messages, so that their receiver and other connections have their turn."""
_DEAD_HOST_TIMEOUT_S = 30
_MAX_BUFFERS_PER_CALL = 1024
_LARGEST_REUSED_BYTES = 31 << 20


def tcp_socket() -> socket.socket:
    """Create a socket with our options. A listener passes them on to its connections."""
    created = socket.socket()
    created.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # TCP keepalive detects a dead host. Heartbeats of our own would queue behind data, and make a busy peer look dead.
    created.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    created.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _DEAD_HOST_TIMEOUT_S // 6)
    created.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _DEAD_HOST_TIMEOUT_S // 6)
    created.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5)
    avoid_pacing(created)
    return created


def avoid_pacing(tcp: socket.socket) -> None:
    """Replace BBR, which suits the internet and spreads a burst out, with Reno, which every user may choose."""
    with suppress(OSError):
        if tcp.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


@cache
def _reuse_freed_memory() -> None:
    """Have malloc keep the memory of one message for the next, since fresh pages cost more than the transfer.

    glibc keeps freed blocks up to the largest size that it has seen freed, if that is under 32 MB. See `man mallopt`.
    """
    np.empty(_LARGEST_REUSED_BYTES, np.uint8)


class Connection:
    """Fills the buffers that `converse` yields, and closes when it returns. Any thread may send."""

    def __init__(
        self, connected: socket.socket, poller: Poller, converse: Callable[[Connection], Reading[None]]
    ) -> None:
        self.closed = False
        """Set only after all that the peer had sent has been read, unless this end has closed first."""
        self._socket, self._poller = connected, poller
        self._unsent: deque[memoryview] = deque()
        self._may_send, self._awaits_room = True, False
        self._sending = threading.Lock()
        _reuse_freed_memory()
        connected.setblocking(False)
        poller.watch(connected, self._handle)
        self._reading = converse(self)
        self._unfilled = next(self._reading)

    def send(self, buffers: list[memoryview]) -> bool:
        """Send what the kernel takes now, and queue the rest. Return False if the peer is gone."""
        with self._sending:
            if self._may_send:
                self._unsent.extend(buffers)
                self._flush()
            return self._may_send

    def finish_sending(self) -> None:
        """Tell the peer, after what is queued, that nothing more will come."""
        with self._sending:
            self._may_send = False
            self._flush()

    def close(self) -> None:
        """Close at once. Only a handler may call this while the poller runs."""
        with self._sending:
            if self.closed:
                return
            self.closed, self._may_send = True, False
            self._unsent.clear()
            self._poller.forget(self._socket)
            with suppress(OSError):  # tells the peer even if a forked child has the socket too
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()
        self._reading.close()

    def _handle(self, events: int) -> None:
        if events & select.EPOLLOUT:
            with self._sending:
                self._flush()
        if events & ~select.EPOLLOUT:
            try:
                self._read()
            except BlockingIOError:
                pass
            except (OSError, StopIteration, MemoryError):
                self.close()
            except BaseException:  # after an interrupt, the place in the stream is unknown
                self.close()
                raise

    def _read(self) -> None:
        """Read what has arrived, up to the next `PAUSE`."""
        while count := self._socket.recv_into(self._unfilled):
            if count < len(self._unfilled):
                self._unfilled = self._unfilled[count:]
                return
            self._unfilled = next(self._reading)
            if self._unfilled is PAUSE:
                self._unfilled = next(self._reading)
                return
        self.close()

    def _flush(self) -> None:
        unsent = self._unsent
        try:
            while unsent:
                count = self._socket.sendmsg(islice(unsent, _MAX_BUFFERS_PER_CALL), (), socket.MSG_NOSIGNAL)
                while unsent and count >= len(unsent[0]):
                    count -= len(unsent.popleft())
                if count:
                    unsent[0] = unsent[0][count:]
                    break
        except BlockingIOError:
            pass
        except BaseException as error:
            # Reading goes on, since the peer may have said why it left. After an interrupt, what was sent is unknown.
            self._may_send = False
            unsent.clear()
            if not isinstance(error, OSError):
                raise
        finally:
            if self._awaits_room != bool(unsent):
                self._awaits_room = bool(unsent)
                self._poller.watch_for_room(self._socket, self._awaits_room)
            if not self._may_send and not unsent:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_WR)

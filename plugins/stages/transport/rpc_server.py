"""The server, which listens for requests and answers them."""

from __future__ import annotations

import os
import select
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import zmq

from submitter.stage import Meeting

from .base import Closing, TransportError
from .frames import MAX_MESSAGE_BYTES, Arrays, BadMessage, Header, decode, encode
from .sockets import TIMEOUT_S, has_input, open_socket, send_frames, start_authenticator, waiting_frames

_FLUSH_MS = 5_000
_MAX_REPORTED_DROPS = 10
_MAX_ERROR_LENGTH = 4_000


@dataclass(frozen=True, eq=False)
class Request:
    """A request that a server has received. It may be answered at any later time, from any thread."""

    header: dict[str, Any]
    arrays: dict[str, Any]
    _server: Server
    _route: bytes
    _number: int

    def reply(self, header: Header | None = None, arrays: Arrays | None = None, *, more: bool = False) -> bool:
        """Send a reply without blocking, and return False if the client is gone. With `more`, another part follows."""
        return self._send("part" if more else "reply", header, arrays)

    def fail(self, reason: str) -> bool:
        """End the call with a `RemoteError` in the client."""
        return self._send("error", {"reason": reason[:_MAX_ERROR_LENGTH]})

    def same_client(self, other: Request) -> bool:
        return self._route == other._route

    def client_is_connected(self) -> bool:
        return self._send("ping")

    def _send(self, kind: str, header: Header | None = None, arrays: Arrays | None = None) -> bool:
        return self._server._send([self._route, *encode(kind, self._number, header, arrays, self._server.max_bytes)])


class Server(Closing):
    """Listens on `meeting.address` (or `ip`) and a free port (or `port`), and publishes that address under `name`.

    Only one thread may call `receive` and `close`. Any thread may reply, or call `stop`.
    """

    def __init__(
        self, meeting: Meeting, name: str, *, ip: str | None = None, port: int = 0, max_bytes: int = MAX_MESSAGE_BYTES
    ) -> None:
        self.name, self.ip, self.max_bytes = name, ip or meeting.address, max_bytes
        self.dropped = 0
        """How many malformed messages were ignored."""
        self._stopped = False
        self._lock = threading.Lock()
        self._is_waiting = False
        self._context = zmq.Context()
        start_authenticator(self._context, meeting.secret)
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # The descriptor stays open after `close`, because another thread may call `stop` at any time.
        weakref.finalize(self, os.close, self._wake)
        self._socket = open_socket(self._context, zmq.ROUTER, max_bytes)
        self._socket.plain_server = True
        self._socket.zap_domain = b"run"
        self._socket.router_mandatory = True
        self._activity = select.poll()
        self._activity.register(self._socket.fileno(), select.POLLIN)
        self._activity.register(self._wake, select.POLLIN)
        try:
            self._socket.bind(f"tcp://{self.ip}:{port or '*'}")
        except zmq.ZMQError as error:
            self.close()
            raise TransportError(f"{name} cannot listen on {self.ip}:{port}: {error.strerror}") from None
        self.port = int(self._socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        meeting.publish(name, {"ip": meeting.address if self.ip == "0.0.0.0" else self.ip, "port": self.port})

    def receive(self, timeout_s: float = TIMEOUT_S) -> Request | None:
        """Return the next request, or None after `timeout_s` or once the server is stopped."""
        deadline = time.monotonic() + timeout_s
        while not self._stopped:
            with self._lock:
                frames = waiting_frames(self._socket)
                self._is_waiting = frames is None
            if frames and (request := self._parse(frames)):
                return request
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                break
            if not frames and (self._wake, select.POLLIN) in self._activity.poll(1000 * left_s):
                os.eventfd_read(self._wake)
        return None

    def __iter__(self) -> Iterator[Request]:
        """Yield every request until `stop` is called, however long the server is idle."""
        while not self._stopped:
            if request := self.receive():
                yield request

    def stop(self) -> None:
        """Make `receive` return None from now on."""
        self._stopped = True
        # No lock, so that a signal handler may call this.
        os.eventfd_write(self._wake, 1)

    def close(self) -> None:
        """Free the port, after waiting up to a few seconds for replies that are still being sent."""
        with self._lock:
            if self._socket.closed:
                return
            self._stopped = True
            self._socket.close(_FLUSH_MS)
        self._context.term()

    def _parse(self, frames: list[memoryview]) -> Request | None:
        try:
            kind, number, message = decode(frames[1:], self.max_bytes)
            if kind != "request":
                raise BadMessage("it is not a request")
        except BadMessage as error:
            self.dropped += 1
            if self.dropped <= _MAX_REPORTED_DROPS:
                print(f"warning: {self.name} dropped a message: {error}", file=sys.stderr, flush=True)
            self._send([bytes(frames[0]), *encode("rejected", 0, {"reason": str(error)}, None, 0)])
            return None
        return Request(message.header, message.arrays, self, bytes(frames[0]), number)

    def _send(self, frames: list[Any]) -> bool:
        with self._lock:
            if self._socket.closed:
                return False
            try:
                send_frames(self._socket, frames)
            except zmq.ZMQError as error:
                if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                    raise
                return False
            finally:
                # ZeroMQ's descriptor is edge-triggered, and sending can consume the event that `receive` waits for.
                if self._is_waiting and has_input(self._socket):
                    self._is_waiting = False
                    os.eventfd_write(self._wake, 1)
        return True

"""Requests and replies between the roles of a run, over ZeroMQ. `transport_streams` adds one-way streams.

    with Server(meeting, "server.0") as server:
        for request in server:                     # until another thread calls server.stop()
            request.reply({"part": 0}, {"rows": first}, more=True)
            request.reply({"part": 1}, {"rows": rest})

    with Client(meeting, "server.0") as client:    # or Client(meeting, ("10.0.0.7", 5000))
        call = client.request({"op": "pull"}, {"keys": keys})   # returns at once, so many can be outstanding
        for part in call:                          # or call.result(), for a reply in one part
            use(part.header, part.arrays["rows"])

A header is a small JSON object. Arrays are sent without a copy, so leave them unchanged until the peer has them.
Received arrays are writable, aligned and the receiver's to keep.
"""

from __future__ import annotations

import itertools
import os
import select
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import zmq
from typing_extensions import Self
from zmq.utils.monitor import recv_monitor_message

from submitter import SubmitError
from submitter.stage import Meeting

from .transport_frames import MAX_MESSAGE_BYTES, Arrays, BadMessage, Header, Message, decode, encode
from .transport_sockets import has_input, open_socket, password, send_frames, start_doorkeeper, waiting_frames

__all__ = [
    "BadMessage",
    "Call",
    "Client",
    "Message",
    "Peer",
    "RemoteError",
    "Request",
    "Server",
    "Timeout",
    "TransportError",
]

Peer = str | tuple[str, int]
"""A name published in the meeting, or an ip and a port."""

TIMEOUT_S = 300.0
_FLUSH_MS = 5_000
_LAST_WORDS_MS = 50
_REPORTED_DROPS = 10
_MAX_ERROR_LENGTH = 4_000
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH
_NOT_A_PEER = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_DISCONNECTED


class TransportError(SubmitError):
    """A peer is dead, unreachable or refuses us. The text names it and its address."""


class Timeout(TransportError):
    """Nothing arrived in time. The wait may be repeated."""


class RemoteError(TransportError):
    """The server answered with `Request.fail`. The connection is still good."""


class Closing(ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True, eq=False)
class Request:
    """It may be answered at any later time, from any thread."""

    header: dict[str, Any]
    arrays: dict[str, Any]
    _server: Server
    _route: bytes
    _number: int

    def reply(self, header: Header | None = None, arrays: Arrays | None = None, *, more: bool = False) -> bool:
        """Never blocks. `more` promises another part. False if the client is gone."""
        return self._send("part" if more else "reply", header, arrays)

    def fail(self, reason: str) -> bool:
        """Ends the call with a `RemoteError` in the client."""
        return self._send("error", {"reason": reason[:_MAX_ERROR_LENGTH]})

    def same_client(self, other: Request) -> bool:
        return self._route == other._route

    def client_is_connected(self) -> bool:
        return self._send("ping")

    def _send(self, kind: str, header: Header | None = None, arrays: Arrays | None = None) -> bool:
        return self._server._send([self._route, *encode(kind, self._number, header, arrays, self._server.max_bytes)])


class Server(Closing):
    """Listens on `meeting.address` (or `ip`), on a free port (or `port`), and publishes that under `name`.

    One thread receives, and closes. Any thread may reply, or call `stop`.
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
        start_doorkeeper(self._context, meeting.secret)
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # It outlives `close`, because another thread may call `stop` at any time.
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
        """The next request, or None after `timeout_s` or once stopped."""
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
        """Every request until `stop`. An idle service is no error."""
        while not self._stopped:
            if request := self.receive():
                yield request

    def stop(self) -> None:
        self._stopped = True
        # No lock, so that a signal handler may call this.
        os.eventfd_write(self._wake, 1)

    def close(self) -> None:
        """Frees the port, after a few seconds at most for replies that are still on their way."""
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
            if self.dropped <= _REPORTED_DROPS:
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
                # Sending can consume the edge that the receiving thread is waiting for.
                if self._is_waiting:
                    self._is_waiting = False
                    os.eventfd_write(self._wake, 1)
        return True


class Call:
    """An outstanding request. Iterating gives the parts of its reply as they arrive."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._parts: deque[Message] = deque()
        self._failure: str | None = None
        self._ended = False

    def parts(self, timeout_s: float | None = None) -> Iterator[Message]:
        """`timeout_s` is for each part, and defaults to the client's."""
        timeout_s = self._client.timeout_s if timeout_s is None else timeout_s
        while True:
            deadline = time.monotonic() + timeout_s
            while not self._parts and not self._ended:
                if not self._client._receive(deadline):
                    raise Timeout(f"{self._client} did not answer within {timeout_s:g} s")
            if self._parts:
                yield self._parts.popleft()
            elif self._failure is not None:
                raise RemoteError(f"{self._client}: {self._failure}")
            else:
                return

    def __iter__(self) -> Iterator[Message]:
        return self.parts()

    def result(self, timeout_s: float | None = None) -> Message:
        """The last part of the reply, usually the only one. It is handed over once."""
        return deque(self.parts(timeout_s), maxlen=1).pop()

    def done(self) -> bool:
        """Whether the whole reply is here. Does not wait."""
        while not self._ended and self._client._receive(deadline=0):
            pass
        return self._ended


class Client(Closing):
    """A connection to one server, made before the constructor returns. For one thread at a time.

    Requests arrive in order, and at most once. After the connection breaks, every new one is an error.
    """

    def __init__(
        self, meeting: Meeting, peer: Peer, *, timeout_s: float = TIMEOUT_S, max_bytes: int = MAX_MESSAGE_BYTES
    ) -> None:
        self.timeout_s, self.max_bytes = timeout_s, max_bytes
        if isinstance(peer, str):
            published = meeting.lookup(peer, timeout_s)
            self.name, self.address = peer, f"{published['ip']}:{published['port']}"
        else:
            self.name, self.address = "the peer", f"{peer[0]}:{peer[1]}"
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count(1)
        self._broken: str | None = None
        self._socket = open_socket(zmq.Context.instance(), zmq.DEALER, max_bytes)
        self._socket.rcvhwm = 0
        self._socket.plain_username, self._socket.plain_password = b"run", password(meeting.secret)
        self._events = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CONNECT_RETRIED | _REFUSED | _NOT_A_PEER,
            f"inproc://events-{os.urandom(8).hex()}",
        )
        try:
            self._connect(is_listening=isinstance(peer, str))
        except BaseException:
            self.close()
            raise
        self._activity = zmq.Poller()
        self._activity.register(self._socket, zmq.POLLIN)
        self._activity.register(self._events, zmq.POLLIN)

    def __str__(self) -> str:
        return f"{self.name} at {self.address}"

    def request(self, header: Header | None = None, arrays: Arrays | None = None) -> Call:
        """Never blocks."""
        if self._broken:
            raise TransportError(self._broken)
        # ZeroMQ would reconnect, perhaps to a successor. Replies that have arrived can still be collected.
        if has_input(self._events):
            raise TransportError(f"lost the connection to {self}")
        number = next(self._numbers)
        try:
            send_frames(self._socket, encode("request", number, header, arrays, self.max_bytes))
        except zmq.Again:
            raise self._break(f"lost the connection to {self}") from None
        call = self._calls[number] = Call(self)
        return call

    def call(self, header: Header | None = None, arrays: Arrays | None = None) -> Message:
        return self.request(header, arrays).result()

    def close(self) -> None:
        """Abandons outstanding requests."""
        self._broken = self._broken or f"the connection to {self} is closed"
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._events.close(0)
            self._socket.close()

    def _connect(self, is_listening: bool) -> None:
        """A published server has listened already, so a closed port means death. Any other may yet start."""
        deadline = time.monotonic() + self.timeout_s
        try:
            self._socket.connect(f"tcp://{self.address}")
        except zmq.ZMQError as error:
            raise TransportError(f"cannot reach {self}: {error.strerror}") from None
        while (left_s := deadline - time.monotonic()) > 0 and self._events.poll(int(1000 * left_s) + 1):
            event = recv_monitor_message(self._events)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return
            if event == _REFUSED:
                raise TransportError(f"{self} refused this run's secret")
            if event & _NOT_A_PEER:
                raise TransportError(f"{self} broke off the handshake: it has died, or is not part of this run")
            if is_listening:
                raise TransportError(f"cannot reach {self}: it has ended, or there is no route to it")
        raise Timeout(f"cannot reach {self} within {self.timeout_s:g} s")

    def _receive(self, deadline: float) -> bool:
        """Hands one message to its call. False if none came in time."""
        if self._broken:
            raise TransportError(self._broken)
        while (frames := waiting_frames(self._socket)) is None:
            ready = dict(self._activity.poll(max(0, int(1000 * (deadline - time.monotonic()) + 1))))
            if not ready:
                return False
            # After the handshake, any event means the end. What was sent before it still counts.
            if self._socket not in ready and not self._socket.poll(_LAST_WORDS_MS):
                raise self._break(f"lost the connection to {self}")
        try:
            kind, number, message = decode(frames, self.max_bytes)
        except BadMessage as error:
            raise self._break(f"{self} sent a bad message: {error}") from None
        if kind == "rejected":
            raise self._break(f"{self} rejected a message: {message.header.get('reason')}")
        if kind != "ping" and (call := self._calls.get(number)):
            if kind == "error":
                call._failure = str(message.header.get("reason"))
            else:
                call._parts.append(message)
            if kind != "part":
                self._calls.pop(number)._ended = True
        return True

    def _break(self, reason: str) -> TransportError:
        self._broken = reason
        self.close()
        return TransportError(reason)

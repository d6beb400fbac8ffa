"""The client, which connects to a server and sends requests."""

from __future__ import annotations

import itertools
import os
import time
from collections import deque
from collections.abc import Iterator

import zmq
from zmq.utils.monitor import recv_monitor_message

from submitter.stage import Meeting

from .base import Closing, RemoteError, Timeout, TransportError
from .frames import MAX_MESSAGE_BYTES, Arrays, BadMessage, Header, Message, decode, encode
from .sockets import TIMEOUT_S, has_input, open_socket, password, send_frames, waiting_frames

Peer = str | tuple[str, int]
"""A name published in the meeting, or an ip and a port."""

_DRAIN_MS = 50
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH
_NOT_A_PEER = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_DISCONNECTED


class Call:
    """An outstanding request. Iterating gives the parts of its reply as they arrive."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._parts: deque[Message] = deque()
        self._failure: str | None = None
        self._ended = False

    def parts(self, timeout_s: float | None = None) -> Iterator[Message]:
        """Yield the parts of the reply. `timeout_s` applies to each part, and defaults to the client's timeout."""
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
        """Wait for the whole reply, and return its last part, which is usually the only one. Call this only once."""
        return deque(self.parts(timeout_s), maxlen=1).pop()


class Client(Closing):
    """A connection to one server, made before the constructor returns. Only one thread may use it at a time.

    Requests arrive in order, and at most once. After the connection breaks, every new request raises an error.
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
        """Send a request without blocking. The returned `Call` gives the reply."""
        if self._broken:
            raise TransportError(self._broken)
        # ZeroMQ would reconnect, perhaps to a new server on that port. Replies that have arrived can still be read.
        if has_input(self._events):
            raise TransportError(f"lost the connection to {self}")
        number = next(self._numbers)
        try:
            send_frames(self._socket, encode("request", number, header, arrays, self.max_bytes))
        except zmq.Again:
            raise self._mark_broken(f"lost the connection to {self}") from None
        call = self._calls[number] = Call(self)
        return call

    def call(self, header: Header | None = None, arrays: Arrays | None = None) -> Message:
        """Send a request, and wait for its reply."""
        return self.request(header, arrays).result()

    def close(self) -> None:
        """Close the connection, and abandon any outstanding requests."""
        self._broken = self._broken or f"the connection to {self} is closed"
        if not self._socket.closed:
            self._socket.disable_monitor()
            self._events.close(0)
            self._socket.close()

    def _connect(self, is_listening: bool) -> None:
        """Connect, and wait for the handshake.

        A server that has published its address was already listening, so a closed port means that it has died. A server
        given by ip and port may not have started yet, so we keep trying.
        """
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
        """Receive one message, and pass it to its `Call`. Return False if none arrives before the deadline."""
        if self._broken:
            raise TransportError(self._broken)
        while (frames := waiting_frames(self._socket)) is None:
            ready = dict(self._activity.poll(max(0, int(1000 * (deadline - time.monotonic()) + 1))))
            if not ready:
                return False
            # After the handshake, any event means a disconnect. Messages that were sent before it are still read.
            if self._socket not in ready and not self._socket.poll(_DRAIN_MS):
                raise self._mark_broken(f"lost the connection to {self}")
        try:
            kind, number, message = decode(frames, self.max_bytes)
        except BadMessage as error:
            raise self._mark_broken(f"{self} sent a bad message: {error}") from None
        if kind == "rejected":
            raise self._mark_broken(f"{self} rejected a message: {message.header.get('reason')}")
        if kind != "ping" and (call := self._calls.get(number)):
            if kind == "error":
                call._failure = str(message.header.get("reason"))
            else:
                call._parts.append(message)
            if kind != "part":
                self._calls.pop(number)._ended = True
        return True

    def _mark_broken(self, reason: str) -> TransportError:
        self._broken = reason
        self.close()
        return TransportError(reason)

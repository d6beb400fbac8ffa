"""The client, which connects to a server and sends requests."""

from __future__ import annotations

import itertools
import math
import socket
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from submitter.stage import Meeting

from .base import TIMEOUT_S, Closing, RemoteError, Timeout, TransportError
from .connection import PAUSE, Connection, tcp_socket
from .frames import MAX_MESSAGE_BYTES, Arrays, BadMessage, Header, Message, Reading, encode, read_message
from .handshake import HandshakeFailed, greet_server
from .poller import Poller

Peer = str | tuple[str, int]
"""A name published in the meeting, or an ip and a port."""

_RETRY_S = 0.1


class Call:
    """An outstanding request. Iterating gives the parts of its reply as they arrive."""

    def __init__(self, client: Client, into: NDArray[Any] | None = None) -> None:
        self._client = client
        self._parts: deque[Message] = deque()
        self._failure: str | None = None
        self._ended = False
        self._room = None if into is None else into.reshape(-1)
        """The rest of `into`, which no part has filled."""

    def parts(self, timeout_s: float | None = None) -> Iterator[Message]:
        """Yield the parts of the reply. `timeout_s` applies to each part, and defaults to the client's timeout."""
        timeout_s = self._client.timeout_s if timeout_s is None else timeout_s
        while True:
            if not self._has_news():
                self._client._wait_for(self, timeout_s)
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

    def _has_news(self) -> bool:
        return self._ended or bool(self._parts)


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
            self.name, ip, port = peer, published["ip"], published["port"]
        else:
            self.name, ip, port = "the peer", *peer
        self.address = f"{ip}:{port}"
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count(1)
        self._is_admitted = False
        self._broken: str | None = None
        """Why the connection has ended, if more is known than that it was lost."""
        deadline = time.monotonic() + timeout_s
        connected = self._connect((ip, port), deadline, is_listening=isinstance(peer, str))
        self._poller = Poller()
        self._connection = Connection(connected, self._poller, lambda new: self._converse(new, meeting.secret))
        self._poller.start()
        try:
            self._await_handshake(deadline)
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return f"{self.name} at {self.address}"

    def request(
        self, header: Header | None = None, arrays: Arrays | None = None, *, into: NDArray[Any] | None = None
    ) -> Call:
        """Send a request without blocking. The returned `Call` gives the reply.

        The reply's arrays of the same type as `into` are received there, one after another, as far as they fit.
        """
        if into is not None and not (into.flags.c_contiguous and into.flags.writeable):
            raise ValueError("`into` must be contiguous and writable")
        self.check()
        number = next(self._numbers)
        buffers = encode("request", number, header, arrays, self.max_bytes)
        call = self._calls[number] = Call(self, into)
        self._connection.send(buffers)  # if that fails, the call finds out why
        return call

    def call(self, header: Header | None = None, arrays: Arrays | None = None) -> Message:
        """Send a request, and wait for its reply."""
        return self.request(header, arrays).result()

    def check(self) -> None:
        """Raise an error if the connection is known to have ended."""
        if self._has_ended():
            raise self._lost()

    def close(self) -> None:
        """Close the connection, and abandon any outstanding requests."""
        if not self._connection.closed:
            self._broken = self._broken or f"the connection to {self} is closed"
        self._poller.wake()  # ends another thread's wait
        self._poller.stop()
        self._connection.close()
        self._poller.close()

    def _connect(self, address: tuple[str, int], deadline: float, is_listening: bool) -> socket.socket:
        """Return a connected socket.

        A server that has published its address was already listening, so a closed port means that it has died. A server
        given by ip and port may not have started yet, so we keep trying.
        """
        while (left_s := deadline - time.monotonic()) > 0:
            attempt = tcp_socket()
            try:
                attempt.settimeout(min(left_s, TIMEOUT_S))  # it refuses a very long one
                attempt.connect(address)
                # A local port on which nobody listens can be picked as our own end, and so connect to itself.
                if attempt.getsockname() == attempt.getpeername():
                    raise ConnectionRefusedError
                return attempt
            except (OSError, OverflowError) as error:
                attempt.close()
                if isinstance(error, OverflowError):
                    raise TransportError(f"cannot reach {self}: {error}") from None
                if is_listening and not isinstance(error, TimeoutError):
                    raise TransportError(f"cannot reach {self}: it has ended, or there is no route to it") from None
            time.sleep(min(_RETRY_S, max(0, deadline - time.monotonic())))
        raise Timeout(f"cannot reach {self} within {self.timeout_s:g} s")

    def _await_handshake(self, deadline: float) -> None:
        if not self._poller.run_until(lambda: self._is_admitted or self._has_ended(), deadline):
            raise Timeout(f"cannot reach {self} within {self.timeout_s:g} s")
        if not self._is_admitted:
            unexplained = f"{self} broke off the handshake: it has died, or is not part of this run"
            raise TransportError(self._broken or unexplained)

    def _wait_for(self, call: Call, timeout_s: float) -> None:
        """Wait until the next part or the end of a reply has arrived."""
        if not self._poller.run_until(lambda: call._has_news() or self._has_ended(), time.monotonic() + timeout_s):
            raise Timeout(f"{self} did not answer within {timeout_s:g} s")
        if not call._has_news():
            raise self._lost()

    def _has_ended(self) -> bool:
        return self._connection.closed or self._broken is not None

    def _lost(self) -> TransportError:
        self.close()
        return TransportError(self._broken or f"lost the connection to {self}")

    def _converse(self, connection: Connection, secret: bytes) -> Reading[None]:
        """Read all that the server sends, and pass each message to its `Call`."""
        try:
            yield from greet_server(connection.send, secret)
            self._is_admitted = True
            while not self._broken:
                yield PAUSE
                self._deliver(*(yield from read_message(self.max_bytes, self._allocate)))
        except HandshakeFailed as error:
            self._broken = f"{self} {error}"
        except BadMessage as error:
            self._broken = f"lost the connection to {self}, which sent a bad message: {error}"

    def _allocate(self, number: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        call = self._calls.get(number)
        if call is None or call._room is None or call._room.dtype != dtype or math.prod(shape) > len(call._room):
            return np.empty(shape, dtype)
        array = call._room[: math.prod(shape)].reshape(shape)
        call._room = call._room[array.size :]
        return array

    def _deliver(self, kind: str, number: int, message: Message) -> None:
        if kind == "rejected":
            self._broken = f"lost the connection to {self}, which rejected a message: {message.header.get('reason')}"
        elif call := self._calls.get(number):
            if kind == "error":
                call._failure = str(message.header.get("reason"))
            else:
                call._parts.append(message)
            if kind != "part":
                self._calls.pop(number)._ended = True

"""The server, which listens for requests and answers them."""

from __future__ import annotations

import errno
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from submitter.stage import Meeting

from .base import TIMEOUT_S, Closing, TransportError
from .connection import PAUSE, Connection, tcp_socket
from .frames import MAX_MESSAGE_BYTES, Arrays, BadMessage, Header, Message, Reading, encode, read_message
from .handshake import HandshakeFailed, admit_client
from .poller import Poller

HANDSHAKE_S = 30.0
MAX_STRANGERS = 512
"""How many connections may be in their handshake. One more ends the oldest, so that they cannot use up all files."""
_FLUSH_S = 5.0
_OUT_OF_FILES_PAUSE_S = 0.05
_MAX_REPORTED_DROPS = 10
_MAX_ERROR_LENGTH = 4_000


@dataclass(frozen=True, eq=False)
class Request:
    """A request that a server has received. It may be answered at any later time, from any thread."""

    header: dict[str, Any]
    arrays: dict[str, Any]
    _server: Server
    _route: Connection
    _number: int

    def reply(self, header: Header | None = None, arrays: Arrays | None = None, *, more: bool = False) -> bool:
        """Send a reply without blocking, and return False if the client is gone. With `more`, another part follows."""
        return self._send("part" if more else "reply", header, arrays)

    def fail(self, reason: str) -> bool:
        """End the call with a `RemoteError` in the client."""
        return self._send("error", {"reason": reason[:_MAX_ERROR_LENGTH]})

    def same_client(self, other: Request) -> bool:
        return self._route is other._route

    def client_is_connected(self) -> bool:
        return not self._route.closed

    def _send(self, kind: str, header: Header | None = None, arrays: Arrays | None = None) -> bool:
        return self._route.send(encode(kind, self._number, header, arrays, self._server.max_bytes))


class Server(Closing):
    """Listens on `meeting.address` (or `ip`) and a free port (or `port`), and publishes that address under `name`.

    Only one thread may call `receive` and `close`. Any thread may reply, or call `stop`.
    """

    def __init__(
        self, meeting: Meeting, name: str, *, ip: str | None = None, port: int = 0, max_bytes: int = MAX_MESSAGE_BYTES
    ) -> None:
        self.name, self.ip, self.max_bytes = name, ip or meeting.address, max_bytes
        self.dropped = 0
        """How many malformed messages were rejected. Each ends its connection."""
        self._stopped = False
        self._secret = meeting.secret
        self._requests: deque[Request] = deque()
        self._clients: set[Connection] = set()
        self._strangers: dict[Connection, float] = {}
        """When each unfinished handshake began, oldest first."""
        self._listener = tcp_socket()
        try:
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._listener.bind((self.ip, port))
            self._listener.listen(socket.SOMAXCONN)
        except (OSError, OverflowError) as error:
            self._listener.close()
            raise TransportError(f"{name} cannot listen on {self.ip}:{port}: {error.args[-1]}") from None
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._poller = Poller(self._dismiss_slow_strangers)
        self._poller.watch(self._listener, self._accept)
        self._poller.start()
        try:
            meeting.publish(name, {"ip": meeting.address if self.ip == "0.0.0.0" else self.ip, "port": self.port})
        except BaseException:
            self.close()
            raise

    def receive(self, timeout_s: float = TIMEOUT_S) -> Request | None:
        """Return the next request, or None after `timeout_s` or once the server is stopped."""
        self._poller.run_until(lambda: self._stopped or bool(self._requests), time.monotonic() + timeout_s)
        return self._requests.popleft() if self._requests and not self._stopped else None

    def __iter__(self) -> Iterator[Request]:
        """Yield every request until `stop` is called, however long the server is idle."""
        while not self._stopped:
            if request := self.receive():
                yield request

    def stop(self) -> None:
        """Make `receive` return None from now on."""
        self._stopped = True
        self._poller.wake()

    def close(self) -> None:
        """Free the port, after waiting up to a few seconds for replies that are still being sent."""
        self.stop()
        self._poller.stop()
        if self._listener.fileno() < 0:
            return
        self._poller.forget(self._listener)
        self._listener.close()
        for stranger in list(self._strangers):
            stranger.close()
        # Closing a socket that has unread input would discard its unsent output. So the clients hang up first.
        for client in list(self._clients):
            client.finish_sending()
        self._poller.run_until(lambda: not self._clients, time.monotonic() + _FLUSH_S)
        for client in list(self._clients):
            client.close()
        self._poller.close()

    def _accept(self, _events: int) -> None:
        try:
            accepted, _ = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                time.sleep(0 if self._dismiss_oldest_stranger() else _OUT_OF_FILES_PAUSE_S)
            return
        if len(self._strangers) >= MAX_STRANGERS:
            self._dismiss_oldest_stranger()
        Connection(accepted, self._poller, self._converse)

    def _dismiss_oldest_stranger(self) -> bool:
        if oldest := next(iter(self._strangers), None):
            oldest.close()
        return oldest is not None

    def _dismiss_slow_strangers(self) -> None:
        while self._strangers and next(iter(self._strangers.values())) < time.monotonic() - HANDSHAKE_S:
            self._dismiss_oldest_stranger()

    def _converse(self, connection: Connection) -> Reading[None]:
        """Read all that one peer sends, and queue its requests."""
        self._strangers[connection] = time.monotonic()
        try:
            with suppress(HandshakeFailed):
                yield from admit_client(connection.send, self._secret)
                del self._strangers[connection]
                self._clients.add(connection)
                while True:
                    self._queue(connection, *(yield from read_message(self.max_bytes)))
                    yield PAUSE
        except BadMessage as error:
            self.dropped += 1
            if self.dropped <= _MAX_REPORTED_DROPS:
                print(f"warning: {self.name} dropped a message: {error}", file=sys.stderr, flush=True)
            connection.send(encode("rejected", 0, {"reason": str(error)}, None, 0))
        finally:
            self._strangers.pop(connection, None)
            self._clients.discard(connection)

    def _queue(self, connection: Connection, kind: str, number: int, message: Message) -> None:
        if kind != "request":
            raise BadMessage("it is not a request")
        self._requests.append(Request(message.header, message.arrays, self, connection, number))

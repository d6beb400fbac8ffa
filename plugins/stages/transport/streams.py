"""One-way streams with back-pressure, from any number of senders to one receiver.

    with Sender(meeting, "trainer.0", "sampler.1") as sender:   # or ("10.0.0.7", 5000) for "trainer.0"
        sender.send({"epoch": 0}, {"nodes": nodes})             # blocks while `window` messages are not yet taken
        sender.finish()                                         # returns once all of them are

    with Receiver(meeting, "trainer.0", ["sampler.0", "sampler.1"]) as receiver:
        message = receiver.receive("sampler.1")                 # that sender's next one, or None if it has finished
        for message in receiver:                                # anyone's, until all have finished
            use(message.header, message.arrays)

Each message is a request that is answered when the receiver takes it, so streams have the same checks and errors.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from submitter.stage import Meeting

from .base import TIMEOUT_S, Closing, RemoteError, Timeout, TransportError
from .frames import MAX_MESSAGE_BYTES, Arrays, Header, Message
from .rpc_client import Call, Client, Peer
from .rpc_server import Request, Server

_LIVENESS_CHECK_S = 0.5


class Sender(Closing):
    """The sending end of a stream.

    Closing it without `finish` raises an error at the receiver, so a failure is never mistaken for the end of the data.
    """

    def __init__(
        self,
        meeting: Meeting,
        receiver: Peer,
        name: str,
        *,
        window: int = 8,
        timeout_s: float = TIMEOUT_S,
        max_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._name, self._window = name, window
        self._client = Client(meeting, receiver, timeout_s=timeout_s, max_bytes=max_bytes)
        self._client.request({"step": "open", "sender": name, "ip": meeting.address})
        self._pending: deque[Call] = deque()

    def send(self, header: Header | None = None, arrays: Arrays | None = None) -> None:
        """Send a message, first waiting if the window is full. The arrays are not copied, so leave them unchanged."""
        self._wait_until_pending(self._window - 1)
        self._pending.append(
            self._client.request({"step": "data", "sender": self._name, "header": dict(header or {})}, arrays)
        )

    def finish(self) -> None:
        """End the stream, and wait until every message is taken. The receiver may close without waiting for this."""
        try:
            end = self._client.request({"step": "finish", "sender": self._name})
            self._wait_until_pending(0)
            end.result()
        except (Timeout, RemoteError):
            raise
        except TransportError:
            self._wait_until_pending(0)  # Raises again, unless the receiver left with all the data.

    def close(self) -> None:
        self._client.close()

    def _wait_until_pending(self, count: int) -> None:
        """Wait until the receiver has taken all but `count` of the messages."""
        while len(self._pending) > count:
            self._pending[0].result()
            self._pending.popleft()


@dataclass
class _Stream:
    opening: Request | None = None
    pending: deque[Request] = field(default_factory=deque)
    finished: bool = False


class Receiver(Closing):
    """The receiving end of the named senders' streams. It listens like a `Server`, for one thread at a time."""

    def __init__(
        self,
        meeting: Meeting,
        name: str,
        senders: Iterable[str],
        *,
        ip: str | None = None,
        port: int = 0,
        timeout_s: float = TIMEOUT_S,
        max_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._server = Server(meeting, name, ip=ip, port=port, max_bytes=max_bytes)
        self.ip, self.port, self.timeout_s = self._server.ip, self._server.port, timeout_s
        self._streams = {sender: _Stream() for sender in senders}

    def receive(self, sender: str | None = None) -> Message | None:
        """Return the next message of `sender`, or of any sender. Return None once those senders have finished."""
        wanted = list(self._streams) if sender is None else [sender]
        deadline = time.monotonic() + self.timeout_s
        self._collect_requests(0)
        while not (ready := next((name for name in wanted if self._streams[name].pending), None)):
            awaited = [name for name in wanted if not self._streams[name].finished]
            if not awaited:
                return None
            if (left_s := deadline - time.monotonic()) <= 0:
                who = ", ".join(map(self._describe, awaited))
                raise Timeout(f"nothing from {who} reached {self.ip}:{self.port} within {self.timeout_s:g} s")
            if not self._collect_requests(min(left_s, _LIVENESS_CHECK_S)):
                self._check_senders()
        # Move this sender to the end of the order, so that no sender starves.
        stream = self._streams[ready] = self._streams.pop(ready)
        request = stream.pending.popleft()
        request.reply()
        return Message(request.header["header"], request.arrays)

    def __iter__(self) -> Iterator[Message]:
        return iter(self.receive, None)

    def close(self) -> None:
        self._server.close()

    def _collect_requests(self, timeout_s: float) -> bool:
        """Add all requests that have arrived to their streams, and return whether there were any."""
        arrived = False
        while request := self._server.receive(0 if arrived else timeout_s):
            arrived = True
            self._add_to_stream(request)
        return arrived

    def _add_to_stream(self, request: Request) -> None:
        sender, step = str(request.header.get("sender")), request.header.get("step")
        stream = self._streams.get(sender)
        if stream is None:
            request.fail(f"it expects {', '.join(sorted(self._streams))}, not {sender}")
        elif step == "open" and stream.opening is None:
            stream.opening = request
            request.reply()
        elif stream.opening is None or not request.same_client(stream.opening) or stream.finished:
            request.fail(f"the stream of {sender} is not open to this connection")
        elif step == "data" and isinstance(request.header.get("header"), dict):
            stream.pending.append(request)
        elif step == "finish":
            stream.finished = True
            request.reply()
        else:
            request.fail("that is not a step of a stream")

    def _check_senders(self) -> None:
        for name, stream in self._streams.items():
            if stream.opening and not stream.finished and not stream.opening.client_is_connected():
                self._collect_requests(0)
                if not stream.finished:
                    raise TransportError(f"lost {self._describe(name)} before the end of its stream")

    def _describe(self, sender: str) -> str:
        opening = self._streams[sender].opening
        return f"{sender} at {opening.header.get('ip')}" if opening else f"{sender} (never connected)"

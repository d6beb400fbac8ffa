"""Low-level ZeroMQ helpers: socket options, checking the run's secret, and sending and receiving frames."""

from __future__ import annotations

import hmac
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import zmq

from .frames import MAX_ENVELOPE_BYTES

Context = zmq.Context[zmq.Socket[bytes]]
Socket = zmq.Socket[bytes]

TIMEOUT_S = 300.0
"""The default timeout of every wait."""
_HANDSHAKE_MS = 30_000
_DEAD_HOST_TIMEOUT_S = 30
# Plain integers: arithmetic on pyzmq's enums costs as much as sending a small frame.
_MORE, _EVENTS, _READABLE = int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)


def open_socket(context: Context, kind: int, max_bytes: int) -> Socket:
    socket: Socket = context.socket(kind)
    socket.linger = 0
    socket.maxmsgsize = max(max_bytes, MAX_ENVELOPE_BYTES)
    socket.handshake_ivl = _HANDSHAKE_MS
    # Sending never blocks or drops. Callers bound what is in flight, as streams do with their window.
    socket.sndhwm = socket.sndtimeo = 0
    # TCP keepalive detects a dead host. ZeroMQ's heartbeats would queue behind data, and make a busy peer look dead.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = _DEAD_HOST_TIMEOUT_S // 6
    socket.tcp_keepalive_cnt = 5
    return socket


def password(secret: bytes) -> bytes:
    """Derive a fixed-length password from the run's secret, without revealing the secret itself."""
    return hmac.new(secret, b"transport", "sha256").hexdigest().encode()


def start_authenticator(context: Context, secret: bytes) -> None:
    """Start a thread that answers ZeroMQ's authentication requests (ZAP) until the context ends.

    A peer without the secret is then refused in the handshake, before any of its messages is queued.
    """
    requests: Socket = context.socket(zmq.REP)
    requests.linger = 0
    requests.bind("inproc://zeromq.zap.01")
    expected = password(secret)

    def answer() -> None:
        with requests, suppress(zmq.ContextTerminated):
            while True:
                version, number, *_, presented = requests.recv_multipart()
                status = b"200" if hmac.compare_digest(presented, expected) else b"400"
                requests.send_multipart([version, number, status, b"", b"", b""])

    threading.Thread(target=answer, name="authenticator", daemon=True).start()


def send_frames(socket: Socket, frames: Sequence[Any]) -> None:
    for frame in frames[:-1]:
        socket.send(frame, _MORE, copy=False)
    socket.send(frames[-1], copy=False)


def has_input(socket: Socket) -> bool:
    return bool(int(socket.get(_EVENTS)) & _READABLE)


def waiting_frames(socket: Socket) -> list[memoryview] | None:
    """Return the frames of one message, or None if none has arrived.

    The socket's file descriptor signals new messages only after this has returned None.
    """
    if not has_input(socket):
        return None
    frames = [socket.recv(copy=False)]
    while frames[-1].more:
        frames.append(socket.recv(copy=False))
    return [frame.buffer for frame in frames]

"""message.py WHO BYTES: half the median round trip to an echo in another process, on loopback.

A contender is an echo, and a context that gives a function from a payload to its echo.
"""

import socket
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager

import numpy as np
from rounds import other_process, require, serve_rounds

from submitter.stage import Meeting
from submitter_plugins.stages.transport import Client, Server
from submitter_plugins.stages.transport.connection import tcp_socket

TRIPS_PER_ROUND = 300


def tcp_echo(meeting: Meeting, size: int) -> None:
    with tcp_socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        meeting.publish("echo", listener.getsockname())
        peer, inbox = listener.accept()[0], bytearray(size)
        while peer.recv_into(inbox, size, socket.MSG_WAITALL):
            peer.sendall(inbox)


@contextmanager
def tcp(meeting: Meeting, size: int):
    """Both ends know the size, and reuse one buffer. The sockets have the same options as ours."""

    def round_trip(payload: np.ndarray) -> np.ndarray:
        peer.sendall(payload)
        peer.recv_into(inbox, size, socket.MSG_WAITALL)
        return inbox

    with tcp_socket() as peer:
        peer.connect(tuple(meeting.lookup("echo")))
        inbox = np.empty(size, np.uint8)
        yield round_trip


def transport_echo(meeting: Meeting, _size: int) -> None:
    for request in Server(meeting, "echo"):
        request.reply(arrays=request.arrays)


@contextmanager
def transport(meeting: Meeting, _size: int):
    with Client(meeting, "echo") as client:
        yield lambda payload: client.call(arrays={"payload": payload}).arrays["payload"]


CONTENDERS = {"tcp": (tcp_echo, tcp), "transport": (transport_echo, transport)}


def main(who: str, size: int) -> None:
    echo, connect = CONTENDERS[who]
    payload = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)

    def time_trip() -> float:
        payload[[0, -1]] += 1  # so that a stale buffer cannot pass for the echo
        began = time.perf_counter()
        echoed = round_trip(payload)
        seconds = time.perf_counter() - began
        require(np.array_equal(echoed, payload), "the echo differs")
        return seconds

    with tempfile.TemporaryDirectory() as folder:
        meeting = Meeting.create(f"{folder}/meeting", {})
        with other_process(echo, meeting, size), connect(meeting, size) as round_trip:
            serve_rounds(lambda: statistics.median(time_trip() for _ in range(TRIPS_PER_ROUND)) / 2)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

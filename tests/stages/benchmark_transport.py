"""One-way times of the transport, against bare ZeroMQ and raw TCP: python tests/stages/benchmark_transport.py"""

import multiprocessing
import socket
import statistics
import tempfile
import time
from contextlib import contextmanager

import numpy as np
import zmq

from submitter.stage import Meeting
from submitter_plugins.stages.transport import Client, Server

SIZES = (1, 1_000_000, 10_000_000)
ROUNDS, ROUND_S = 7, 0.15


def tcp_echo(meeting, size):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        meeting.publish("echo", listener.getsockname())
        peer, inbox = listener.accept()[0], bytearray(size)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while peer.recv_into(inbox, size, socket.MSG_WAITALL):
            peer.sendall(inbox)


@contextmanager
def tcp(meeting, payload):
    with socket.create_connection(tuple(meeting.lookup("echo"))) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        inbox = bytearray(payload.size)
        yield lambda: (peer.sendall(payload), peer.recv_into(inbox, payload.size, socket.MSG_WAITALL))


def zeromq_echo(meeting, _size):
    peer = zmq.Context().socket(zmq.PAIR)
    meeting.publish("echo", peer.bind_to_random_port("tcp://127.0.0.1"))
    while True:
        peer.send(peer.recv(copy=False), copy=False)


@contextmanager
def zeromq(meeting, payload):
    with zmq.Context() as context, context.socket(zmq.PAIR) as peer:
        peer.connect(f"tcp://127.0.0.1:{meeting.lookup('echo')}")
        yield lambda: (peer.send(payload, copy=False), peer.recv(copy=False))


def transport_echo(meeting, _size):
    for request in Server(meeting, "echo"):
        request.reply(arrays=request.arrays)


@contextmanager
def transport(meeting, payload):
    with Client(meeting, "echo") as client:
        yield lambda: client.call(arrays={"payload": payload})


def one_way_us(connect, echo, size):
    with tempfile.TemporaryDirectory() as folder:
        meeting = Meeting.create(f"{folder}/meeting", {})
        peer = multiprocessing.get_context("spawn").Process(target=echo, args=(meeting, size), daemon=True)
        peer.start()
        with connect(meeting, np.ones(size, np.uint8)) as round_trip:
            times = [time.perf_counter()]
            while times[-1] < times[0] + ROUND_S:
                round_trip()
                times.append(time.perf_counter())
        peer.kill()
        peer.join()
    return 1e6 * np.median(np.diff(times)) / 2


if __name__ == "__main__":
    ways = {tcp: tcp_echo, zeromq: zeromq_echo, transport: transport_echo}
    for size in SIZES:
        # In turns, so that other load on the machine falls on all alike.
        rounds = [[one_way_us(*way, size) for way in ways.items()] for _ in range(ROUNDS)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        print(f"{size:>10,} bytes:", *(f"{way.__name__} {us:.0f} us" for way, us in zip(ways, medians, strict=True)))

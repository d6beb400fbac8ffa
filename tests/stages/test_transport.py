import json
import random
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest

from submitter import SubmitError
from submitter.stage import Meeting
from submitter.testing import eventually
from submitter_plugins.stages.transport import (
    BadMessage,
    Client,
    Receiver,
    RemoteError,
    Sender,
    Server,
    Timeout,
    TransportError,
    poller,
    rpc_server,
)
from submitter_plugins.stages.transport.frames import KINDS, PREFIX, encode
from submitter_plugins.stages.transport.handshake import GREETING, REFUSAL, TOKEN_BYTES, greet_server

LIMIT = 1 << 20


@pytest.fixture
def meeting(tmp_path):
    return Meeting.create(tmp_path / "meeting", {"server": 1})


@pytest.fixture
def pair(meeting):
    with Server(meeting, "server.0") as server, Client(meeting, "server.0", timeout_s=30) as client:
        yield server, client


@pytest.fixture
def echo(meeting):
    """A server in a thread. `seen` has the header of each request that reached it."""

    def serve():
        for request in server:
            server.seen.append(request.header)
            request.reply(request.header, request.arrays)

    with Server(meeting, "server.0", max_bytes=LIMIT) as server, ThreadPoolExecutor() as pool:
        server.seen = []
        serving = pool.submit(serve)
        yield server
        server.stop()
        serving.result()


@pytest.fixture
def child(meeting):
    """Runs lines in another process, which then waits to be killed."""
    with ExitStack() as stack:

        def start(*lines):
            prelude = (
                "import sys; from submitter.stage import Meeting; meeting = Meeting(sys.argv[1])",
                "from submitter_plugins.stages.transport import Sender, Server",
            )
            argv = [sys.executable, "-c", "\n".join([*prelude, *lines, "input()"]), meeting.folder]
            process = stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        yield start


@contextmanager
def bare_socket(server, secret=None):
    """A plain socket, which has been through the handshake if there is a secret. Also gives what it sent there."""
    sent = []

    def send(buffers):
        sent.extend(buffers)
        peer.sendmsg(buffers)

    with socket.create_connection((server.ip, server.port)) as peer:
        for buffer in greet_server(send, secret) if secret else ():
            peer.recv_into(buffer, len(buffer), socket.MSG_WAITALL)
        peer.settimeout(30)
        yield peer, b"".join(sent)


def read_to_the_end(peer):
    received = b""
    with suppress(ConnectionError):
        while more := peer.recv(1 << 16):
            received += more
    return received


def request_bytes(header, arrays=None):
    return b"".join(encode("request", 1, header, arrays, LIMIT))


def still_answers(meeting):
    with Client(meeting, "server.0", timeout_s=30) as client:
        return client.call({"alive": True}).header == {"alive": True}


def test_arrays_keep_their_type_shape_and_values(meeting, echo):
    arrays = {
        "keys": np.array([0, 2**64 - 1], np.uint64),
        "rows": np.random.default_rng(0).random((1000, 64), np.float32),
        "strided": np.arange(24, dtype=np.int16).reshape(4, 6).T[::2],
        "empty": np.zeros((0, 64), np.float16),
        "scalar": np.array(True),
    }
    with Client(meeting, "server.0") as client:
        reply = client.call({"pass": 70_000, "name": "é"}, arrays)
    assert reply.header == {"pass": 70_000, "name": "é"}
    assert list(reply.arrays) == list(arrays)
    for name, array in reply.arrays.items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
        assert array.flags.aligned and array.flags.writeable


def test_a_reply_is_received_into_a_given_array_as_far_as_it_fits(pair):
    server, client = pair
    result = np.zeros((5, 2), np.float32)
    call = client.request(into=result)
    request = server.receive()
    sent = [np.full((2, 2), 1, np.float32), np.arange(3), np.full((2, 2), 2, np.float32), np.ones(3, np.float32)]
    for array in sent:
        request.reply(arrays={"x": array}, more=array is not sent[-1])
    received = [part.arrays["x"] for part in call]
    assert all(map(np.array_equal, received, sent))
    assert [np.shares_memory(array, result) for array in received] == [True, False, True, False]
    assert result[:, 0].tolist() == [1, 1, 2, 2, 0]
    with pytest.raises(ValueError, match="contiguous"):
        client.request(into=result.T)


def test_large_messages_travel_while_neither_end_waits_for_them(pair):
    server, client = pair
    sent = np.arange(5_000_000)
    result = np.zeros_like(sent)
    call = client.request(arrays={"x": sent}, into=result)
    eventually(lambda: server._requests, "the request to arrive")
    request = server.receive(0)
    request.reply(arrays=request.arrays)
    eventually(lambda: result[-1], "the reply to arrive")
    np.testing.assert_array_equal(call.result().arrays["x"], sent)


def test_large_replies_of_several_threads_do_not_mix(pair):
    server, client = pair
    calls = [client.request({"n": n}) for n in range(12)]
    requests = [server.receive() for _ in calls]
    with ThreadPoolExecutor(4) as pool:
        pool.map(lambda request: request.reply(arrays={"x": np.full(500_000, request.header["n"])}), requests)
    assert [np.unique(call.result().arrays["x"]).tolist() for call in calls] == [[n] for n in range(12)]


def test_a_client_that_does_not_read_holds_up_no_other(meeting, echo):
    with bare_socket(echo, meeting.secret) as (peer, _):
        for _ in range(30):
            peer.sendall(request_bytes({}, {"x": np.zeros(LIMIT, np.uint8)}))
        peer.sendall(request_bytes({"half": True})[:10])
        assert still_answers(meeting)


def test_replies_may_be_deferred_reordered_and_in_parts(pair):
    server, client = pair
    first, second = client.request({"n": 1}), client.request({"n": 2})
    early, late = server.receive(), server.receive()
    late.reply({"part": 0}, more=True)
    assert next(iter(second)).header == {"part": 0}
    with pytest.raises(Timeout):
        first.result(0.01)
    late.reply({"part": 1}, more=True)
    early.reply(early.header)
    late.reply({"part": 2})
    assert [part.header["part"] for part in second] == [1, 2]
    assert first.result().header == {"n": 1}


def test_other_threads_reply_while_one_receives(pair):
    server, client = pair

    def serve():
        for request in server:
            pool.submit(request.reply, request.header)

    with ThreadPoolExecutor(4) as pool:
        pool.submit(serve)
        try:
            for _ in range(200):
                calls = [client.request({"n": n}) for n in range(5)]
                assert [call.result().header["n"] for call in calls] == list(range(5))
        finally:
            server.stop()


def test_a_failure_or_time_out_names_the_server_and_keeps_the_connection(pair):
    server, client = pair
    failing, slow = client.request(), client.request()
    server.receive().fail("no table 'x'")
    with pytest.raises(RemoteError, match=f"server.0 at 127.0.0.1:{server.port}: no table 'x'"):
        failing.result()
    with pytest.raises(Timeout, match=f"server.0 at 127.0.0.1:{server.port} did not answer"):
        slow.result(0.01)
    server.receive().reply({"late": True})
    assert slow.result().header == {"late": True}
    assert server.receive(0.01) is None


def test_a_reply_outlives_its_server_whose_port_is_freed(meeting, pair):
    server, client = pair
    call = client.request()
    server.receive().reply(arrays={"rows": np.ones(2_000_000)})
    server.close()
    assert call.result().arrays["rows"].all()
    Server(meeting, "again", port=server.port).close()


def test_a_client_does_not_carry_on_with_a_successor(meeting, pair):
    server, client = pair
    answered, unanswered = client.request(), client.request()
    server.receive().reply({"n": 1})
    server.receive()
    server.close()
    with Server(meeting, "server.0", port=server.port), Client(meeting, "server.0"):
        with pytest.raises(TransportError, match="lost the connection"):
            client.request()
        assert answered.result().header == {"n": 1}
        with pytest.raises(TransportError, match="lost the connection"):
            unanswered.result()


def test_a_killed_server_is_named(meeting, child):
    process = child("server = Server(meeting, 'server.0')")
    with Client(meeting, "server.0") as client:
        call = client.request()
        process.kill()
        for attempt in (call.result, client.request):
            with pytest.raises(TransportError, match=f"lost the connection to server.0 at {client.address}"):
                attempt()


def test_an_unreachable_server_is_named(meeting):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        ip, port = deaf.getsockname()
        meeting.publish("server.0", {"ip": ip, "port": port})
        with pytest.raises(TransportError, match=f"cannot reach server.0 at {ip}:{port}"):
            Client(meeting, "server.0")
        with pytest.raises(Timeout, match=f"{ip}:{port}"):
            Client(meeting, (ip, port), timeout_s=0.05)
    with pytest.raises(SubmitError, match=r"server\.1 did not announce"):
        Client(meeting, "server.1", timeout_s=0.01)


def test_a_time_out_may_be_endless(meeting, echo):
    with Client(meeting, (echo.ip, echo.port), timeout_s=float("inf")) as client:
        assert client.call({"n": 1}).header == {"n": 1}


def test_a_given_port(meeting):
    with Server(meeting, "first") as first:
        address = first.ip, first.port
        with pytest.raises(TransportError, match=f"second cannot listen on 127.0.0.1:{first.port}"):
            Server(meeting, "second", port=first.port)
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(Client, meeting, address, timeout_s=30)
        with Server(meeting, "second", port=first.port) as server, connecting.result() as client:
            client.request({"n": 1})
            assert server.receive().header == {"n": 1}


def test_another_runs_secret_is_refused(meeting, echo, tmp_path):
    for attempt in range(20):
        with pytest.raises(TransportError, match=f"127.0.0.1:{echo.port} refused this run's secret"):
            Client(Meeting.create(tmp_path / str(attempt), {}), (echo.ip, echo.port))
    assert still_answers(meeting)


def test_a_strangers_request_never_arrives(meeting, echo):
    with bare_socket(echo) as (peer, _):
        peer.sendall(bytes(2 * TOKEN_BYTES) + request_bytes({"stranger": True}))
        assert read_to_the_end(peer)[len(GREETING) + TOKEN_BYTES :] == REFUSAL
    assert still_answers(meeting)
    assert echo.seen == [{"alive": True}]


def test_a_handshake_hides_the_secret_and_cannot_be_used_again(meeting, echo):
    with bare_socket(echo, meeting.secret) as (_, handshake), bare_socket(echo) as (peer, _):
        assert meeting.secret not in handshake
        peer.sendall(handshake + request_bytes({"stranger": True}))
        assert read_to_the_end(peer).endswith(REFUSAL)
    assert still_answers(meeting)
    assert echo.seen == [{"alive": True}]


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (GREETING + b"x" * 2 * TOKEN_BYTES, "does not have this run's secret"),
        (b"HTTP/1.1 400 Bad Request\r\n", "is not part of this run, or has another version"),
        (GREETING, "broke off the handshake"),
    ],
)
def test_a_client_refuses_a_server_that_is_not_its_runs(meeting, answer, complaint):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        connecting = pool.submit(Client, meeting, listener.getsockname(), timeout_s=30)
        with listener.accept()[0] as peer, pytest.raises(TransportError, match=complaint):
            peer.sendall(answer)
            with suppress(OSError):  # the client may already have refused the answer, and hung up
                peer.shutdown(socket.SHUT_WR)
            connecting.result()


def test_random_bytes_and_silent_connections_do_not_stall_a_server(meeting, echo):
    dice = random.Random(0)
    with ExitStack() as left_open:
        for _ in range(100):
            peer, _ = left_open.enter_context(bare_socket(echo))
            with suppress(ConnectionError):
                peer.sendall(dice.randbytes(dice.choice([0, 1, 9, 64, 300, 5000])))
        assert still_answers(meeting)
    assert echo.seen == [{"alive": True}]


@pytest.mark.parametrize(("limit", "value"), [("MAX_STRANGERS", 1), ("HANDSHAKE_S", 0)])
def test_silent_connections_are_closed_when_too_many_or_too_old(meeting, monkeypatch, limit, value):
    monkeypatch.setattr(poller, "TICK_S", 0.01)
    with Server(meeting, "server.0") as server, Client(meeting, "server.0") as client:
        monkeypatch.setattr(rpc_server, limit, value)
        with bare_socket(server) as (first, _), bare_socket(server):
            assert len(read_to_the_end(first)) == len(GREETING) + TOKEN_BYTES
        client.request({"n": 1})
        assert server.receive().header == {"n": 1}


def test_a_server_outlives_running_out_of_files(meeting, child):
    child(
        "import resource; server = Server(meeting, 'server.0'); resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))",
        "for request in server: request.reply(request.header)",
    )
    server = SimpleNamespace(**meeting.lookup("server.0"))
    assert still_answers(meeting)
    with ExitStack() as left_open:
        for _ in range(60):
            left_open.enter_context(bare_socket(server))
        assert still_answers(meeting)


def envelope(*layouts, kind=0, header=b"", text=None):
    text = json.dumps(layouts).encode() if text is None else text
    return PREFIX.pack(kind, 1, len(header), len(text)) + header + text


MALFORMED = [
    envelope(text=b""),
    envelope(text=b"{}"),
    envelope(text=b"[" * 60_000),
    envelope(header=b"[]"),
    envelope(header=b"\xff\xfe"),
    envelope(header=b"9" * 60_000),
    envelope(header=b" " * 70_000 + b"{}"),
    envelope(kind=KINDS.index("reply")),
    envelope(kind=len(KINDS)),
    envelope(["x", "|O", [1]]),
    envelope(["x", "<f4", [-1]]),
    envelope(["x", "<f4", [1.0]]),
    envelope(["x", "<f4", [0, 10**30]]),
    envelope(["x", "<f4", [0, 2**62, 2**62]]),
    envelope(["x", "<f4", [10**4000] * 2]),
    envelope(["x", "<f4", [1] * 100]),
    envelope(["x", "|u1", [LIMIT]], ["y", "|u1", [LIMIT]]),
    envelope(*[[str(n), "|u1", [0]] for n in range(300)]),
]


def test_malformed_messages_are_rejected(meeting, echo, capsys):
    for malformed in MALFORMED:
        with bare_socket(echo, meeting.secret) as (peer, _):
            with suppress(ConnectionError):
                peer.sendall(malformed)
            assert KINDS[read_to_the_end(peer)[0]] == "rejected", malformed[:80]
    assert (echo.dropped, echo.seen) == (len(MALFORMED), [])
    assert 0 < capsys.readouterr().err.count("server.0 dropped a message") < len(MALFORMED)
    assert still_answers(meeting)


def test_a_server_outlives_damaged_messages(meeting, echo):
    dice = random.Random(0)
    good = request_bytes({"op": "pull"}, {"keys": np.arange(2), "rows": np.ones((2, 1), np.float32)})
    for _ in range(300):
        at = dice.randrange(len(good))
        inserted = dice.choice([b"", bytes([dice.choice(b'0123456789-[]{}",.e\xff')]), dice.randbytes(at)])
        with bare_socket(echo, meeting.secret) as (peer, _):
            peer.sendall(good[:at] + inserted + good[at + 1 :])
            with suppress(OSError):
                peer.shutdown(socket.SHUT_WR)
            read_to_the_end(peer)
    assert echo.dropped > 100
    assert still_answers(meeting)


def test_size_limits_at_both_ends(meeting, echo):
    half, too_much = np.zeros(LIMIT // 2 + 1, np.uint8), np.zeros(LIMIT + 1, np.uint8)
    with Client(meeting, "server.0", max_bytes=LIMIT) as client:
        for header, arrays in [({}, {"x": too_much}), ({"x": "x" * 70_000}, {}), ({}, {"x": np.array([None])})]:
            with pytest.raises(BadMessage):
                client.request(header, arrays)
    for arrays in [{"x": too_much}, {"x": half, "y": half}, {"x": np.zeros(30 * LIMIT, np.uint8)}]:
        with Client(meeting, "server.0") as client, pytest.raises(TransportError, match=r"lost .* over the limit"):
            client.call(arrays=arrays)
    assert still_answers(meeting)


def test_an_oversized_reply_ends_the_connection(meeting):
    with Server(meeting, "server.0") as server, Client(meeting, "server.0", max_bytes=LIMIT) as client:
        call = client.request()
        request = server.receive()
        request.reply(arrays={"x": np.zeros(LIMIT + 1, np.uint8)})
        eventually(lambda: not request.client_is_connected(), "the client to hang up")
        with pytest.raises(TransportError, match="lost the connection"):
            client.request()
            call.result()


def send_numbers(meeting, name, count):
    with Sender(meeting, "trainer.0", name, window=3, timeout_s=30) as sender:
        for n in range(count):
            sender.send({"from": name}, {"n": np.array(n)})
        sender.finish()


def test_streams_deliver_everything_once_and_in_order(meeting):
    counts = {"a": 200, "b": 0, "c": 37}
    with ThreadPoolExecutor() as pool, Receiver(meeting, "trainer.0", counts, timeout_s=30) as receiver:
        sending = [pool.submit(send_numbers, meeting, name, count) for name, count in counts.items()]
        assert receiver.receive("b") is None
        messages = [receiver.receive("c"), *receiver]
        for sender in sending:
            sender.result()
    for name, count in counts.items():
        assert [message.arrays["n"] for message in messages if message.header["from"] == name] == list(range(count))


def test_a_receiver_may_leave_with_its_last_message(meeting):
    with ThreadPoolExecutor() as pool:
        with Receiver(meeting, "trainer.0", ["a"]) as receiver:
            sending = pool.submit(send_numbers, meeting, "a", 5)
            assert all(receiver.receive() for _ in range(5))
        sending.result()


def test_a_receiver_that_leaves_early_is_named(meeting):
    with Receiver(meeting, "trainer.0", ["a"]) as receiver, Sender(meeting, "trainer.0", "a") as sender:
        sender.send()
        sender.send()
        receiver.receive()
        receiver.close()
        with pytest.raises(TransportError, match=r"lost the connection to trainer\.0"):
            sender.finish()


def test_a_sender_is_held_back_until_messages_are_taken(meeting):
    with Receiver(meeting, "trainer.0", ["a"]) as receiver:
        with Sender(meeting, "trainer.0", "a", window=2) as sender:
            sender.send({"n": 0})
            sender.send({"n": 1})
            assert receiver.receive().header == {"n": 0}
            sender.send({"n": 2})
            # Only now, because a busy machine can take long over the handshake.
            sender._client.timeout_s = 0.2
            with pytest.raises(Timeout, match=r"trainer\.0 at 127"):
                sender.send({"n": 3})
        assert [receiver.receive().header["n"] for _ in range(2)] == [1, 2]


def test_a_killed_sender_is_named_even_while_another_is_awaited(meeting, child):
    with Receiver(meeting, "trainer.0", ["a", "b"]) as receiver:
        process = child("sender = Sender(meeting, 'trainer.0', 'a')", "sender.send()")
        assert receiver.receive()
        process.kill()
        with pytest.raises(TransportError, match=r"lost a at 127\.0\.0\.1 before the end"):
            receiver.receive("b")


def test_a_sender_that_never_comes_is_named(meeting):
    with Receiver(meeting, "trainer.0", ["a"], timeout_s=0.01) as receiver, pytest.raises(Timeout, match=r"a \(never"):
        receiver.receive()


@pytest.mark.parametrize(("name", "complaint"), [("z", "it expects a, not z"), ("a", "not open to this connection")])
def test_an_unknown_or_second_sender_is_turned_away(meeting, name, complaint):
    with Receiver(meeting, "trainer.0", ["a"]) as receiver, Sender(meeting, "trainer.0", "a") as rightful:
        rightful.send()
        receiver.receive()
        with ThreadPoolExecutor() as pool:
            taking = pool.submit(list, receiver)
            with pytest.raises(RemoteError, match=complaint):
                send_numbers(meeting, name, 1)
            rightful.finish()
            assert taking.result() == []


def test_closing_leaves_no_thread_and_may_be_repeated(meeting):
    before = set(threading.enumerate())
    with Server(meeting, "server.0") as server, Client(meeting, "server.0") as client:
        call = client.request()
        request = server.receive()
        client.close()
        server.close()
        assert set(threading.enumerate()) <= before
        assert (server.receive(), request.reply()) == (None, False)
        for attempt in (call.result, client.request):
            with pytest.raises(TransportError, match="is closed"):
                attempt()

import errno
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from submitter.stage import Meeting
from submitter.testing import eventually
from submitter_plugins.stages import storage
from submitter_plugins.stages.table import Embedding, MissingKey, Table, locate, shared_memory
from submitter_plugins.stages.table import client as table_client
from submitter_plugins.stages.table import local as table_local
from submitter_plugins.stages.table import owner as table_owner
from submitter_plugins.stages.table.client import TableClient, TableError
from submitter_plugins.stages.table.owner import TableOwner
from submitter_plugins.stages.table.server import TableServer
from submitter_plugins.stages.transport import Client, RemoteError, TransportError
from tests.seeded import seeded

LARGEST = 2**64 - 1
WIDTH, SHARDS = 3, 5
ADAGRAD = Embedding(seed=7, learning_rate=0.5)
SGD = Embedding(seed=8, optimiser="sgd", learning_rate=0.25)
FEATURES = {key: np.float32([key % 97, key % 13]) for key in (*range(200), 2**63, LARGEST)}

embedding_keys = st.lists(st.integers(0, 12) | st.integers(0, LARGEST) | st.just(LARGEST), max_size=30)
feature_keys = st.lists(st.sampled_from(list(FEATURES)) | st.just(LARGEST), max_size=30)
pass_numbers = st.sampled_from([0, 1, 65_535, 65_536, 65_537, 2**32, LARGEST])


class Dictionary:
    """What a table of embeddings must equal."""

    def __init__(self, embedding):
        self.embedding, self.rows, self.squares = embedding, {}, {}

    def row(self, key):
        return self.rows.setdefault(key, self.embedding.initial_rows(np.array([key], np.uint64), WIDTH)[0])

    def pull(self, keys):
        return np.float32([self.row(key) for key in keys]).reshape(-1, WIDTH)

    def push(self, keys, gradients):
        for key in set(keys):
            step = sum(gradient for other, gradient in zip(keys, gradients, strict=True) if other == key)
            if self.embedding.optimiser == "adagrad":
                self.squares[key] = self.squares.get(key, self.embedding.initial_accumulator) + step**2
                step = step / np.sqrt(self.squares[key])
            self.rows[key] = self.row(key) - self.embedding.learning_rate * step


def assert_rows(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)


def gradients_for(keys):
    return np.random.default_rng(len(keys)).normal(size=(len(keys), WIDTH)).astype(np.float32)


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    Table.from_rows(list(FEATURES), np.array(list(FEATURES.values())), shards=3).save(folder)
    return lambda **place: {
        "features": Table.load(folder, **place),
        "adagrad": Table.of_embeddings(ADAGRAD, WIDTH, SHARDS, **place),
        "sgd": Table.of_embeddings(SGD, WIDTH, 2, **place),
    }


@pytest.fixture
def unmapped(monkeypatch):
    """Clients ask the owners for stored features, as they do from another host."""
    monkeypatch.setattr(table_client, "stamp_of", lambda _: ["another host"])


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_local, "CACHED_VALUES", 12)
        patch.setattr(table_client, "MIN_SHARED_VALUES", 10)
        patch.setattr(table_client, "MAX_PULLED_VALUES", 60)
        yield


@contextmanager
def cluster(tables, ranks, workers=None, timeout_s=30, threads=2):
    """The meeting and the clients. Without `workers`, each owner is a client too."""
    with ExitStack() as stack:
        meeting = Meeting.create(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "m", {"server": ranks})
        owners = [TableOwner(tables(rank=rank, ranks=ranks), workers or ranks) for rank in range(ranks)]
        for rank, owner in enumerate(owners):
            server = TableServer(meeting, owner, rank, threads=threads)
            thread = threading.Thread(target=server.run)
            thread.start()
            stack.callback(thread.join)
            stack.callback(server.stop)
        homes = [{}] * workers if workers else [{rank: owner} for rank, owner in enumerate(owners)]
        clients = (TableClient(meeting, n, local=local, timeout_s=timeout_s) for n, local in enumerate(homes))
        yield meeting, [stack.enter_context(client) for client in clients]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@seeded(20)
@given(workers=st.none() | st.integers(1, 3), data=st.data())
def test_any_history_equals_a_dictionary(tables, ranks, workers, data):
    expected = {"adagrad": Dictionary(ADAGRAD), "sgd": Dictionary(SGD)}
    with cluster(tables, ranks, workers) as (_, clients):
        names = st.tuples(st.just("adagrad"), pass_numbers, st.integers(0, WIDTH))
        needs = {name: set() for name in data.draw(st.sets(names, min_size=1, max_size=3))}
        unsent = dict.fromkeys(needs, len(clients))
        for name, client in data.draw(st.permutations(list(itertools.product(needs, range(len(clients)))))):
            keys = data.draw(embedding_keys)
            clients[client].pass_pull(*name, keys)
            needs[name].update(keys)
            unsent[name] -= 1

            table, pushed, pulled = data.draw(st.tuples(st.sampled_from(list(expected)), *[embedding_keys] * 2))
            clients[client].push(table, pushed, gradients_for(pushed))
            expected[table].push(pushed, gradients_for(pushed))
            assert_rows(clients[0].pull(table, pulled + pushed), expected[table].pull(pulled + pushed))

            for number, taker in enumerate([] if unsent[name] else clients):
                keys, rows = taker.take(*name)
                share = [key for key in needs[name] if locate([key], SHARDS, ranks)[0] % len(clients) == number]
                assert sorted(keys.tolist()) == sorted(share)
                assert_rows(rows, expected["adagrad"].pull(keys.tolist())[:, : name[2]])


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@seeded(20)
@given(st.booleans(), feature_keys)
def test_features_equal_a_dictionary(tables, ranks, is_mapped, keys):
    with cluster(tables, ranks) as (_, clients), pytest.MonkeyPatch.context() as patch:
        if not is_mapped:
            patch.setattr(table_client, "stamp_of", lambda _: None)
        for client in clients:
            assert_rows(client.table("features").pull(keys), np.float32([FEATURES[k] for k in keys]).reshape(-1, 2))
            client.pass_pull("features", 0, 2, keys)
        taken = [pair for client in clients for pair in zip(*client.take("features", 0, 2), strict=True)]
        assert sorted((int(key), *row) for key, row in taken) == sorted((key, *FEATURES[key]) for key in set(keys))


@seeded(20)
@given(st.integers(1, 4), st.integers(1, 4), embedding_keys, embedding_keys)
def test_training_goes_on_under_another_rank_count(tables, tmp_path_factory, before, after, first, second):
    folder, expected = tmp_path_factory.mktemp("saved"), Dictionary(ADAGRAD)
    with cluster(tables, before, workers=1) as (_, [client]):
        client.push("adagrad", first, gradients_for(first))
        client.save("adagrad", folder)
    with cluster(lambda **place: {"loaded": Table.load(folder, **place)}, after, workers=1) as (_, [client]):
        client.push("loaded", second, gradients_for(second))
        for keys in (first, second):
            expected.push(keys, gradients_for(keys))
        assert_rows(client.pull("loaded", first + second), expected.pull(first + second))


def test_initial_rows_depend_on_seed_and_key_alone():
    keys = np.arange(1000, dtype=np.uint64)
    rows = ADAGRAD.initial_rows(keys, WIDTH)
    assert_rows(ADAGRAD.initial_rows(keys[::-1].copy(), WIDTH), rows[::-1])
    assert len(np.unique(rows)) > 2990
    assert -0.01 <= rows.min() < -0.009 < 0.009 < rows.max() <= 0.01
    assert not np.allclose(SGD.initial_rows(keys, WIDTH), rows)


def test_no_push_is_lost_while_the_table_grows(tables):
    def work(number):
        for step in range(50):
            fresh = np.arange(40) + 40 * (3 * step + number) + 1
            clients[number].push("sgd", [0, *fresh], np.ones((41, WIDTH)))
            assert_rows(clients[number].pull("sgd", fresh), Dictionary(SGD).pull(fresh) - 0.25)

    with cluster(tables, 2, workers=3) as (_, clients), ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
        assert_rows(clients[0].pull("sgd", [0]), Dictionary(SGD).pull([0]) - 150 * 0.25)


@pytest.mark.parametrize("workers", [None, 2])
def test_an_early_take_waits_until_the_load_is_done(tables, monkeypatch, workers):
    loading, may_finish = threading.Event(), threading.Event()
    with cluster(tables, 2, workers) as (meeting, (early, late)), ThreadPoolExecutor(2) as pool:
        early.pass_pull("sgd", 0, WIDTH, [])
        monkeypatch.setattr(Table, "preload", lambda *_: (loading.set(), may_finish.wait(30)))
        taking = pool.submit(early.take, "sgd", 0, WIDTH)
        sending = pool.submit(late.pass_pull, "sgd", 0, WIDTH, range(20))
        assert loading.wait(30)
        with TableClient(meeting) as bystander:
            assert len(bystander.pull("sgd", range(20))) == 20
        assert not taking.done()
        assert not sending.done()
        may_finish.set()
        sending.result()
        assert sorted([*taking.result()[0], *late.take("sgd", 0, WIDTH)[0]]) == list(range(20))


def test_a_late_client_is_named_and_the_take_can_be_repeated(tables):
    with cluster(tables, 1, workers=2) as (meeting, (first, second)), TableClient(meeting) as hasty:
        # Only now, because a busy machine can take long over the handshake.
        hasty._timeout_s = 0.2
        first.pass_pull("sgd", 70_000, 1, [1])
        with pytest.raises(TableError, match=r"pass 70000 .* no keys from client 1 after 0.2 s"):
            hasty.take("sgd", 70_000, 1)
        with pytest.raises(TableError, match="client 0 has already sent"):
            first.pass_pull("sgd", 70_000, 1, [3])
        second.pass_pull("sgd", 70_000, 1, [2])
        assert first.take("sgd", 70_000, 1)[0].tolist() == [1, 2]
        with pytest.raises(TableError, match="already been taken"):
            first.take("sgd", 70_000, 1)


@pytest.mark.parametrize("workers", [None, 1])
def test_mistakes_are_explained_and_harm_nothing(tables, unmapped, workers):
    with cluster(tables, 1, workers) as (_, [client]):
        with pytest.raises(MissingKey, match=f"key {LARGEST - 1} is not"):
            client.pull("features", [*range(30), LARGEST - 1])
        with pytest.raises(MissingKey, match="key 999 is not"):
            client.pass_pull("features", 0, 2, [999])
        with pytest.raises(TableError, match="failed to load for client 0: key 999"):
            client.take("features", 0, 2)
        with pytest.raises(TableError, match="no table 'other', only features, adagrad, sgd"):
            client.pull("other", [1])
        with pytest.raises(TableError, match="width cannot be 9"):
            client.pass_pull("sgd", 0, 9, [1])
        with pytest.raises(TableError, match="takes no gradients"):
            client.push("features", [1], [[0, 0]])
        with pytest.raises(ValueError, match="not finite"):
            client.push("sgd", [1], [[0, np.nan, 0]])
        assert_rows(client.pull("sgd", [1]), Dictionary(SGD).pull([1]))


@pytest.mark.parametrize(
    ("header", "arrays"),
    [
        ({}, {}),
        ({"op": ["pull"]}, {}),
        ({"op": "pull", "table": "other"}, {"keys": np.zeros(1, np.uint64)}),
        ({"op": "pull", "table": "sgd"}, {"keys": np.zeros((2, 2))}),
        ({"op": "push", "table": "sgd"}, {"keys": np.arange(9), "gradients": np.zeros((1, WIDTH))}),
        ({"op": "pass_pull", "table": "sgd", "pass": 0, "width": 1, "client": 5}, {"keys": np.arange(1)}),
        ({"op": "take", "table": "sgd", "pass": 0, "width": 1}, {}),
    ],
)
def test_a_server_outlives_a_wrong_request(tables, header, arrays):
    with cluster(tables, 1, workers=1) as (meeting, [client]), Client(meeting, "server.0") as raw:
        with pytest.raises(RemoteError):
            raw.call(header, arrays)
        assert len(client.pull("sgd", [1])) == 1


SERVE = """
import sys
from submitter.stage import Meeting
from submitter_plugins.stages.table import Embedding, Table
from submitter_plugins.stages.table.server import serve_tables
serve_tables(Meeting(sys.argv[1]), {"rows": Table.of_embeddings(Embedding(), 2)}, 0)
"""


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_a_server_that_has_ended_is_named(tmp_path, ending):
    meeting = Meeting.create(tmp_path / "meeting", {"server": 1})
    server = subprocess.Popen([sys.executable, "-c", SERVE, meeting.folder])
    try:
        with TableClient(meeting, timeout_s=60) as client:
            server.send_signal(ending) if ending else client.stop_servers()
            assert server.wait(60) == (-ending if ending == signal.SIGKILL else 0)
            with pytest.raises(TransportError, match=r"server\.0 at 127\.0\.0\.1"):
                client.pull("rows", [1])
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("obstacle", [None, "another host", "no room", "no shared memory"])
def test_rows_pass_through_shared_memory_or_else_the_network(tables, unmapped, monkeypatch, ranks, obstacle):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def note_parts(*arguments):
        for part in pieces(*arguments):
            shared.append(shared_memory.ROW_COUNT_KEY in part.header)
            yield part

    shared, pieces = [], table_owner._pieces
    monkeypatch.setattr(table_owner, "_pieces", note_parts)
    if obstacle == "another host":
        monkeypatch.setattr(os, "getpid", os.getppid)
    if obstacle == "no room":
        monkeypatch.setattr(os, "posix_fallocate", no_room)
    if obstacle == "no shared memory":
        monkeypatch.setattr(shared_memory, "_PREFIX", "/missing/rows-")
    with cluster(tables, ranks, workers=1, threads=1) as (_, (client,)):
        with pytest.raises(MissingKey):
            client.pull("features", [*range(29), 777])
        for keys in (list(range(12)), list(range(199, 0, -3))):
            assert_rows(client.pull("features", keys), np.array([FEATURES[key] for key in keys]))
    assert any(shared) == (obstacle is None)


@pytest.mark.parametrize("obstacle", [None, "another host", "rewritten", "removed"])
def test_a_client_maps_the_very_files_that_its_host_serves(tmp_path, monkeypatch, obstacle):
    asked, pieces, folder = [], table_owner._pieces, tmp_path / "table"
    monkeypatch.setattr(table_owner, "_pieces", lambda *arguments: asked.append(1) or pieces(*arguments))
    rows = np.arange(300, dtype=np.float32).reshape(100, 3)
    Table.from_rows(range(100), rows, shards=3).save(folder)
    with cluster(lambda **place: {"rows": Table.load(folder, **place)}, 2, workers=1) as (_, [client]):
        if obstacle == "another host":
            (tmp_path / "boot_id").write_text("another")
            monkeypatch.setattr(storage, "_BOOT_ID", tmp_path / "boot_id")
        if obstacle == "rewritten":
            os.link(folder / "manifest.json", tmp_path / "kept")  # so that the new one is another inode, however soon
            Table.from_rows(range(100), -rows, shards=3).save(folder)
        if obstacle == "removed":
            (folder / "rows-1.npy").unlink()
        assert_rows(client.pull("rows", range(99, -1, -1)), rows[::-1])
        with pytest.raises(MissingKey, match="key 100 is not"):
            client.pull("rows", [100])
    assert bool(asked) == (obstacle is not None)


def test_a_client_that_maps_a_table_still_names_a_server_that_has_ended(tables):
    with cluster(tables, 1, workers=1) as (_, [client]):
        assert len(client.pull("features", [1])) == 1
        client.stop_servers()
        with pytest.raises(TransportError, match=r"lost the connection to server\.0"):
            eventually(lambda: not len(client.pull("features", [1])), "a pull to fail")


def test_an_owner_maps_only_shared_buffers_and_lets_go_of_closed_ones(tmp_path):
    buffers, first, second = shared_memory.BufferCache(), shared_memory.SharedBuffer(4), shared_memory.SharedBuffer(4)
    (tmp_path / "precious").write_bytes(bytes(16))
    with open(tmp_path / "precious", "r+b") as file:
        assert buffers.open([os.getpid(), file.fileno(), "token"]) is None
    buffers.open(first.address)[:] = 7
    assert first.values.tolist() == [7] * 4
    first.close()
    assert (buffers.open(second.address).tolist(), buffers.open(first.address)) == ([0] * 4, None)
    second.close()

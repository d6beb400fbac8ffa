from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submitter import SubmitError
from submitter.stage import Meeting
from submitter.testing import eventually
from submitter_plugins.stages.definitions import Prepare, Sample
from submitter_plugins.stages.gcn.data_roles import epoch_sampler
from submitter_plugins.stages.gcn.sampler_pool import BatchReceiver, Schedule, send_batches
from submitter_plugins.stages.graph import GRAPH_FOLDER, Graph
from submitter_plugins.stages.graph_settings import PoolSettings
from submitter_plugins.stages.stored_passes import StoredPass
from tests.clusters.cluster import free_ports
from tests.seeded import seeded
from tests.stages.running import run_stage

SAMPLING = {"epochs": 4, "batch_size": 60, "neighbours": [4, 2, 3], "layers": 2, "self_loops": True, "seed": 7}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return run_stage(Prepare, tmp_path_factory.mktemp("prepare"), {})


class Pool:
    """Senders and workers as threads."""

    def __init__(self, prepared, folder, senders, workers, **changes):
        self.meeting = Meeting.create(folder / "meeting", {"sampler": senders, "worker": workers})
        self.settings = PoolSettings(**SAMPLING | changes)
        self.sampler = epoch_sampler(Graph.load(prepared / GRAPH_FOLDER), self.settings)
        self.senders, self.workers = senders, workers

    def receiver(self, rank=0):
        return BatchReceiver(self.meeting, rank, self.sampler.batches_per_epoch, self.settings)

    def send(self, rank=0, threads=1):
        return send_batches(self.meeting, rank, self.sampler, self.settings, threads)

    def receive(self, rank, first_epoch):
        with self.receiver(rank) as receiver:
            receiver.start_at(first_epoch)
            epochs = [as_lists(receiver.batches(epoch)) for epoch in range(first_epoch, self.settings.epochs)]
            receiver.finish()
        return epochs

    def run(self, first_epoch=0):
        """How many batches each sender sent, and each worker's batches by epoch."""
        with ThreadPoolExecutor(self.senders + self.workers) as threads:
            sent = [threads.submit(self.send, rank, threads=1 + rank % 2) for rank in range(self.senders)]
            received = [threads.submit(self.receive, rank, first_epoch) for rank in range(self.workers)]
            return [count.result() for count in sent], [epochs.result() for epochs in received]


def as_lists(batches):
    return [batch.pack().tolist() for batch in batches]


def staged_epochs(prepared, folder, **changes):
    stored = StoredPass(run_stage(Sample, folder / "sample", {"graph": prepared} | SAMPLING | changes, 1), 0)
    return [as_lists(stored.batches(epoch)) for epoch in stored.epochs]


@seeded(100)
@given(st.integers(1, 40), st.integers(1, 7), st.integers(1, 7), st.integers(0, 300))
def test_every_batch_has_one_sender_and_one_worker(batches, senders, workers, epoch):
    schedule = Schedule(batches, senders, workers)
    sent = sorted((number, rank) for rank in range(senders) for number in schedule.sent_by(rank, epoch))
    received = sorted((number, rank) for rank in range(workers) for number in schedule.received_by(rank))
    assert sent == [(number, schedule.sender_of(epoch, number)) for number in range(batches)]
    assert received == [(number, schedule.worker_of(number)) for number in range(batches)]


@pytest.mark.parametrize(
    ("senders", "workers", "batch_size", "first_epoch"),
    [(1, 1, 60, 0), (3, 2, 60, 0), (2, 4, 13, 1), (4, 3, 1000, 0), (2, 2, 60, 4)],
)
def test_streamed_batches_equal_the_staged_ones_and_arrive_once(
    prepared, tmp_path, senders, workers, batch_size, first_epoch
):
    staged = staged_epochs(prepared, tmp_path, batch_size=batch_size)[first_epoch:]
    sent, received = Pool(prepared, tmp_path, senders, workers, batch_size=batch_size, window=1).run(first_epoch)
    assert received == [[epoch[rank::workers] for epoch in staged] for rank in range(workers)]
    assert sum(sent) == sum(map(len, staged))
    assert max(sent) - min(sent) <= 1


def test_a_sender_given_ip_and_port_looks_nothing_up(prepared, tmp_path, monkeypatch):
    pool = Pool(prepared, tmp_path, 2, 2, ip="127.0.0.1", port=(port := free_ports(2)))
    lookup, asked = pool.meeting.lookup, []
    monkeypatch.setattr(pool.meeting, "lookup", lambda name, *args: asked.append(name) or lookup(name, *args))
    _, received = pool.run()
    assert received[1] == [epoch[1::2] for epoch in staged_epochs(prepared, tmp_path)]
    assert not [name for name in asked if name.startswith("worker")]
    assert pool.meeting.peek("worker.1") == {"ip": "127.0.0.1", "port": port + 1}


def test_a_slow_worker_holds_its_sender_back(prepared, tmp_path, monkeypatch):
    pool = Pool(prepared, tmp_path, 1, 1, epochs=1, batch_size=10, window=3)
    sample, drawn = pool.sampler.batches, []
    monkeypatch.setattr(pool.sampler, "batches", lambda *args: (drawn.append(b) or b for b in sample(*args)))
    with ThreadPoolExecutor() as threads, pool.receiver() as receiver:
        receiver.start_at(0)
        sent = threads.submit(pool.send)
        for taken, _ in enumerate(receiver.batches(0), 1):
            ahead = min(taken + 3 + 1, pool.sampler.batches_per_epoch)  # the window, and one in hand
            eventually(lambda ahead=ahead: len(drawn) >= ahead)
            assert len(drawn) == ahead
        receiver.finish()
        assert sent.result() == len(drawn)


def test_a_senders_failure_does_not_pass_for_the_end_of_an_epoch(prepared, tmp_path, monkeypatch):
    pool = Pool(prepared, tmp_path, 1, 1, window=1)
    sample = pool.sampler.batches

    def failing(epochs, *args):
        if epochs == [1]:
            raise MemoryError
        return sample(epochs, *args)

    monkeypatch.setattr(pool.sampler, "batches", failing)
    with ThreadPoolExecutor() as threads:
        sent = threads.submit(pool.send)
        with pytest.raises(SubmitError, match=r"lost sampler\.0"):
            pool.receive(0, 0)
        assert isinstance(sent.exception(), MemoryError)


def test_a_batch_out_of_turn_is_an_error(prepared, tmp_path):
    pool = Pool(prepared, tmp_path, 1, 1)
    with ThreadPoolExecutor() as threads, pool.receiver() as receiver:
        receiver.start_at(1)
        threads.submit(pool.send)
        with pytest.raises(SubmitError, match="did not send batch 0 of epoch 1"):
            next(receiver.batches(0))

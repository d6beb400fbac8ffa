"""The sampler pool: the samplers share the batches of each epoch, and stream each to the worker that trains on it.

A batch's epoch and number decide which sampler sends it and which worker gets it. So a worker always knows which stream
to read next. No message has to mark the end of an epoch, and a fast sampler cannot change the order.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from submitter import SubmitError
from submitter.stage import Meeting

from ..graph_settings import PoolSettings
from ..sampler import Batch, EpochSampler
from ..task_helpers import SAMPLER, WORKER
from ..transport import Closing, Peer, Receiver, Sender

FIRST_EPOCH = "first-epoch"
STREAM_TIMEOUT_S = 1800.0
"""Long, because a sender waits while a worker validates, which can take minutes. A dead peer is noticed at once."""


@dataclass(frozen=True)
class Schedule:
    """Assigns each batch to a sender and a worker, round-robin."""

    batches_per_epoch: int
    senders: int
    workers: int

    def sender_of(self, epoch: int, number: int) -> int:
        """Return a batch's sender. The rotation continues across epochs, so one-batch epochs use all senders."""
        return (epoch * self.batches_per_epoch + number) % self.senders

    def worker_of(self, number: int) -> int:
        return number % self.workers

    def sent_by(self, sender: int, epoch: int) -> range:
        return range((sender - self.sender_of(epoch, 0)) % self.senders, self.batches_per_epoch, self.senders)

    def received_by(self, worker: int) -> range:
        return range(worker, self.batches_per_epoch, self.workers)


def send_batches(meeting: Meeting, rank: int, sampler: EpochSampler, settings: PoolSettings, threads: int = 1) -> int:
    """Send this rank's batches, wait until the workers have taken them all, and return how many there were."""
    schedule = _schedule(meeting, sampler.batches_per_epoch)
    epochs = range(meeting.lookup(FIRST_EPOCH, STREAM_TIMEOUT_S), settings.epochs)
    sent = 0
    with ExitStack() as stack:
        streams = [
            stack.enter_context(
                Sender(
                    meeting,
                    _peer(settings, worker),
                    f"{SAMPLER}.{rank}",
                    window=settings.window,
                    timeout_s=STREAM_TIMEOUT_S,
                )
            )
            for worker in range(schedule.workers)
        ]
        for epoch in epochs:
            if numbers := schedule.sent_by(rank, epoch):
                for number, batch in zip(numbers, sampler.batches([epoch], numbers, threads), strict=True):
                    streams[schedule.worker_of(number)].send({"at": [epoch, number]}, {"batch": batch.pack()})
                sent += len(numbers)
        for stream in streams:
            stream.finish()
    return sent


class BatchReceiver(Closing):
    """Receives one worker's batches from all samplers."""

    def __init__(
        self, meeting: Meeting, rank: int, batches_per_epoch: int, settings: PoolSettings, port: int = 0
    ) -> None:
        self._meeting, self._rank = meeting, rank
        self._schedule = _schedule(meeting, batches_per_epoch)
        self._receiver = Receiver(
            meeting,
            f"{WORKER}.{rank}",
            [f"{SAMPLER}.{sender}" for sender in range(self._schedule.senders)],
            ip=str(settings.ip) if settings.ip else None,
            port=settings.port + rank if settings.port else port,
            timeout_s=STREAM_TIMEOUT_S,
        )
        self.address = f"{self._receiver.ip}:{self._receiver.port}"

    def start_at(self, epoch: int) -> None:
        """Tell the senders which epoch to start with. They wait for this, since a resumed run skips some epochs."""
        if self._rank == 0:
            self._meeting.publish(FIRST_EPOCH, epoch)

    def batches(self, epoch: int) -> Iterator[Batch]:
        for number in self._schedule.received_by(self._rank):
            sender = f"{SAMPLER}.{self._schedule.sender_of(epoch, number)}"
            message = self._receiver.receive(sender)
            if message is None or message.header["at"] != [epoch, number]:
                raise SubmitError(f"{sender} did not send batch {number} of epoch {epoch + 1} in its turn")
            yield Batch.unpack(message.arrays["batch"])

    def finish(self) -> None:
        """Wait for the end of every stream."""
        if message := self._receiver.receive():
            epoch, number = message.header["at"]
            raise SubmitError(f"batch {number} of epoch {epoch + 1} was sent, but not trained on")

    def close(self) -> None:
        self._receiver.close()


def _schedule(meeting: Meeting, batches_per_epoch: int) -> Schedule:
    return Schedule(batches_per_epoch, meeting.roles[SAMPLER], meeting.roles[WORKER])


def _peer(settings: PoolSettings, worker: int) -> Peer:
    return (str(settings.ip), settings.port + worker) if settings.ip and settings.port else f"{WORKER}.{worker}"

"""Training the GCN: as one of the workers, or alone in a process that also samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from submitter.stage import Task

from ..batch import Batch
from ..devices import take_device
from ..distributed import worker_group
from ..graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph
from ..log import log
from ..models import load_trainer
from ..roles import WORKER, meeting_of
from ..settings import SamplingSettings, TrainingSettings
from ..table import RowSource, Table
from ..table.client import TableClient
from .checkpoint import Checkpoint
from .model import Gcn
from .pool import BatchReceiver
from .results import log_progress, write_results
from .suppliers import FEATURES_TABLE, epoch_sampler
from .trainer import Pass, Trainer


def run_alone(model: Gcn, task: Task, prepared: Path) -> None:
    graph = Graph.load(prepared / GRAPH_FOLDER)
    sampler = epoch_sampler(graph, model.sampler)
    training = _Training(model, task, graph, Table.load(prepared / FEATURES_FOLDER))
    training.fit(lambda epoch: sampler.batches([epoch]))
    training.write_results()


def run_worker(model: Gcn, task: Task, prepared: Path) -> None:
    graph, meeting = Graph.load(prepared / GRAPH_FOLDER), meeting_of(task)
    batches_per_epoch = epoch_sampler(graph, model.sampler).batches_per_epoch
    if task.rank >= batches_per_epoch:
        log("this worker only validates: there are more workers than batches in an epoch. Lower batch_size.")
    port = model.layout.port_of(WORKER, task.rank)
    with (
        BatchReceiver(meeting, task.rank, batches_per_epoch, model.sampler, port) as pool,
        TableClient(meeting) as tables,
    ):
        log(f"worker {task.rank} of {task.ranks} takes batches at {pool.address}")
        with worker_group(task):
            training = _Training(model, task, graph, tables.table(FEATURES_TABLE))
            pool.start_at(len(training.trainer.curve))
            training.fit(pool.batches)
            pool.finish()
        if task.rank == 0:
            training.write_results()


class _Training:
    """A trainer, resumed from the checkpoint. All workers hold the same state, so the first one saves it."""

    def __init__(self, model: Gcn, task: Task, graph: Graph, features: RowSource) -> None:
        self._task, self._graph, self._features = task, graph, features
        self._sampling, self._settings = model.sampler, model.train
        if size := model.sampler.test_batch_size:
            self._settings = model.train.model_copy(update={"test_batch_size": size})
        self._device = take_device(task)
        kind = load_trainer(model.train.trainer, Trainer)
        self.trainer = kind(graph, features, self._sampling, self._settings, self._device)
        definition = [
            graph.identity,
            self._sampling.model_dump(include=set(SamplingSettings.model_fields)),
            self._settings.model_dump(include={"trainer", *TrainingSettings.model_fields}),
            task.ranks,
        ]
        self._checkpoint = Checkpoint(task.out / "checkpoint.npz", self.trainer, definition)
        self._checkpoint.resume()

    def fit(self, batches: Callable[[int], Iterable[Batch]]) -> None:
        epochs = self._sampling.epochs
        for record in self.trainer.fit(Pass(range(epochs), batches, self._features)):
            if self._task.rank == 0:
                self._checkpoint.save(if_older_than=self._settings.checkpoint_seconds if record.epoch < epochs else 0)
            log_progress(record, epochs)

    def write_results(self) -> None:
        write_results(
            self._task.out, self._graph, self.trainer, device=self._device.type, self_loops=self._sampling.self_loops
        )

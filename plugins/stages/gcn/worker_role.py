"""The worker role, and training in a single process that does the work of all roles."""

from __future__ import annotations

from pathlib import Path

from submitter.stage import Task

from ..graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph
from ..graph_settings import GcnModel
from ..sampler import epoch_sampler
from ..table import RowSource, Table
from ..table.client import TableClient
from ..task_helpers import WORKER, log, meeting_of
from ..torch_helpers import worker_group
from .data_roles import FEATURES_TABLE, training_settings
from .sampler_pool import BatchReceiver
from .trainer import Pass
from .training_task import Training


def run_single_process(model: GcnModel, task: Task, prepared: Path) -> None:
    graph = Graph.load(prepared / GRAPH_FOLDER)
    sampler = epoch_sampler(graph, model.sampler)
    features = Table.load(prepared / FEATURES_FOLDER)
    training = _training(model, task, graph, features)
    training.fit(Pass(range(model.sampler.epochs), lambda epoch: sampler.batches([epoch]), features))
    training.write_results()


def run_worker(model: GcnModel, task: Task, prepared: Path) -> None:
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
            features = tables.table(FEATURES_TABLE)
            training = _training(model, task, graph, features)
            pool.start_at(training.epochs_done)
            training.fit(Pass(range(model.sampler.epochs), pool.batches, features))
            pool.finish()
        if task.rank == 0:
            training.write_results()


def _training(model: GcnModel, task: Task, graph: Graph, features: RowSource) -> Training:
    settings = training_settings(model)
    return Training(task, graph, features, model.sampler, settings, settings.trainer)

"""The sampler and server roles, which send batches and feature rows to the workers. They do not import PyTorch."""

from __future__ import annotations

from pathlib import Path

from submitter.stage import Task

from ..graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph
from ..graph_settings import GcnModel, GcnTrainSettings
from ..sampler import epoch_sampler
from ..table import Table
from ..table.server import serve_tables
from ..task_helpers import SERVER, WORKER, log, meeting_of
from .checkpoint import EMBEDDINGS_TABLE, Checkpoint
from .sampler_pool import send_batches

FEATURES_TABLE = "features"


def run_sampler(model: GcnModel, task: Task, prepared: Path) -> None:
    sampler = epoch_sampler(Graph.load(prepared / GRAPH_FOLDER), model.sampler)
    log(f"sampler {task.rank} of {task.ranks}; batches per epoch: {sampler.batches_per_epoch:,}")
    sent = send_batches(meeting_of(task), task.rank, sampler, model.sampler, task.slots)
    log(f"sent {sent:,} batches")


def run_server(model: GcnModel, task: Task, prepared: Path) -> None:
    tables = {FEATURES_TABLE: Table.load(prepared / FEATURES_FOLDER, rank=task.rank, ranks=task.ranks)}
    if not tables[FEATURES_TABLE].width:
        graph, settings = Graph.load(prepared / GRAPH_FOLDER), training_settings(model)
        workers = meeting_of(task).roles[WORKER]
        checkpoint = Checkpoint(task.out, graph, model.sampler, settings, settings.trainer, workers)
        tables[EMBEDDINGS_TABLE] = checkpoint.embeddings(model.sampler.shards, rank=task.rank, ranks=task.ranks)
    port = model.layout.port_of(SERVER, task.rank)
    serve_tables(meeting_of(task), tables, task.rank, port=port, threads=task.slots)


def training_settings(model: GcnModel) -> GcnTrainSettings:
    """Return the `train` section, with the one setting that the `sampler` section may override."""
    size = model.sampler.test_batch_size or model.train.test_batch_size
    return model.train.model_copy(update={"test_batch_size": size})

"""The sampler and server roles, which send batches and feature rows to the workers. They do not import PyTorch."""

from __future__ import annotations

from pathlib import Path

from submitter.stage import Task

from ..graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph, Split
from ..graph_settings import GcnModel, SamplingSettings
from ..sampler import EpochSampler
from ..table import Table
from ..table.server import serve_tables
from ..task_helpers import SERVER, log, meeting_of
from .sampler_pool import send_batches

FEATURES_TABLE = "features"


def run_sampler(model: GcnModel, task: Task, prepared: Path) -> None:
    sampler = epoch_sampler(Graph.load(prepared / GRAPH_FOLDER), model.sampler)
    log(f"sampler {task.rank} of {task.ranks}; batches per epoch: {sampler.batches_per_epoch:,}")
    sent = send_batches(meeting_of(task), task.rank, sampler, model.sampler, task.slots)
    log(f"sent {sent:,} batches")


def run_server(model: GcnModel, task: Task, prepared: Path) -> None:
    tables = {FEATURES_TABLE: Table.load(prepared / FEATURES_FOLDER, rank=task.rank, ranks=task.ranks)}
    port = model.layout.port_of(SERVER, task.rank)
    serve_tables(meeting_of(task), tables, task.rank, port=port, threads=task.slots)


def epoch_sampler(graph: Graph, settings: SamplingSettings) -> EpochSampler:
    return EpochSampler(graph.adjacency, graph.nodes_in(Split.TRAIN), settings)

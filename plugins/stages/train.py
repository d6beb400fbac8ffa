"""The `train` stage: feed the stored passes to a trainer."""

from __future__ import annotations

import torch

from submitter.stage import Task

from .checkpoint import Checkpoint
from .definitions import TrainArgs
from .graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph
from .log import log
from .passes import StoredPass
from .results import write_results
from .table import Table
from .trainer import EpochRecord, Pass, Trainer

PROGRESS_LINES = 20


def train(args: TrainArgs, task: Task) -> None:
    torch.set_num_threads(task.slots)
    device = choose_device(task.gpus)
    graph = Graph.load(args.graph / GRAPH_FOLDER)
    # The first pass knows the count. The folder may also hold passes left by a run with more chunks.
    first = StoredPass(args.batches, 0)
    sampling = first.settings
    trainer = Trainer(graph, Table.load(args.graph / FEATURES_FOLDER), sampling, args, device)
    definition = [graph.identity, sampling.model_dump(), args.model_dump(mode="json")]
    checkpoint = Checkpoint(task.out / "checkpoint.npz", trainer, definition)
    checkpoint.resume()

    for index in range(first.pass_count):
        stored = StoredPass(args.batches, index)
        for record in trainer.fit(Pass(stored.epochs, stored.batches, Table.load(args.rows / str(index)))):
            checkpoint.save(if_older_than=args.checkpoint_seconds)
            log_progress(record, sampling.epochs)
        checkpoint.save()
    write_results(task.out, graph, trainer, device=device.type, self_loops=sampling.self_loops)


def choose_device(gpus: int) -> torch.device:
    if gpus and torch.cuda.is_available():
        log(f"training on {torch.cuda.get_device_name()}")
        return torch.device("cuda")
    reason = ": a GPU was granted, but PyTorch finds no CUDA device" if gpus else ""
    log(f"training on the CPU{reason}")
    return torch.device("cpu")


def log_progress(record: EpochRecord, epochs: int) -> None:
    if record.epoch % max(1, epochs // PROGRESS_LINES):
        return
    validation = "" if record.val_accuracy is None else f", validation accuracy {record.val_accuracy:.1%}"
    log(f"epoch {record.epoch}/{epochs}: loss {record.train_loss:.4f}{validation}")

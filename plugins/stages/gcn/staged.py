"""The `train` stage: feed the stored passes to a trainer."""

from __future__ import annotations

from submitter.stage import Task

from ..definitions import TrainArgs
from ..devices import take_device
from ..graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph
from ..passes import StoredPass
from ..table import Table
from .checkpoint import Checkpoint
from .results import log_progress, write_results
from .trainer import Pass, Trainer


def train(args: TrainArgs, task: Task) -> None:
    device = take_device(task)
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

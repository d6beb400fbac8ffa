"""The `train` stage: feed the stored passes to a trainer."""

from __future__ import annotations

from submitter.stage import Task

from ..arguments import TrainArgs
from ..graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph
from ..passes import StoredPass
from ..table import Table
from .trainer import Pass
from .training import Training


def train(args: TrainArgs, task: Task) -> None:
    # The first pass knows the count. The folder may also hold passes left by a run with more chunks.
    first = StoredPass(args.batches, 0)
    graph, features = Graph.load(args.graph / GRAPH_FOLDER), Table.load(args.graph / FEATURES_FOLDER)
    training = Training(task, graph, features, first.settings, args)
    for index in range(first.pass_count):
        stored = StoredPass(args.batches, index)
        training.fit(Pass(stored.epochs, stored.batches, Table.load(args.rows / str(index))))
    training.write_results()

"""Running the graph trainer in a task: resuming, saving checkpoints and writing the results."""

from __future__ import annotations

import time
from dataclasses import astuple
from functools import partial

from submitter.stage import InputError, Task

from ..graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph
from ..graph_settings import SamplingSettings, TrainArgs, TrainingSettings
from ..model_base import load_trainer
from ..sampler import epoch_sampler
from ..stored_passes import StoredPass, pass_folder
from ..table import RowSource, Table
from ..table.client import ServedTable
from ..task_helpers import log
from ..torch_helpers import choose_device
from .checkpoint import EMBEDDINGS_TABLE, Checkpoint, NodeEmbeddings
from .results import log_progress, write_results
from .stored_model import save_model
from .trainer import EpochRecord, Pass, Trainer


class Training:
    """One task's training, wherever its batches come from. All workers hold the same state, so only rank 0 saves it."""

    def __init__(
        self,
        task: Task,
        graph: Graph,
        features: RowSource,
        sampling: SamplingSettings,
        settings: TrainingSettings,
        trainer_reference: str | None = None,
    ) -> None:
        self._task, self._graph, self._sampling, self._settings = task, graph, sampling, settings
        if not epoch_sampler(graph, sampling).example_count:
            raise InputError("the graph has nothing to train on", "Prepare it with labels, and without `like`.")
        self._device = choose_device(task)
        self._checkpoint = Checkpoint(task.out, graph, sampling, settings, trainer_reference, task.ranks)
        self._embeddings = None if features.width else self._open_embeddings(features)
        kind = load_trainer(trainer_reference, Trainer)
        self._trainer = kind(graph, self._embeddings or features, sampling, settings, self._device)
        if saved := self._checkpoint.load():
            self._trainer.restore(saved[0], (EpochRecord(*record) for record in saved[1]))
            log(f"resuming from the checkpoint after epoch {self.epochs_done}")
        self._saved_at = time.monotonic()

    @property
    def epochs_done(self) -> int:
        return len(self._trainer.curve)

    def fit(self, current: Pass) -> None:
        for record in self._trainer.fit(current):
            is_due = time.monotonic() - self._saved_at >= self._settings.checkpoint_seconds
            if self._task.rank == 0 and (is_due or record.epoch == current.epochs.stop):
                curve = [astuple(point) for point in self._trainer.curve]
                self._checkpoint.save(self._trainer.state(), curve, self._embeddings)
                self._saved_at = time.monotonic()
            log_progress(record, self._sampling.epochs, self._trainer.objective)

    def write_results(self) -> None:
        save_model(self._task.out, self._trainer, self._graph, self._checkpoint)
        write_results(self._task.out, self._graph, self._trainer, device=self._device.type)

    def _open_embeddings(self, features: RowSource) -> NodeEmbeddings:
        """Open the table that stands in for a graph's missing features, where those would be."""
        width = self._settings.embedding_width
        log(f"no features: learning an embedding of width {width} for each node")
        if isinstance(features, ServedTable):
            client, name = features.client, EMBEDDINGS_TABLE
            return NodeEmbeddings(
                width, partial(client.pull, name), partial(client.push, name), partial(client.save, name)
            )
        table = self._checkpoint.embeddings()
        return NodeEmbeddings(width, table.pull, table.push, table.save)


def train(args: TrainArgs, task: Task) -> None:
    """Run the `train` stage, which feeds the stored passes to a trainer."""
    # Take the number of passes from the first one. The folder may hold more, left by a run with more chunks.
    first = StoredPass(args.batches, 0)
    graph, features = Graph.load(args.graph / GRAPH_FOLDER), Table.load(args.graph / FEATURES_FOLDER)
    training = Training(task, graph, features, first.settings, args, args.trainer)
    for index in range(first.pass_count):
        stored = StoredPass(args.batches, index)
        training.fit(Pass(stored.epochs, stored.batches, Table.load(pass_folder(args.rows, index))))
    training.write_results()

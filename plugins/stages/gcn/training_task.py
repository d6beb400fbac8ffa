"""Running a GCN's trainer in a task: resuming, saving checkpoints and writing the results."""

from __future__ import annotations

import json
import time
from dataclasses import astuple
from pathlib import Path

from submitter.stage import Task

from ..graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph
from ..graph_settings import SamplingSettings, TrainArgs, TrainingSettings
from ..model_base import load_trainer
from ..storage import load_archive, save_archive
from ..stored_passes import StoredPass
from ..table import RowSource, Table
from ..task_helpers import log
from ..torch_helpers import choose_device
from .results import log_progress, write_results
from .trainer import EpochRecord, Pass, Trainer

KIND = "checkpoint"


class Checkpoint:
    """A trainer's state on disk, from which the next attempt resumes."""

    def __init__(self, path: Path, trainer: Trainer, definition: object) -> None:
        """`definition` holds all that decides the result, as JSON values. A checkpoint with another is ignored."""
        self._path = path
        self._trainer = trainer
        self._definition = json.dumps(definition, sort_keys=True)
        self._saved_at = time.monotonic()

    def resume(self) -> None:
        if not self._path.exists():
            return
        state, facts = load_archive(self._path, KIND)
        if facts["definition"] != self._definition:
            log("starting afresh: the checkpoint was made from other data or settings")
            return
        self._trainer.restore(state, (EpochRecord(*record) for record in facts["curve"]))
        log(f"resuming from the checkpoint after epoch {len(self._trainer.curve)}")

    def save(self, *, if_older_than: float) -> None:
        """Save, unless the last save was under `if_older_than` seconds ago."""
        if time.monotonic() - self._saved_at < if_older_than:
            return
        records = [astuple(record) for record in self._trainer.curve]
        save_archive(self._path, KIND, self._trainer.state(), definition=self._definition, curve=records)
        self._saved_at = time.monotonic()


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
        self._device = choose_device(task)
        self._trainer = load_trainer(trainer_reference, Trainer)(graph, features, sampling, settings, self._device)
        # Defaults are left out, so that a later version with more settings can still resume.
        definition = {
            "graph": graph.identity,
            "sampling": sampling.model_dump(include=set(SamplingSettings.model_fields), exclude_defaults=True),
            "training": settings.model_dump(include=set(TrainingSettings.model_fields), exclude_defaults=True),
            "trainer": trainer_reference,
            "workers": task.ranks,
        }
        self._checkpoint = Checkpoint(task.out / "checkpoint.npz", self._trainer, definition)
        self._checkpoint.resume()

    @property
    def epochs_done(self) -> int:
        return len(self._trainer.curve)

    def fit(self, current: Pass) -> None:
        for record in self._trainer.fit(current):
            if self._task.rank == 0:
                ends_pass = record.epoch == current.epochs.stop
                self._checkpoint.save(if_older_than=0 if ends_pass else self._settings.checkpoint_seconds)
            log_progress(record, self._sampling.epochs)

    def write_results(self) -> None:
        write_results(
            self._task.out, self._graph, self._trainer, device=self._device.type, self_loops=self._sampling.self_loops
        )


def train(args: TrainArgs, task: Task) -> None:
    """Run the `train` stage, which feeds the stored passes to a trainer."""
    # Take the number of passes from the first one. The folder may hold more, left by a run with more chunks.
    first = StoredPass(args.batches, 0)
    graph, features = Graph.load(args.graph / GRAPH_FOLDER), Table.load(args.graph / FEATURES_FOLDER)
    training = Training(task, graph, features, first.settings, args)
    for index in range(first.pass_count):
        stored = StoredPass(args.batches, index)
        training.fit(Pass(stored.epochs, stored.batches, Table.load(args.rows / str(index))))
    training.write_results()

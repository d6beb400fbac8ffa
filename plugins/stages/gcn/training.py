"""A task's training from its checkpoint to its results, whatever supplies the batches."""

from __future__ import annotations

from submitter.stage import Task

from ..devices import take_device
from ..graph import Graph
from ..models import load_trainer
from ..settings import SamplingSettings, TrainingSettings
from ..table import RowSource
from .checkpoint import Checkpoint
from .results import log_progress, write_results
from .trainer import Pass, Trainer


class Training:
    """All workers hold the same state, so the first one saves it."""

    def __init__(
        self,
        task: Task,
        graph: Graph,
        features: RowSource,
        sampling: SamplingSettings,
        settings: TrainingSettings,
        own_trainer: str | None = None,
    ) -> None:
        self._task, self._graph, self._sampling, self._settings = task, graph, sampling, settings
        self._device = take_device(task)
        self._trainer = load_trainer(own_trainer, Trainer)(graph, features, sampling, settings, self._device)
        # Without defaults, so that a later version with a further setting still resumes.
        definition = {
            "graph": graph.identity,
            "sampling": sampling.model_dump(include=set(SamplingSettings.model_fields), exclude_defaults=True),
            "training": settings.model_dump(include=set(TrainingSettings.model_fields), exclude_defaults=True),
            "trainer": own_trainer,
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

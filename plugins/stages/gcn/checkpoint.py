"""A trainer's state on disk, for the next attempt."""

from __future__ import annotations

import json
import time
from dataclasses import astuple
from pathlib import Path

from ..log import log
from ..storage import load_archive, save_archive
from .trainer import EpochRecord, Trainer

KIND = "checkpoint"


class Checkpoint:
    def __init__(self, path: Path, trainer: Trainer, definition: object) -> None:
        """`definition` is whatever decides the result, as JSON values. Another's state is not resumed."""
        self._path = path
        self._trainer = trainer
        self._definition = json.dumps(definition, sort_keys=True)
        self._saved_epochs = 0
        self._saved_at = time.monotonic()

    def resume(self) -> None:
        if not self._path.exists():
            return
        state, facts = load_archive(self._path, KIND)
        if facts["definition"] != self._definition:
            log("starting afresh: the checkpoint was made from other data or settings")
            return
        self._trainer.restore(state, (EpochRecord(*record) for record in facts["curve"]))
        self._saved_epochs = len(self._trainer.curve)
        log(f"resuming from the checkpoint after epoch {self._saved_epochs}")

    def save(self, *, if_older_than: float = 0) -> None:
        """Save any new epochs, unless the last save was under `if_older_than` seconds ago."""
        curve = self._trainer.curve
        if len(curve) == self._saved_epochs or time.monotonic() - self._saved_at < if_older_than:
            return
        records = [astuple(record) for record in curve]
        save_archive(self._path, KIND, self._trainer.state(), definition=self._definition, curve=records)
        self._saved_epochs, self._saved_at = len(curve), time.monotonic()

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

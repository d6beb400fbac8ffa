"""What a retry resumes from: the trainer's checkpoint, and the table of learned embeddings that goes with it.

Table servers use this too, so it must not import PyTorch.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from ..arrays import Array, Floats
from ..graph import Graph
from ..graph_settings import SamplingSettings, TrainingSettings
from ..model_base import code_digest
from ..storage import load_archive, save_archive
from ..table import Embedding, Table
from ..task_helpers import log

KIND = "checkpoint"
EMBEDDINGS_TABLE = "embeddings"
INITIAL_SCALE = 0.1
ACCUMULATOR = 1e-10
"""Adagrad's start. The loss is a mean, so a row's gradients are tiny, and a larger one would swamp them."""


@dataclass(frozen=True)
class NodeEmbeddings:
    """A table that learns a row for each node, in this process or on servers. It stands in for features."""

    width: int
    pull: Callable[[ArrayLike], Floats]
    push: Callable[[ArrayLike, ArrayLike], None]
    save: Callable[[Path], None]


class Checkpoint:
    """The state of one training on disk. One that was made from other data, settings or code is ignored."""

    def __init__(
        self,
        out: Path,
        graph: Graph,
        sampling: SamplingSettings,
        settings: TrainingSettings,
        trainer: str | None,
        workers: int,
    ) -> None:
        self._path, self._tables, self._settings = out / "checkpoint.npz", out / "checkpoint-embeddings", settings
        self.code = code_digest(settings.network, trainer)
        # Defaults are left out, so that a later version with more settings can still resume.
        self.definition: dict[str, Any] = {
            "graph": graph.identity,
            "sampling": sampling.model_dump(include=set(SamplingSettings.model_fields), exclude_defaults=True),
            "training": settings.model_dump(include=set(TrainingSettings.model_fields), exclude_defaults=True),
            "trainer": trainer,
            "workers": workers,
        }
        self._definition_text = json.dumps(self.definition, sort_keys=True)

    def load(self) -> tuple[dict[str, Array], list[Any]] | None:
        """Return the trainer's state and its learning curve, or None if training starts afresh."""
        if not self._path.exists():
            return None
        state, facts = load_archive(self._path, KIND)
        if facts["definition"] != self._definition_text or facts.get("code", self.code) != self.code:
            log("starting afresh: the checkpoint was made from other data, settings or code")
            return None
        return state, facts["curve"]

    def save(self, state: dict[str, Array], curve: Sequence[object], embeddings: NodeEmbeddings | None) -> None:
        # The table is written first and under its epoch, so that a crash in between leaves the last pair whole.
        table = self._tables / str(len(curve))
        if embeddings:
            embeddings.save(table)
        save_archive(self._path, KIND, state, definition=self._definition_text, code=self.code, curve=curve)
        for older in set(self._tables.glob("*")) - {table}:
            shutil.rmtree(older, ignore_errors=True)  # on NFS, a server that has it open holds it back

    def embeddings(self, shards: int = 1, *, rank: int = 0, ranks: int = 1) -> Table:
        """Return a rank's shards of the embeddings: those of the checkpoint, or else new ones."""
        if saved := self.load():
            return Table.load(self._tables / str(len(saved[1])), rank=rank, ranks=ranks)
        settings = self._settings
        embedding = Embedding(settings.seed, INITIAL_SCALE, "adagrad", settings.embedding_rate, ACCUMULATOR)
        return Table.of_embeddings(embedding, settings.embedding_width, shards, rank=rank, ranks=ranks)

"""The state that every role starts from: the data, the settings and the last complete checkpoint."""

from __future__ import annotations

import dataclasses
import hashlib
import shutil
from pathlib import Path
from typing import Any

from ..storage import MANIFEST, FolderReader, FolderWriter
from ..table import Embedding, Table
from ..table.client import TableClient
from .clicks import Clicks
from .settings import ClickSettings, FeedSettings

EMBEDDINGS, DENSE = "embeddings", "dense"
DENSE_WIDTH = 64
KIND = "checkpoint"
NETWORK_FILE, NETWORK_KIND = "network.npz", "click network"


class TrainingState:
    """Finds the checkpoint to resume from, and saves new ones.

    All roles find the same checkpoint, because no new one is saved until every role has started and taken part in a
    pass.
    """

    def __init__(self, feed: FeedSettings, settings: ClickSettings, prepared: Path, out: Path) -> None:
        self.feed, self.settings = feed, settings
        self.clicks = Clicks.load(prepared)
        self.history: list[dict[str, Any]] = []
        """A record of each finished pass."""
        self._folder = out / "checkpoints"
        # Defaults are left out, so that a later version with more settings can still resume.
        sections = (section.model_dump(mode="json", exclude_defaults=True) for section in (feed, settings))
        self._definition = [self.clicks.identity, *sections]
        for manifest in self._folder.glob(f"*/{MANIFEST}"):
            facts = FolderReader(manifest.parent, KIND).facts
            if facts["definition"] == [*self._definition, _digest(facts["trainer_file"])]:
                self.history = max(self.history, facts["history"], key=len)
        self.resumed_after = len(self.history)

    def tables(self, rank: int = 0, ranks: int = 1) -> dict[str, Table]:
        """Load this server's shards from the checkpoint, or create empty ones."""
        if self.resumed_after:
            saved = self._folder / str(self.resumed_after)
            return {name: Table.load(saved / name, rank=rank, ranks=ranks) for name in (EMBEDDINGS, DENSE)}
        settings = self.settings
        embedding = Embedding(settings.seed, optimiser=settings.optimiser, learning_rate=settings.learning_rate)
        contents = {
            EMBEDDINGS: (embedding, settings.width, settings.shards),
            DENSE: (dataclasses.replace(embedding, scale=0), DENSE_WIDTH, 1),
        }
        return {name: Table.of_embeddings(*content, rank=rank, ranks=ranks) for name, content in contents.items()}

    def save(self, client: TableClient, record: dict[str, Any], trainer_file: str | None) -> None:
        """Save a checkpoint after a pass. No worker may push meanwhile.

        `trainer_file` is the source file of the user's own trainer, if there is one.
        """
        self.history.append(record)
        saved = self._folder / str(len(self.history))
        writer = FolderWriter(saved, KIND)
        for name in (EMBEDDINGS, DENSE):
            client.save(name, saved / name)
        definition = [*self._definition, _digest(trainer_file)]
        writer.finish(definition=definition, trainer_file=trainer_file, history=self.history)
        # Keep the checkpoint that we resumed from. Servers may have it memory-mapped, and NFS would drop its data.
        for folder in set(self._folder.iterdir()) - {saved, self._folder / str(self.resumed_after)}:
            _remove(folder)

    def discard_checkpoints(self) -> None:
        for folder in list(self._folder.iterdir()):
            _remove(folder)
        shutil.rmtree(self._folder, ignore_errors=True)


def _digest(source: str | None) -> str | None:
    """Hash the trainer's source file. An edited trainer may have another network, so it must not resume."""
    if source is None or not Path(source).is_file():
        return None
    return hashlib.sha256(Path(source).read_bytes()).hexdigest()


def _remove(checkpoint: Path) -> None:
    """Remove a checkpoint. The manifest goes first, so that a half-removed checkpoint is never loaded."""
    (checkpoint / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(checkpoint, ignore_errors=True)

"""What every role starts from: the data, the settings and the last complete checkpoint."""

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


class TrainingState:
    """All roles find the same checkpoint, since a new one needs a pass in which each has taken part."""

    def __init__(self, feed: FeedSettings, settings: ClickSettings, prepared: Path, out: Path) -> None:
        self.feed, self.settings = feed, settings
        self.clicks = Clicks.load(prepared)
        self.history: list[dict[str, Any]] = []
        """A record of each finished pass."""
        self._folder = out / "checkpoints"
        # Without defaults, so that a later version with a further setting still resumes.
        sections = (section.model_dump(mode="json", exclude_defaults=True) for section in (feed, settings))
        self._definition = [self.clicks.identity, *sections]
        for manifest in self._folder.glob(f"*/{MANIFEST}"):
            facts = FolderReader(manifest.parent, KIND).facts
            if facts["definition"] == [*self._definition, _digest(facts["trainer_file"])]:
                self.history = max(self.history, facts["history"], key=len)
        self.resumed_after = len(self.history)

    def tables(self, rank: int = 0, ranks: int = 1) -> dict[str, Table]:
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
        """Add a finished pass. Nobody may push meanwhile. `trainer_file` holds the user's own trainer."""
        self.history.append(record)
        saved = self._folder / str(len(self.history))
        writer = FolderWriter(saved, KIND)
        for name in (EMBEDDINGS, DENSE):
            client.save(name, saved / name)
        definition = [*self._definition, _digest(trainer_file)]
        writer.finish(definition=definition, trainer_file=trainer_file, history=self.history)
        # The servers may still have the first one mapped, and NFS would not keep it for them.
        for folder in set(self._folder.iterdir()) - {saved, self._folder / str(self.resumed_after)}:
            _remove(folder)

    def discard_checkpoints(self) -> None:
        for folder in list(self._folder.iterdir()):
            _remove(folder)
        shutil.rmtree(self._folder, ignore_errors=True)


def _digest(source: str | None) -> str | None:
    """An edited trainer may have another network, so it starts afresh."""
    if source is None or not Path(source).is_file():
        return None
    return hashlib.sha256(Path(source).read_bytes()).hexdigest()


def _remove(checkpoint: Path) -> None:
    """The manifest goes first, so that an interrupted removal leaves nothing that counts."""
    (checkpoint / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(checkpoint, ignore_errors=True)

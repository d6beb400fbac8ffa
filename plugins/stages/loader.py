"""The loader, which gives your own training loop sampled batches with their features pulled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import torch

from .gcn.blocks import TensorBatch
from .graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph, Split
from .graph_settings import SamplingSettings
from .sampler import epoch_sampler
from .storage import AnyPath
from .stored_passes import StoredPass, pass_folder
from .table import RowSource, Table

__all__ = ["Loader", "StoredLoader"]


class _PreparedGraph:
    """What a training loop needs to know about the graph in the folder of a `prepare` node."""

    def __init__(self, prepared: AnyPath, features: RowSource | None, device: torch.device | str) -> None:
        self._graph = Graph.load(Path(prepared, GRAPH_FOLDER))
        self._features = Table.load(Path(prepared, FEATURES_FOLDER)) if features is None else features
        self._device = torch.device(device)
        self.num_nodes = self._graph.adjacency.node_count
        self.num_features = self._features.width
        self.classes = self._graph.classes

    def node_ids(self) -> list[str]:
        """Return your own id for each node number."""
        return self._graph.node_ids()


class Loader(_PreparedGraph):
    """Samples batches as you iterate. Each iteration is the next epoch.

    `neighbours` has a number for each hop, where -1 takes all. `features` replaces the prepared table, for example by
    one on servers. Worker `rank` of `workers` gets every `workers`-th batch. `threads` sample ahead of the loop.
    """

    def __init__(
        self,
        prepared: AnyPath,
        neighbours: Sequence[int] = (10, 10),
        batch_size: int = 1000,
        *,
        split: Literal["train", "val", "test"] = "train",
        self_loops: bool = False,
        negatives: int = 1,
        seed: int = 0,
        features: RowSource | None = None,
        device: torch.device | str = "cpu",
        rank: int = 0,
        workers: int = 1,
        threads: int = 1,
    ) -> None:
        if split not in ("train", "val", "test"):
            raise ValueError(f"split must be 'train', 'val' or 'test', not {split!r}")
        if not 0 <= rank < workers:
            raise ValueError(f"with {workers} workers, rank must be from 0 to {workers - 1}, not {rank}")
        if isinstance(neighbours, int) or not neighbours:
            raise ValueError(f"neighbours must list a number for each hop, such as [10, 10], not {neighbours!r}")
        super().__init__(prepared, features, device)
        settings = SamplingSettings(
            neighbours=tuple(neighbours),
            layers=len(neighbours) - 1,
            batch_size=batch_size,
            self_loops=self_loops,
            negatives=negatives,
            seed=seed,
        )
        self._sampler = epoch_sampler(self._graph, settings, Split[split.upper()])
        self._numbers = range(rank, self._sampler.batches_per_epoch, workers)
        self._self_loops, self._threads = self_loops, threads
        self._next_epoch = 0

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[TensorBatch]:
        self._next_epoch += 1
        return self.epoch(self._next_epoch - 1)

    def epoch(self, number: int) -> Iterator[TensorBatch]:
        """Yield the batches of one epoch, counted from 0. They are the same every time."""
        for batch in self._sampler.batches([number], self._numbers, self._threads):
            yield TensorBatch(batch, self._graph, self._features, self._device, self_loops=self._self_loops)


class StoredLoader(_PreparedGraph):
    """Reads the batches and rows that `sample` and `pull` stored. It takes the folders of the three nodes."""

    def __init__(self, graph: AnyPath, batches: AnyPath, rows: AnyPath, *, device: torch.device | str = "cpu") -> None:
        super().__init__(graph, None, device)
        first = StoredPass(Path(batches), 0)
        self._passes = [StoredPass(Path(batches), index) for index in range(first.pass_count)]
        self._rows = Path(rows)
        self.epochs = first.settings.epochs

    def epoch(self, number: int) -> Iterator[TensorBatch]:
        """Yield the batches of one epoch, counted from 0."""
        if not 0 <= number < self.epochs:
            raise IndexError(f"`sample` stored the epochs 0 to {self.epochs - 1}, and not {number}")
        index, stored = next((index, one) for index, one in enumerate(self._passes) if number in one.epochs)
        rows = Table.load(pass_folder(self._rows, index))
        for batch in stored.batches(number):
            yield TensorBatch(batch, self._graph, rows, self._device, self_loops=stored.settings.self_loops)

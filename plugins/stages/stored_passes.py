"""Passes stored as files. A pass is a range of epochs, handled by one chunk.

The `sample` stage stores the batches of a pass, `pull` stores their feature rows, and `train` reads both.
Numbered chunks are the passes of one sampling. A chunk that has an item is a sampling of its own, in one pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from submitter.stage import InputError, Task

from .arrays import Int32s
from .graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph
from .graph_settings import PullArgs, SampleArgs, SamplingSettings
from .sampler import Batch, epoch_sampler
from .storage import MANIFEST, FolderReader, FolderWriter
from .table import MissingKey, Table
from .task_helpers import log

KIND = "pass of batches"


class StoredPass:
    """The batches that one chunk of `sample` wrote."""

    def __init__(self, sample_out: Path, index: int) -> None:
        stored = FolderReader(folder := pass_folder(sample_out, index), KIND)
        self.settings = SamplingSettings.model_validate(stored.facts["settings"])
        self.pass_count: int = stored.facts["passes"]
        if folder == sample_out and self.pass_count > 1:
            remedy = "Name the folder of the whole `sample` node, or run that node again with --redo."
            raise InputError(f"this is only one of {self.pass_count} passes", remedy, file=folder)
        self.epochs = pass_epochs(self.settings.epochs, index, self.pass_count)
        self.nodes = stored["nodes"]
        self._batches_per_epoch: int = stored.facts["batches_per_epoch"]
        self._packed = stored["batches"]
        self._bounds = stored["bounds"]

    def batches(self, epoch: int) -> Iterator[Batch]:
        first = self.epochs.index(epoch) * self._batches_per_epoch
        for index in range(first, first + self._batches_per_epoch):
            yield Batch.unpack(self._packed[self._bounds[index] : self._bounds[index + 1]])


def pass_folder(out: Path, index: int) -> Path:
    """Return the folder of a pass in that of a `sample` or `pull` node. A chunk's folder is its only pass."""
    return out if (out / MANIFEST).exists() else out / str(index)


def pass_epochs(epochs: int, index: int, passes: int) -> range:
    """Return the epochs of pass `index`. Epochs are shared evenly, so with more passes than epochs some get none."""
    return range(epochs * index // passes, epochs * (index + 1) // passes)


def sample_pass(args: SampleArgs, task: Task) -> None:
    """Run one chunk of the `sample` stage."""
    index, passes = _pass_of(task)
    graph = Graph.load(args.graph / GRAPH_FOLDER)
    sampler = epoch_sampler(graph, args)
    epochs = pass_epochs(args.epochs, index, passes)
    touched = np.zeros(graph.adjacency.node_count, bool)
    bounds = [0]

    def packed_batches() -> Iterator[Int32s]:
        for batch in sampler.batches(epochs, threads=task.slots):
            touched[batch.nodes] = True
            packed = batch.pack()
            bounds.append(bounds[-1] + len(packed))
            yield packed

    writer = FolderWriter(task.chunk_out, KIND)
    writer.add_pieces("batches", packed_batches(), np.int32)
    writer.add("bounds", np.array(bounds, np.int64))
    writer.add("nodes", np.flatnonzero(touched).astype(np.int32))
    writer.finish(
        settings=args.model_dump(exclude={"graph"}),
        passes=passes,
        batches_per_epoch=sampler.batches_per_epoch,
    )
    share = f"epochs {epochs.start + 1} to {epochs.stop}" if epochs else "no epochs"
    log(f"pass {index}: {share}, {len(bounds) - 1:,} batches, {touched.sum():,} distinct nodes")


def pull_pass(args: PullArgs, task: Task) -> None:
    """Run one chunk of the `pull` stage."""
    index, _ = _pass_of(task)
    nodes = StoredPass(args.batches, index).nodes
    features = Table.load(args.graph / FEATURES_FOLDER, threads=task.slots)
    try:
        features.save_rows(task.chunk_out, nodes)
    except MissingKey as error:
        remedy = "Give `sample` and `pull` the same `graph`."
        raise InputError(str(error), remedy, file=args.graph / FEATURES_FOLDER) from error
    log(f"pass {index}: pulled {len(nodes):,} of {len(features):,} rows of width {features.width:,}")


def _pass_of(task: Task) -> tuple[int, int]:
    """Return the number of the task's pass, and how many there are."""
    return (task.chunk, task.chunks) if task.item is None else (0, 1)

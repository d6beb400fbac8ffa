"""A sampled batch as PyTorch tensors: its edges in the forms that layers need, its features and its labels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..arrays import Array, Floats, Int32s
from ..graph import Graph
from ..sampler import Batch, Block
from ..table import RowSource


def to_device(array: Array, device: torch.device) -> Tensor:
    """Turn an array into a tensor on `device`. On the CPU, the two share their memory unless it is read-only."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    # A copy from pinned memory does not wait for the GPU, so the next batch is made while this one trains.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class SparseMatrix:
    """A matrix in compressed sparse row (CSR) form: a block's weighted edges, or sparse features."""

    offsets: Tensor
    columns: Tensor
    values: Tensor
    width: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __matmul__(self, dense: Tensor) -> Tensor:
        # `embedding_bag` is a CSR matrix product that has a gradient, and builds no tensor of edges x width.
        return functional.embedding_bag(
            self.columns, dense, self.offsets, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )

    def with_values(self, values: Tensor) -> SparseMatrix:
        return replace(self, values=values)

    def convolve(self, values: Rows, projection: Tensor) -> Tensor:
        """Multiply this matrix, `values` and `projection`, in the order that takes fewer multiplications."""
        inputs, outputs = projection.shape
        saved_multiplications = (len(values) - len(self)) * inputs * outputs
        if isinstance(values, Tensor) and saved_multiplications > len(self.columns) * (inputs - outputs):
            return (self @ values) @ projection
        return self @ (values @ projection)

    def to_dense(self) -> Tensor:
        dense = self.values.new_zeros(len(self), self.width)
        dense[torch.repeat_interleave(self.offsets.diff(), output_size=len(self.columns)), self.columns] = self.values
        return dense


Rows: TypeAlias = Tensor | SparseMatrix
"""A row of values for each node. Both kinds have `@` and `to_dense`."""


def pull_rows(source: RowSource, nodes: Int32s, device: torch.device) -> Rows:
    """Pull the nodes' features. Those of a sparse table stay sparse."""
    if not getattr(source, "sparse", False):
        return to_device(source.pull(nodes), device)
    rows = source.pull_sparse(nodes)  # type: ignore[attr-defined]
    offsets, columns, values = (to_device(part, device) for part in (rows.offsets, rows.columns, rows.values))
    return SparseMatrix(offsets, columns.long(), values, rows.width)


class TensorBlock:
    """The edges that one layer works on. Nodes are numbered within the block, and its targets come first."""

    def __init__(self, block: Block, nodes: Int32s, graph: Graph, device: torch.device, *, self_loops: bool) -> None:
        """`nodes` holds the graph's number for each of the block's sources."""
        self._block, self._nodes, self._graph, self._device, self._self_loops = block, nodes, graph, device, self_loops
        self._counts = np.diff(block.offsets)
        self.target_count = block.target_count
        self.source_count = len(nodes)

    @cached_property
    def edge_index(self) -> Tensor:
        """The sources and the targets as two rows, as PyTorch Geometric's layers take them."""
        targets = np.repeat(np.arange(self.target_count), self._counts)
        return to_device(np.stack([self._block.sources, targets]), self._device)

    @cached_property
    def mean(self) -> SparseMatrix:
        """The matrix that averages each target's neighbours."""
        return self._matrix(np.repeat(1 / np.maximum(self._counts, 1).astype(np.float32), self._counts))

    @cached_property
    def normalised(self) -> SparseMatrix:
        """The matrix of a GCN.

        The weight of u -> v is 1 / sqrt(d(u) d(v)), divided by the share of v's neighbours that was drawn. A sampled
        block is then an unbiased estimate of the whole normalised adjacency matrix.
        """
        degrees = self._graph.adjacency.degrees(self._nodes).astype(np.float32)
        norms = 1 / np.sqrt(np.maximum(degrees + self._self_loops, 1))
        targets = slice(self.target_count)
        drawn = np.maximum(self._counts - self._self_loops, 1).astype(np.float32)
        weights = np.repeat(norms[targets] * degrees[targets] / drawn, self._counts) * norms[self._block.sources]
        if self._self_loops:
            weights[self._block.offsets[:-1]] = norms[targets] ** 2
        return self._matrix(weights)

    def with_self_loops(self) -> TensorBlock:
        """Return this block with each target among its own neighbours."""
        if self._self_loops:
            return self
        offsets, numbers = self._block.offsets, np.arange(self.target_count + 1, dtype=np.int32)
        block = Block(offsets + numbers, np.insert(self._block.sources, offsets[:-1], numbers[:-1]))
        return TensorBlock(block, self._nodes, self._graph, self._device, self_loops=True)

    def _matrix(self, weights: Floats) -> SparseMatrix:
        offsets, sources, values = (
            to_device(part, self._device) for part in (self._block.offsets, self._block.sources, weights)
        )
        return SparseMatrix(offsets, sources, values, self.source_count)


def tensor_blocks(batch: Batch, graph: Graph, device: torch.device, *, self_loops: bool) -> list[TensorBlock]:
    source_counts = [len(batch.nodes), *(block.target_count for block in batch.blocks[:-1])]
    return [
        TensorBlock(block, batch.nodes[:count], graph, device, self_loops=self_loops)
        for block, count in zip(batch.blocks, source_counts, strict=True)
    ]


class TensorBatch:
    """A mini-batch with its features pulled. The names are those of PyTorch Geometric's batches.

    The first `batch_size` nodes are the seeds. `blocks` has the edges for each layer, from the first to the last.
    """

    def __init__(self, batch: Batch, graph: Graph, rows: RowSource, device: torch.device, *, self_loops: bool) -> None:
        self._batch, self._graph, self._device = batch, graph, device
        self._source, self._self_loops = rows, self_loops
        self.batch_size, self.num_nodes = len(batch.seeds), len(batch.nodes)
        self.blocks = tensor_blocks(batch, graph, device, self_loops=self_loops)
        self.rows = pull_rows(rows, batch.nodes, device)

    def to(self, device: torch.device | str) -> TensorBatch:
        """Return this batch on `device`. That pulls its rows again, which the loader's own `device` avoids."""
        if torch.device(device) == self._device:
            return self
        return TensorBatch(self._batch, self._graph, self._source, torch.device(device), self_loops=self._self_loops)

    @cached_property
    def x(self) -> Tensor:
        """The features of all nodes, as dense rows."""
        return self.rows.to_dense()

    @cached_property
    def n_id(self) -> Tensor:
        """The graph's number for each node."""
        return to_device(self._batch.nodes, self._device).long()

    @cached_property
    def edge_index(self) -> Tensor:
        """One set of edges for all layers. Each node has the neighbours of the hop that first reached it."""
        hops, starts = [], [*(block.target_count for block in self.blocks[1:]), 0]
        for block, sampled, start in zip(self.blocks, self._batch.blocks, starts, strict=True):
            hops.append(block.edge_index[:, int(sampled.offsets[start]) :])
        return torch.cat(hops[::-1], dim=1)

    @cached_property
    def edge_label_index(self) -> Tensor | None:
        """For link prediction, the two ends of each pair to predict, as two rows."""
        pairs = self._batch.pairs
        return None if pairs is None else to_device(pairs[:, :2].T.astype(np.int64), self._device)

    @cached_property
    def y(self) -> Tensor:
        """The labels of the seeds, or for link prediction of the pairs. Classes are integers, and the rest floats."""
        pairs = self._batch.pairs
        labels = self._graph.labels[self._batch.seeds] if pairs is None else pairs[:, 2]
        return label_tensor(labels, self._graph, self._device)


def label_tensor(labels: Array, graph: Graph, device: torch.device) -> Tensor:
    """Convert labels to the type that the task's loss takes."""
    return to_device(labels.astype(np.int64 if graph.task == "classify" else np.float32), device)

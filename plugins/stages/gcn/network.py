"""Kipf and Welling's graph convolutional network, computed on sampled blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numba import types
from torch import Tensor, nn
from torch.nn import functional

from ..arrays import Floats
from ..graph import Adjacency
from ..kernels import GOLDEN_GAMMA, derive_key, kernel, mix
from ..sampler import Batch

_DRAW_STEPS = 1 << 16
_WORDS_AT_A_TIME = 512


@dataclass(frozen=True)
class WeightedBlock:
    """A block as a sparse matrix in CSR form."""

    offsets: Tensor
    sources: Tensor
    weights: Tensor

    @property
    def target_count(self) -> int:
        return len(self.offsets) - 1

    def targets(self, start: int, stop: int) -> WeightedBlock:
        """Return the part of the block for the targets from `start` to `stop`."""
        offsets = self.offsets[start : stop + 1]
        edges = slice(int(offsets[0]), int(offsets[-1]))
        return WeightedBlock(offsets - edges.start, self.sources[edges], self.weights[edges])

    def convolve(self, values: Tensor, projection: Tensor) -> Tensor:
        """Multiply this matrix, `values` and `projection`, in the order that takes fewer multiplications."""
        inputs, outputs = projection.shape
        saved_multiplications = (len(values) - self.target_count) * inputs * outputs
        if saved_multiplications > len(self.sources) * (inputs - outputs):
            return self.aggregate(values) @ projection
        return self.aggregate(values @ projection)

    def aggregate(self, values: Tensor) -> Tensor:
        """Multiply this matrix by `values`."""
        # `embedding_bag` is a CSR matrix product that has a gradient, and builds no tensor of edges x width.
        return functional.embedding_bag(
            self.sources.to(values.device),
            values,
            self.offsets.to(values.device),
            mode="sum",
            per_sample_weights=self.weights.to(values.device),
            include_last_offset=True,
        )


def weigh(batch: Batch, adjacency: Adjacency, *, self_loops: bool) -> list[WeightedBlock]:
    """Give each edge of a batch its weight.

    The weight of u -> v is 1 / sqrt(d(u) d(v)), divided by the share of v's neighbours that was drawn. A sampled block
    is then an unbiased estimate of the whole normalised adjacency matrix.
    """
    degrees = adjacency.degrees(batch.nodes).astype(np.float32)
    norms = 1 / np.sqrt(np.maximum(degrees + self_loops, 1))
    weighted = []
    for block in batch.blocks:
        targets = slice(block.target_count)
        counts = np.diff(block.offsets)
        drawn = np.maximum(counts - self_loops, 1).astype(np.float32)
        weights = np.repeat(norms[targets] * degrees[targets] / drawn, counts) * norms[block.sources]
        if self_loops:
            weights[block.offsets[:-1]] = norms[targets] ** 2
        weighted.append(WeightedBlock(*map(torch.tensor, (block.offsets, block.sources, weights))))
    return weighted


class GCN(nn.Module):
    """A graph convolutional network. `forward` is for training, and `infer` for evaluation."""

    def __init__(self, widths: Sequence[int], dropout: float, generator: torch.Generator) -> None:
        """`widths` lists the size of each layer, from the number of features to the number of classes."""
        super().__init__()
        self.dropout = dropout
        self.weights = nn.ParameterList(
            nn.init.xavier_uniform_(torch.empty(shape), generator=generator) for shape in pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths[1:])

    def forward(self, blocks: Sequence[WeightedBlock], values: Tensor, dropout_key: int) -> Tensor:
        """Compute the seeds' logits for training. Dropout may change `values` in place."""
        for layer, block in enumerate(blocks):
            if self.dropout:
                values = drop(values, self.dropout, derive_key(dropout_key, layer))
            values = self._activate(layer, block.convolve(values, self.weights[layer] / (1 - self.dropout)))
        return values

    @torch.no_grad()
    def infer(
        self, blocks: Sequence[WeightedBlock], features: Callable[[slice], Tensor], nodes: int, step: int
    ) -> Tensor:
        """Compute the seeds' logits, one layer at a time and `step` nodes at a time.

        That computes each hidden state once. Expanding each batch of seeds through all hops would instead visit most of
        a power-law graph for every batch.
        """
        pieces: Iterable[Tensor] = (features(slice(start, start + step)) for start in range(0, nodes, step))
        for layer, block in enumerate(blocks):
            projected = torch.cat([piece @ self.weights[layer] for piece in pieces])
            pieces = [
                self._activate(layer, block.targets(start, start + step).aggregate(projected))
                for start in range(0, block.target_count, step)
            ]
        return torch.cat(list(pieces))

    def _activate(self, layer: int, convolved: Tensor) -> Tensor:
        values: Tensor = convolved + self.biases[layer]
        return values if layer == len(self.weights) - 1 else values.relu()


def drop(values: Tensor, rate: float, key: int) -> Tensor:
    """Apply dropout: zero each value with the probability `rate`, without rescaling.

    The result depends only on `key`, so a checkpoint needs no generator state. Values that need no gradient may be
    changed in place.
    """
    if not values.is_cpu:
        generator = torch.Generator(values.device).manual_seed(key)
        return values * torch.empty_like(values).uniform_(generator=generator).ge_(rate)
    if values.requires_grad:
        return values * drop(torch.ones(values.shape), rate, key)
    # On the CPU, PyTorch's generator would take longer than the rest of a step.
    values = values.contiguous()
    _zero_some(values.numpy().reshape(-1), np.uint16(rate * _DRAW_STEPS), np.uint64(key))
    return values


@kernel(types.float32[::1], types.uint16, types.uint64)
def _zero_some(values: Floats, threshold: np.uint16, counter: np.uint64) -> None:
    """Zero each value whose 16-bit random draw is below `threshold`. The inner loops are simple enough to vectorise."""
    words = np.empty(_WORDS_AT_A_TIME, np.uint64)
    draws = words.view(np.uint16)
    for start in range(0, len(values), len(draws)):
        for index in range(len(words)):
            counter += GOLDEN_GAMMA
            words[index] = mix(counter)
        piece = values[start : start + len(draws)]
        for index in range(len(piece)):
            piece[index] *= np.float32(draws[index] >= threshold)

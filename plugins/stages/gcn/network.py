"""Networks that are computed layer by layer on sampled blocks: their base class, and GCN, GraphSAGE and GAT."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..kernels import derive_key
from .blocks import Rows, TensorBlock
from .dropout import drop

ATTENTION_SLOPE = 0.2


class Network(nn.Module):
    """A network with a layer for each hop. A subclass implements `layer`.

    Such a network is evaluated one layer at a time, so each hidden state is computed once. Expanding each batch of
    nodes through all hops would instead visit most of a power-law graph for every batch.
    """

    def layer(self, index: int, block: TensorBlock, values: Tensor) -> Tensor:
        """Map a row for each of the block's sources to a row for each of its targets, with any activation."""
        raise NotImplementedError

    def forward(self, blocks: Sequence[TensorBlock], values: Rows) -> Tensor:
        """Compute the seeds' outputs from the features of a batch's nodes."""
        hidden = values.to_dense()
        for index, block in enumerate(blocks):
            hidden = self.layer(index, block, hidden)
        return hidden

    def project(self, index: int, values: Rows) -> Tensor:
        """Do the part of a layer that needs no neighbours. Evaluation keeps the result for every node."""
        return values.to_dense()

    def combine(self, index: int, block: TensorBlock, projected: Tensor) -> Tensor:
        """Do the rest of a layer, on the results of `project`."""
        return self.layer(index, block, projected)


class BuiltInNetwork(Network):
    """What the built-in networks share. A layer is dropout, a projection, a sum over neighbours, a bias and a ReLU."""

    projections = 1
    """How many matrices a layer has. They are stored side by side."""

    def __init__(self, widths: Sequence[int], dropout: float, generator: torch.Generator) -> None:
        """`widths` lists the size of each layer, from the number of features to the number of outputs."""
        super().__init__()
        self.dropout = dropout
        self.weights = _glorot(((rows, columns * self.projections) for rows, columns in pairwise(widths)), generator)
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths[1:])

    def forward(self, blocks: Sequence[TensorBlock], values: Rows, dropout_key: int = 0) -> Tensor:
        """Compute the seeds' outputs. Dropout depends on the key alone, and may change `values` in place."""
        rate = self.dropout if self.training else 0
        for index, block in enumerate(blocks):
            key = derive_key(dropout_key, index)
            if rate and isinstance(values, Tensor):
                values = drop(values, rate, key)
            elif rate and not isinstance(values, Tensor):
                values = values.with_values(drop(values.values, rate, key))
            values = self._activate(index, self._convolve(index, block, values, self.weights[index] / (1 - rate), key))
        return values.to_dense()

    def project(self, index: int, values: Rows) -> Tensor:
        weights: Tensor = self.weights[index]
        return values @ weights

    def combine(self, index: int, block: TensorBlock, projected: Tensor) -> Tensor:
        return self._activate(index, self._aggregate(index, block, projected))

    def _aggregate(self, index: int, block: TensorBlock, projected: Tensor) -> Tensor:
        raise NotImplementedError

    def _convolve(self, index: int, block: TensorBlock, values: Rows, weights: Tensor, dropout_key: int) -> Tensor:
        """Project and aggregate for training. A batch has few targets, so it often pays to aggregate first."""
        raise NotImplementedError

    def _activate(self, index: int, convolved: Tensor) -> Tensor:
        values: Tensor = convolved + self.biases[index]
        return values if index == len(self.weights) - 1 else values.relu_()


class GCN(BuiltInNetwork):
    """Kipf and Welling's graph convolutional network."""

    def _aggregate(self, index: int, block: TensorBlock, projected: Tensor) -> Tensor:
        return block.normalised @ projected

    def _convolve(self, index: int, block: TensorBlock, values: Rows, weights: Tensor, dropout_key: int) -> Tensor:
        return block.normalised.convolve(values, weights)


class GraphSAGE(BuiltInNetwork):
    """Hamilton, Ying and Leskovec's GraphSAGE: one matrix for the neighbours' mean, and one for the node itself."""

    projections = 2

    def _aggregate(self, index: int, block: TensorBlock, projected: Tensor) -> Tensor:
        neighbours, own = projected.chunk(2, dim=1)
        return block.mean @ neighbours.contiguous() + own[: block.target_count]

    def _convolve(self, index: int, block: TensorBlock, values: Rows, weights: Tensor, dropout_key: int) -> Tensor:
        if not isinstance(values, Tensor):
            return self._aggregate(index, block, values @ weights)
        for_neighbours, for_itself = weights.chunk(2, dim=1)
        return block.mean.convolve(values, for_neighbours).addmm(values[: block.target_count], for_itself)


class GAT(BuiltInNetwork):
    """Veličković and others' graph attention network. Each node attends to its neighbours and to itself.

    The heads of a hidden layer share its units. The last layer has one head.
    """

    def __init__(self, widths: Sequence[int], dropout: float, generator: torch.Generator, heads: int) -> None:
        super().__init__(widths, dropout, generator)
        shapes = [*((heads, width // heads) for width in widths[1:-1]), (1, widths[-1])]
        self.source_attention, self.target_attention = _glorot(shapes, generator), _glorot(shapes, generator)

    def _convolve(self, index: int, block: TensorBlock, values: Rows, weights: Tensor, dropout_key: int) -> Tensor:
        return self._aggregate(index, block, values @ weights, derive_key(dropout_key, 1))

    def _aggregate(self, index: int, block: TensorBlock, projected: Tensor, dropout_key: int = 0) -> Tensor:
        block = block.with_self_loops()
        sources, targets = block.edge_index
        by_head = projected.view(len(projected), *self.source_attention[index].shape)
        as_source = (by_head * self.source_attention[index]).sum(dim=2)
        as_target = (by_head[: block.target_count] * self.target_attention[index]).sum(dim=2)
        scores = as_source.index_select(0, sources) + as_target.index_select(0, targets)
        attention = _softmax_by_target(functional.leaky_relu(scores, ATTENTION_SLOPE), targets, block.target_count)
        if self.training and self.dropout:
            attention = drop(attention, self.dropout, dropout_key) / (1 - self.dropout)
        heads = zip(attention.T.contiguous(), by_head.transpose(0, 1).contiguous(), strict=True)
        return torch.cat([block.mean.with_values(weights) @ values for weights, values in heads], dim=1)


def _softmax_by_target(scores: Tensor, targets: Tensor, target_count: int) -> Tensor:
    """Normalise the scores of each target's edges, separately for each head."""
    zeros, index = scores.new_zeros(target_count, scores.shape[1]), targets[:, None].expand_as(scores)
    highest = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    powers = (scores - highest.index_select(0, targets)).exp()
    return powers / zeros.index_add(0, targets, powers).index_select(0, targets)


def _glorot(shapes: Iterable[tuple[int, int]], generator: torch.Generator) -> nn.ParameterList:
    return nn.ParameterList(nn.init.xavier_uniform_(torch.empty(shape), generator=generator) for shape in shapes)

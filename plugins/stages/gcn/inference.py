"""Applying a network to chosen nodes, with all their neighbours and without dropout."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from inspect import ismethod

import numpy as np
import torch
from torch import Tensor, nn

from ..arrays import Int32s
from ..graph import Graph
from ..graph_settings import ALL_NEIGHBOURS, SamplingSettings, TrainingSettings
from ..sampler import NeighbourSampler
from ..table import RowSource
from .blocks import TensorBatch, pull_rows, tensor_blocks
from .network import Network

WHOLE_GRAPH_VALUES = 1 << 28
"""A plain network gets the whole graph at once if a row for each node and edge takes no more than this, or 1 GB."""


class Inference:
    """Computes outputs for fixed nodes, as often as needed. Results are on the CPU."""

    def __init__(
        self, graph: Graph, nodes: Int32s, sampling: SamplingSettings, settings: TrainingSettings, device: torch.device
    ) -> None:
        self._graph, self._nodes, self._settings, self._device = graph, nodes, settings, device
        self._hops, self._self_loops = sampling.hops, sampling.self_loops
        self._one_hop = NeighbourSampler(graph.adjacency, [ALL_NEIGHBOURS], self_loops=self._self_loops)
        self._reached = [nodes]
        """The nodes within 0, 1, 2, ... hops."""

    @torch.no_grad()
    def outputs(self, model: nn.Module, features: RowSource, *, hidden: bool = False) -> Tensor:
        """Return a row for each node. With `hidden`, that is the input of the last layer, where there is one."""
        model.eval()
        if isinstance(model, Network):
            return self._layer_by_layer(model, features, max(1, self._hops - hidden))
        encode = getattr(model, "encode", None)
        return self._all_layers_at_once(encode if hidden and ismethod(encode) else model, features)

    def _layer_by_layer(self, model: Network, features: RowSource, layers: int) -> Tensor:
        def next_rows(index: int, targets: Int32s, projected: Tensor) -> Tensor:
            batch = self._one_hop.sample(targets)
            (block,) = tensor_blocks(batch, self._graph, self._device, self_loops=self._self_loops)
            rows = projected.index_select(0, torch.from_numpy(batch.nodes)).to(self._device)
            combined = model.combine(index, block, rows)
            return combined if index == layers - 1 else model.project(index + 1, combined)

        inputs = self._pieces(self._within(layers))
        kept = self._by_node((nodes, model.project(0, pull_rows(features, nodes, self._device))) for nodes in inputs)
        for index in range(layers - 1):
            targets = self._pieces(self._within(layers - 1 - index))
            kept = self._by_node((nodes, next_rows(index, nodes, kept)) for nodes in targets)
        return torch.cat([next_rows(layers - 1, nodes, kept).cpu() for nodes in self._pieces(self._nodes)])

    def _all_layers_at_once(self, forward: Callable[[Tensor, Tensor], Tensor], features: RowSource) -> Tensor:
        adjacency = self._graph.adjacency

        def apply(sampler: NeighbourSampler, seeds: Int32s) -> Tensor:
            batch = TensorBatch(sampler.sample(seeds), self._graph, features, self._device, self_loops=self._self_loops)
            return forward(batch.x, batch.edge_index)[: len(seeds)].reshape(len(seeds), -1).cpu()

        width = max(features.width, self._settings.hidden)
        if (adjacency.node_count + len(adjacency.sources)) * width <= WHOLE_GRAPH_VALUES:
            return apply(self._one_hop, np.arange(adjacency.node_count, dtype=np.int32))[torch.tensor(self._nodes)]
        all_hops = NeighbourSampler(adjacency, [ALL_NEIGHBOURS] * self._hops, self_loops=self._self_loops)
        return torch.cat([apply(all_hops, seeds) for seeds in self._pieces(self._nodes)])

    def _within(self, hops: int) -> Int32s:
        """Return the nodes within `hops` hops, in rising order, in which their features are read fastest."""
        while len(self._reached) <= hops:
            is_reached = np.zeros(self._graph.adjacency.node_count, bool)
            for nodes in self._pieces(self._reached[-1]):
                is_reached[self._one_hop.sample(nodes).nodes] = True
            self._reached.append(np.flatnonzero(is_reached).astype(np.int32))
        return self._reached[hops]

    def _by_node(self, pieces: Iterator[tuple[Int32s, Tensor]]) -> Tensor:
        """Collect rows under their nodes' numbers. The system gives no memory to rows that are never written."""
        kept = torch.empty(0)
        for nodes, rows in pieces:
            kept = kept if len(kept) else torch.empty(self._graph.adjacency.node_count, rows.shape[1])
            kept.index_copy_(0, torch.tensor(nodes, dtype=torch.int64), rows.cpu())
        return kept

    def _pieces(self, nodes: Int32s) -> list[Int32s]:
        size = self._settings.test_batch_size
        return [nodes[start : start + size] for start in range(0, len(nodes), size)]

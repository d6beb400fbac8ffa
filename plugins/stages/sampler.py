"""Mini-batches, and drawing them by uniform sampling of in-neighbours without replacement."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numba import types

from .arrays import Int32s, Int64s
from .graph import Adjacency, Graph, Links, Split
from .graph_settings import ALL_NEIGHBOURS, SamplingSettings
from .kernels import GOLDEN_GAMMA, ahead, below, derive_key, kernel, mix, prefetch, readonly

UNSEEN = -1
MAX_BLOCK_EDGES = 2**31 - 1
SHUFFLE_STREAM, NEIGHBOUR_STREAM, NEGATIVE_STREAM = 1, 2, 5
MIN_LINK_BATCHES = 4
"""A batch's edges are hidden from its neighbourhoods. If it had all edges, the network would see no graph."""


@dataclass(frozen=True)
class Block:
    """The sampled edges of one hop.

    The neighbours of target `t` are `sources[offsets[t]:offsets[t + 1]]`. A self-loop comes first. Targets and sources
    are local ids, which are positions in `Batch.nodes`.
    """

    offsets: Int32s
    sources: Int32s

    @property
    def target_count(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class Batch:
    """A mini-batch: the seed nodes to train on, and their sampled neighbourhood.

    `nodes` begins with the seeds. Each block's targets are a prefix of `nodes`, and the last block's targets are the
    seeds.
    """

    nodes: Int32s
    blocks: tuple[Block, ...]
    pairs: Int32s | None = None
    """For link prediction, a row for each pair of seeds: their local ids, and 1 if they are linked or else 0."""

    @property
    def seeds(self) -> Int32s:
        return self.nodes[: self.blocks[-1].target_count]

    @property
    def example_count(self) -> int:
        """The number of training nodes or training edges."""
        return len(self.seeds) if self.pairs is None else int(self.pairs[:, 2].sum())

    @property
    def edge_count(self) -> int:
        return sum(len(block.sources) for block in self.blocks)

    def pack(self) -> Int32s:
        """Flatten the batch for a file or a socket: the number of arrays, their lengths, and then the arrays."""
        parts = [self.nodes, *(part for block in self.blocks for part in (block.offsets, block.sources))]
        parts += [] if self.pairs is None else [self.pairs.ravel()]
        return np.concatenate([np.array([len(parts), *map(len, parts)], np.int32), *parts])

    @classmethod
    def unpack(cls, packed: Int32s) -> Batch:
        """Rebuild a batch from the result of `pack`, without copying."""
        header_length = 1 + int(packed[0])
        nodes, *parts = np.split(packed[header_length:], np.cumsum(packed[1 : header_length - 1]))
        pairs = parts.pop().reshape(-1, 3) if len(parts) % 2 else None
        return cls(nodes, tuple(map(Block, parts[::2], parts[1::2])), pairs)


class NeighbourSampler:
    """Samples the neighbourhood of given seed nodes. Several threads may share one."""

    def __init__(self, adjacency: Adjacency, fanouts: Sequence[int], *, self_loops: bool) -> None:
        self._adjacency = adjacency
        self._fanouts = [adjacency.node_count if fanout == ALL_NEIGHBOURS else fanout for fanout in fanouts]
        self._self_loops = self_loops
        self._scratch = threading.local()

    def sample(self, seeds: Int32s, key: int = 0, hidden: Int32s | None = None) -> Batch:
        """Sample the batch around `seeds`, which must be distinct. The same `key` gives the same batch.

        `hidden` holds pairs of seeds. The edges between them are left out, in both directions.
        """
        graph = self._adjacency
        nodes = np.ascontiguousarray(seeds, np.int32)
        if len(nodes) and not 0 <= nodes.min() <= nodes.max() < graph.node_count:
            raise IndexError(f"seeds must be nodes from 0 to {graph.node_count - 1}")
        # The array is removed from the thread's storage while in use, so that an exception cannot leave stale ids.
        local_ids = vars(self._scratch).pop("local_ids", None)
        if local_ids is None:
            local_ids = np.full(graph.node_count, UNSEEN, np.int32)
        local_ids[nodes] = np.arange(len(nodes), dtype=np.int32)
        hidden_keys = None if hidden is None else _edge_keys(hidden)
        blocks = []
        for hop, fanout in enumerate(self._fanouts):
            hop_key = np.uint64(derive_key(key, hop))
            offsets, edges = _choose_edges(graph.offsets, nodes, fanout, self._self_loops, hop_key)
            sources = _gather_sources(graph.sources, edges, nodes)
            if hidden_keys is not None:
                sources = _remove_edges(offsets, sources, nodes, len(seeds), hidden_keys)
            nodes = _relabel(sources, nodes, local_ids)
            blocks.append(Block(offsets, sources))
        _reset_local_ids(nodes, local_ids)
        self._scratch.local_ids = local_ids
        return Batch(nodes, tuple(reversed(blocks)))


class EpochSampler:
    """Draws the training batches. Each depends only on the seed, the epoch and the batch number."""

    def __init__(self, adjacency: Adjacency, seeds: Int32s, settings: SamplingSettings) -> None:
        self._sampler = NeighbourSampler(adjacency, settings.fanouts, self_loops=settings.self_loops)
        self._seeds = seeds
        self._settings = settings
        self.example_count = len(seeds)
        self.batch_size = settings.batch_size

    @property
    def batches_per_epoch(self) -> int:
        return -(-self.example_count // self.batch_size)

    def batches(self, epochs: Iterable[int], numbers: Sequence[int] | None = None, threads: int = 1) -> Iterator[Batch]:
        """Yield the batches of `epochs` in order. `numbers` selects only some batches of each epoch."""
        draws = self._draws(epochs, range(self.batches_per_epoch) if numbers is None else numbers)
        if threads == 1:
            yield from (self._sample(*draw) for draw in draws)
            return
        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[Batch]] = deque()
            for draw in draws:
                pending.append(pool.submit(self._sample, *draw))
                if len(pending) > 2 * threads:  # a slow consumer holds the threads back
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _sample(self, examples: Int32s, key: int) -> Batch:
        return self._sampler.sample(examples, key)

    def _draws(self, epochs: Iterable[int], numbers: Sequence[int]) -> Iterator[tuple[Int32s, int]]:
        seed, size = self._settings.seed, self.batch_size
        for epoch in epochs:
            order = _shuffled(self._seeds, np.uint64(derive_key(seed, SHUFFLE_STREAM, epoch)))
            for number in numbers:
                seeds = order[number * size : (number + 1) * size]
                yield seeds, derive_key(seed, NEIGHBOUR_STREAM, epoch, number)


class LinkSampler(EpochSampler):
    """Draws batches of edges to predict, each with negative examples. Its seeds are the ends of both."""

    def __init__(self, adjacency: Adjacency, links: Links, settings: SamplingSettings) -> None:
        super().__init__(adjacency, np.arange(len(links.present), dtype=np.int32), settings)
        self.batch_size = max(1, min(self.batch_size, -(-self.example_count // MIN_LINK_BATCHES)))
        self._links, self._node_count = links, adjacency.node_count

    def _sample(self, examples: Int32s, key: int) -> Batch:
        present = self._links.present[examples]
        if len(self._links.absent):
            absent = self._links.absent[examples[examples < len(self._links.absent)]]
        else:
            count, stream = len(examples) * self._settings.negatives, np.uint64(derive_key(key, NEGATIVE_STREAM, 0))
            absent = _random_pairs(count, self._node_count, stream)
        seeds, ends = np.unique(np.concatenate([present, absent]), return_inverse=True)
        linked = np.arange(len(present) + len(absent)) < len(present)
        pairs = np.column_stack([ends.reshape(-1, 2), linked]).astype(np.int32)
        return replace(self._sampler.sample(seeds, key, hidden=present), pairs=pairs)


def epoch_sampler(graph: Graph, settings: SamplingSettings, split: Split = Split.TRAIN) -> EpochSampler:
    """Return the sampler that suits the graph's task."""
    if graph.task == "link":
        return LinkSampler(graph.adjacency, graph.links[split], settings)
    return EpochSampler(graph.adjacency, graph.nodes_in(split), settings)


def _edge_keys(pairs: Int32s) -> Int64s:
    """Return a sorted number for each pair and for its reverse."""
    first, second = pairs.astype(np.int64).T
    return np.sort(np.concatenate([first << 32 | second, second << 32 | first]))


@kernel(types.int64, types.int64, types.uint64)
def _random_pairs(count: int, node_count: int, counter: np.uint64) -> Int32s:
    """Draw pairs of two different nodes. In a sparse graph, hardly any of them is an edge."""
    pairs = np.empty((count, 2), np.int32)
    for pair in pairs:
        counter += GOLDEN_GAMMA
        pair[0] = below(mix(counter), node_count)
        counter += GOLDEN_GAMMA
        pair[1] = (pair[0] + 1 + below(mix(counter), node_count - 1)) % node_count
    return pairs


@kernel(types.int32[::1], types.int32[::1], readonly(types.int32), types.int64, readonly(types.int64))
def _remove_edges(offsets: Int32s, sources: Int32s, targets: Int32s, seed_count: int, keys: Int64s) -> Int32s:
    """Remove the edges with these `_edge_keys` from a block, in place. Only the seeds have such edges."""
    kept = start = 0
    for target, node in enumerate(targets):
        for source in sources[start : offsets[target + 1]]:
            key = np.int64(node) << 32 | source
            found = np.searchsorted(keys, key) if target < seed_count else len(keys)
            if found == len(keys) or keys[found] != key:
                sources[kept] = source
                kept += 1
        start, offsets[target + 1] = offsets[target + 1], kept
    return sources[:kept]


@kernel(readonly(types.int32), types.uint64)
def _shuffled(nodes: Int32s, counter: np.uint64) -> Int32s:
    """Shuffle a copy by Fisher-Yates. NumPy's own shuffle could differ between hosts with different versions."""
    order = nodes.copy()
    for last in range(len(order) - 1, 0, -1):
        counter += GOLDEN_GAMMA
        other = below(mix(counter), last + 1)
        order[last], order[other] = order[other], order[last]
    return order


@kernel(readonly(types.int64), readonly(types.int32), types.int64, types.boolean, types.uint64)
def _choose_edges(
    graph_offsets: Int64s, targets: Int32s, fanout: int, self_loops: bool, counter: np.uint64
) -> tuple[Int32s, Int64s]:
    """Draw one hop's edges, and return the block's offsets and the edges' positions in the graph.

    The self-loop of target `t` is written as `~t`.
    """
    starts = np.empty(len(targets), np.int64)
    degrees = np.empty(len(targets), np.int64)
    offsets = np.zeros(len(targets) + 1, np.int32)
    total = 0
    for target, node in enumerate(targets):
        prefetch(graph_offsets, ahead(targets, target))
        starts[target] = graph_offsets[node]
        degrees[target] = graph_offsets[node + 1] - starts[target]
        total += min(degrees[target], fanout) + self_loops
        offsets[target + 1] = total
    if total > MAX_BLOCK_EDGES:
        raise OverflowError("a block has more than 2**31 - 1 edges")

    edges = np.empty(total, np.int64)
    for target in range(len(targets)):
        first, start, degree = offsets[target] + self_loops, starts[target], degrees[target]
        if self_loops:
            edges[first - 1] = ~target
        if degree <= fanout:
            for taken in range(degree):
                edges[first + taken] = start + taken
            continue
        for taken in range(fanout):  # Floyd's algorithm: one draw per neighbour, whatever the degree
            last = degree - fanout + taken
            counter += GOLDEN_GAMMA
            edge = start + below(mix(counter), last + 1)
            repeated = False
            for earlier in range(taken):
                repeated |= edges[np.uint64(first + earlier)] == edge
            edges[first + taken] = start + last if repeated else edge
    return offsets, edges


@kernel(readonly(types.int32), readonly(types.int64), readonly(types.int32))
def _gather_sources(graph_sources: Int32s, edges: Int64s, targets: Int32s) -> Int32s:
    """Look up each edge's source node. In a separate loop, the processor can overlap the cache misses."""
    sources = np.empty(len(edges), np.int32)
    for position, edge in enumerate(edges):
        prefetch(graph_sources, ahead(edges, position))
        sources[position] = graph_sources[edge] if edge >= 0 else targets[~edge]
    return sources


@kernel(types.int32[::1], readonly(types.int32), types.int32[::1])
def _relabel(sources: Int32s, known: Int32s, local_ids: Int32s) -> Int32s:
    """Turn `sources` into local ids in place, and return `known` followed by the new nodes."""
    count = len(known)
    nodes = np.empty(min(count + len(sources), len(local_ids)) + 1, np.int32)
    for position in range(count):
        nodes[position] = known[position]
    for position, node in enumerate(sources):
        prefetch(local_ids, ahead(sources, position))
        # No branch: whether a node is new is too random to predict.
        local_id = local_ids[np.uint32(node)]
        is_new = local_id == UNSEEN
        local_id += is_new * (count - UNSEEN)
        local_ids[np.uint32(node)] = sources[position] = local_id
        nodes[count] = node
        count += is_new
    return nodes[:count]


@kernel(readonly(types.int32), types.int32[::1])
def _reset_local_ids(nodes: Int32s, local_ids: Int32s) -> None:
    for node in nodes:
        local_ids[node] = UNSEEN

"""sample.py WHO GRAPH FANOUTS BATCHES CLOCK: the seconds that a million sampled and relabelled edges take.

A contender gives a function that samples the batches around shuffled seeds, one that counts a batch's edges,
and one that gives its hops as (sources, targets) in the graph's own ids, from the seeds outwards.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from rounds import BATCH_SIZE, graph_array, require, serve_rounds

CLOCKS = {"cpu": time.process_time, "wall": time.perf_counter}


def ours(folder: Path, fanouts: list[int], threads: int):
    from submitter_plugins.stages.graph import Graph
    from submitter_plugins.stages.graph_settings import SamplingSettings
    from submitter_plugins.stages.sampler import EpochSampler

    adjacency = Graph.load(folder / "prepared/graph").adjacency
    settings = SamplingSettings(neighbours=fanouts, layers=len(fanouts) - 1, batch_size=BATCH_SIZE)

    def batches(seeds):
        return EpochSampler(adjacency, seeds.astype(np.int32), settings).batches([0], threads=threads)

    return batches, lambda batch: batch.edge_count, our_hops


def our_hops(batch):
    for block in reversed(batch.blocks):
        yield batch.nodes[block.sources], np.repeat(batch.nodes[: block.target_count], np.diff(block.offsets))


def in_batches(sample, id_type):
    import torch

    return lambda seeds: map(sample, torch.from_numpy(seeds).to(id_type).split(BATCH_SIZE))


def with_dgl(folder: Path, fanouts: list[int], fused: bool):
    import dgl
    import torch
    from dgl_blocks import fused_sampler, load_graph

    graph = load_graph(folder, torch.int64 if fused else torch.int32)
    plain = dgl.dataloading.NeighborSampler(fanouts[::-1], fused=False)
    sample = fused_sampler(graph, fanouts) if fused else lambda seeds: plain.sample_blocks(graph, seeds)[2]

    def hops(blocks):
        for block in reversed(blocks):
            yield tuple(block.srcdata[dgl.NID][ends.long()].numpy() for ends in block.edges())

    return in_batches(sample, graph.idtype), lambda blocks: sum(block.num_edges() for block in blocks), hops


def graphbolt(folder: Path, fanouts: list[int]):
    import torch
    from dgl import graphbolt as gb

    graph = gb.fused_csc_sampling_graph(
        *(torch.from_numpy(graph_array(folder, name)).int() for name in ("offsets", "sources"))
    )

    def sample(nodes):
        blocks = []
        for fanout in fanouts:
            drawn = graph.sample_neighbors(nodes, torch.tensor([fanout])).sampled_csc
            nodes, block = gb.unique_and_compact_csc_formats(drawn, nodes)
            blocks.append((nodes, block))
        return blocks

    def hops(blocks):
        for nodes, block in blocks:
            counts = block.indptr.diff().numpy()
            yield nodes[block.indices].numpy(), np.repeat(nodes[: len(counts)].numpy(), counts)

    return in_batches(sample, torch.int32), lambda blocks: sum(len(block.indices) for _, block in blocks), hops


def pyg(folder: Path, fanouts: list[int]):
    """It expands each node once, and not again in later hops, so its batches have fewer edges."""
    import torch
    from pyg_lib.sampler import neighbor_sample

    offsets, sources = (torch.from_numpy(graph_array(folder, name)).int() for name in ("offsets", "sources"))
    sample = partial(neighbor_sample, offsets, sources, num_neighbors=fanouts, csc=True, return_edge_id=False)

    def hops(batch):
        local_sources, local_targets, nodes, *_, counts = batch
        return zip(
            *(np.split(nodes[ends].numpy(), np.cumsum(counts[:-1])) for ends in (local_sources, local_targets)),
            strict=True,
        )

    return in_batches(sample, torch.int32), lambda batch: len(batch[0]), hops


CONTENDERS = {
    "one_slot": partial(ours, threads=1),
    "two_slots": partial(ours, threads=2),
    "dgl_fused": partial(with_dgl, fused=True),
    "dgl_plain": partial(with_dgl, fused=False),
    "graphbolt": graphbolt,
    "pyg": pyg,
}


def check(hops, fanouts: list[int], offsets: np.ndarray, graph_sources: np.ndarray) -> None:
    """Each target has as many distinct neighbours as it can. Those of a hundred targets are looked up."""
    for (sources, targets), fanout in zip(hops, fanouts, strict=True):
        nodes, counts = np.unique(targets, return_counts=True)
        require(np.array_equal(counts, np.minimum(offsets[nodes + 1] - offsets[nodes], fanout)), "a fan-out")
        require(len(np.unique(targets.astype(np.int64) << 32 | sources)) == len(targets), "an edge is repeated")
        for node in nodes[:: len(nodes) // 100]:
            neighbours = graph_sources[offsets[node] : offsets[node + 1]]
            require(np.isin(sources[targets == node], neighbours).all(), "an edge is not in the graph")


def main(who: str, folder: Path, fanouts: list[int], batch_count: int, clock) -> None:
    batches, count_edges, hops = CONTENDERS[who](folder, fanouts)
    offsets, sources = (np.load(folder / f"prepared/graph/{name}.npy", "r") for name in ("offsets", "sources"))
    random = np.random.default_rng(0)

    def do_round() -> float:
        seeds, edges = random.choice(len(offsets) - 1, batch_count * BATCH_SIZE, replace=False), 0
        began = clock()
        for batch in batches(seeds):
            edges += count_edges(batch)
        seconds = clock() - began
        check(hops(batch), fanouts, offsets, sources)
        return seconds * 1e6 / edges

    serve_rounds(do_round)


if __name__ == "__main__":
    main(
        sys.argv[1],
        Path(sys.argv[2]),
        [int(fanout) for fanout in sys.argv[3].split(",")],
        int(sys.argv[4]),
        CLOCKS[sys.argv[5]],
    )

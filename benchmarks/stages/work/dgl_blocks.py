"""DGL's graph and its fastest way of sampling, for the sampler's race and the trainer's."""

from pathlib import Path

import dgl
import torch
from rounds import graph_array


def load_graph(folder: Path, id_type: torch.dtype) -> dgl.DGLGraph:
    offsets, sources = (torch.from_numpy(graph_array(folder, name)).to(id_type) for name in ("offsets", "sources"))
    return dgl.graph(("csc", (offsets, sources, torch.tensor([], dtype=id_type)))).formats("csc")


def fused_sampler(graph: dgl.DGLGraph, fanouts: list[int]):
    """What `NeighborSampler` does if it has several threads. With int32 ids its blocks are wrong."""
    mapping = {}

    def sample_blocks(nodes: torch.Tensor) -> list[dgl.DGLGraph]:
        blocks = []
        for fanout in fanouts:
            block = graph.sample_neighbors_fused(nodes, fanout, copy_edata=False, mapping=mapping)
            nodes = block.srcdata[dgl.NID]
            blocks.insert(0, block)
        return blocks

    return sample_blocks

"""epoch.py WHO GRAPH: the CPU seconds of a two-layer GCN's epoch: sampling, gathering rows and Adam's steps.

A contender gives a function that trains the next epoch, and returns its mean loss.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rounds import BATCH_SIZE, CLASSES, WIDTH, graph_array, require, serve_rounds

FANOUTS = [10, 10]
HIDDEN, DROPOUT, LEARNING_RATE, WEIGHT_DECAY = 64, 0.5, 0.01, 0
TRAIN_SPLIT, EPOCHS = 1, 1_000_000


def trainer(folder: Path):
    """As `submit train --engine Single` trains, without validation."""
    from submitter_plugins.stages.gcn.trainer import Pass, Trainer
    from submitter_plugins.stages.graph import Graph, Split
    from submitter_plugins.stages.graph_settings import SamplingSettings, TrainingSettings
    from submitter_plugins.stages.sampler import EpochSampler
    from submitter_plugins.stages.table import Table

    graph, features = Graph.load(folder / "prepared/graph"), Table.load(folder / "prepared/features")
    sampling = SamplingSettings(epochs=EPOCHS, batch_size=BATCH_SIZE, neighbours=FANOUTS)
    settings = TrainingSettings(
        hidden=HIDDEN, dropout=DROPOUT, learning_rate=LEARNING_RATE, weight_decay=WEIGHT_DECAY, validate_every=EPOCHS
    )
    sampler = EpochSampler(graph.adjacency, graph.nodes_in(Split.TRAIN), sampling)
    everything = Pass(range(EPOCHS), lambda epoch: sampler.batches([epoch]), features)
    records = Trainer(graph, features, sampling, settings, torch.device("cpu")).fit(everything)
    return lambda: next(records).train_loss


def dgl_loop(folder: Path, dropout: float):
    """A bare loop around the fused sampler, with no `DataLoader`. Edges have the weights that ours have."""
    import dgl
    from dgl_blocks import fused_sampler, load_graph

    graph = load_graph(folder, torch.int64)
    sample_blocks = fused_sampler(graph, FANOUTS)
    features = torch.from_numpy(np.load(folder / "features.npy"))
    labels = torch.from_numpy(graph_array(folder, "labels")).long()
    training = torch.from_numpy(np.flatnonzero(graph_array(folder, "splits") == TRAIN_SPLIT))
    degrees = graph.in_degrees().float().clamp(min=1)
    source_norms = degrees.rsqrt()
    target_norms = [source_norms * degrees / degrees.clamp(max=fanout) for fanout in reversed(FANOUTS)]
    layers = torch.nn.ModuleList([torch.nn.Linear(WIDTH, HIDDEN), torch.nn.Linear(HIDDEN, CLASSES)])
    optimiser = torch.optim.Adam(layers.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def logits_of(blocks: list[dgl.DGLGraph]) -> torch.Tensor:
        values = features.index_select(0, blocks[0].srcdata[dgl.NID])
        for layer, block, norms in zip(layers, blocks, target_norms, strict=True):
            nodes = block.srcdata[dgl.NID]
            # Scaling nodes is faster than GraphConv's `edge_weight`, and gives the same sums.
            values = torch.dropout_(values, dropout, True).mul_(source_norms[nodes, None])
            values = dgl.ops.copy_u_sum(block, values) * norms[nodes[: block.num_dst_nodes()], None]
            values = layer(values)
            values = values if layer is layers[-1] else values.relu().clone()
        return values

    def train_epoch() -> float:
        total = 0.0
        for seeds in training[torch.randperm(len(training))].split(BATCH_SIZE):
            loss = torch.nn.functional.cross_entropy(logits_of(sample_blocks(seeds)), labels[seeds])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item() * len(seeds)
        return total / len(training)

    return train_epoch


CONTENDERS = {
    "trainer": trainer,
    "dgl": partial(dgl_loop, dropout=DROPOUT),
    "dgl_without_dropout": partial(dgl_loop, dropout=0),  # to show how much of our lead is owed to a cheaper one
}


def main(who: str, folder: Path) -> None:
    torch.manual_seed(0)
    train_epoch = CONTENDERS[who](folder)
    shares = np.bincount(graph_array(folder, "labels")) / len(graph_array(folder, "labels"))
    guessing = -(shares * np.log(shares)).sum()

    def do_round() -> float:
        began = time.process_time()
        loss = train_epoch()
        seconds = time.process_time() - began
        require(loss < guessing, f"a loss of {loss:.3f} is no better than guessing, {guessing:.3f}")
        return seconds

    serve_rounds(do_round)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

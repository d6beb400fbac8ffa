"""epoch.py WHO GRAPH DROPOUT: the CPU seconds of a two-layer GraphSAGE's epoch: sampling, gathering rows and Adam.

A contender gives a function that trains the next epoch, and returns its mean loss. Each layer's input has dropout.
"""

import itertools
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rounds import BATCH_SIZE, CLASSES, WIDTH, graph_array, require, serve_rounds

FANOUTS = [10, 10]
HIDDEN, LEARNING_RATE = 64, 0.01
LAYER_WIDTHS = [(WIDTH, HIDDEN), (HIDDEN, CLASSES)]
TRAIN_SPLIT, EPOCHS = 1, 1_000_000


def trainer(folder: Path, dropout: float):
    """As `submit train --engine Single` trains, without validation."""
    from submitter_plugins.stages.gcn.trainer import Pass, Trainer
    from submitter_plugins.stages.graph import Graph
    from submitter_plugins.stages.graph_settings import SamplingSettings, TrainingSettings
    from submitter_plugins.stages.sampler import epoch_sampler
    from submitter_plugins.stages.table import Table

    graph, features = Graph.load(folder / "prepared/graph"), Table.load(folder / "prepared/features")
    sampling = SamplingSettings(epochs=EPOCHS, batch_size=BATCH_SIZE, neighbours=FANOUTS)
    settings = TrainingSettings(
        network="sage",
        hidden=HIDDEN,
        dropout=dropout,
        learning_rate=LEARNING_RATE,
        weight_decay=0,
        validate_every=EPOCHS,
    )
    sampler = epoch_sampler(graph, sampling)
    everything = Pass(range(EPOCHS), lambda epoch: sampler.batches([epoch]), features)
    records = Trainer(graph, features, sampling, settings, torch.device("cpu")).fit(everything)
    return lambda: next(records).train_loss


def node_tensors(folder: Path) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The features, the labels and the training nodes."""
    training = np.flatnonzero(graph_array(folder, "splits") == TRAIN_SPLIT)
    labels = graph_array(folder, "labels").astype(np.int64)
    return tuple(map(torch.from_numpy, (np.load(folder / "features.npy"), labels, training)))


def peer_loop(layers: torch.nn.ModuleList, dropout: float, batches, convolve):
    """`batches()` gives an epoch's features, edges and labels, and `convolve` applies one layer to them."""
    optimiser = torch.optim.Adam(layers.parameters(), LEARNING_RATE)

    def train_epoch() -> float:
        total = count = 0
        for values, edges, labels in batches():
            for index, layer in enumerate(layers):
                # The ReLU's gradient needs its output, so only the features can be changed in place.
                values = torch.nn.functional.dropout(values.relu() if index else values, dropout, inplace=not index)
                values = convolve(index, layer, values, edges)
            loss = torch.nn.functional.cross_entropy(values[: len(labels)], labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total, count = total + loss.item() * len(labels), count + len(labels)
        return total / count

    return train_epoch


def with_dgl(folder: Path, dropout: float):
    """A bare loop around the fused sampler, with no `DataLoader`."""
    from dgl import NID
    from dgl.nn import SAGEConv
    from dgl_blocks import fused_sampler, load_graph

    sample_blocks = fused_sampler(load_graph(folder, torch.int64), FANOUTS)
    features, labels, training = node_tensors(folder)

    def batches():
        for seeds in training[torch.randperm(len(training))].split(BATCH_SIZE):
            blocks = sample_blocks(seeds)
            yield features.index_select(0, blocks[0].srcdata[NID]), blocks, labels[seeds]

    layers = torch.nn.ModuleList(SAGEConv(*widths, "mean") for widths in LAYER_WIDTHS)
    return peer_loop(layers, dropout, batches, lambda index, layer, values, blocks: layer(blocks[index], values))


def on_trimmed_edges(index: int, layer, values: torch.Tensor, batch) -> torch.Tensor:
    """As in PyG's guide to hierarchical neighbourhood sampling."""
    from torch_geometric.utils import trim_to_layer

    values, edges, _ = trim_to_layer(index, batch.num_sampled_nodes, batch.num_sampled_edges, values, batch.edge_index)
    return layer(values, edges)


def on_sparse_block(index: int, layer, values: torch.Tensor, batch) -> torch.Tensor:
    """Computes only the rows that the next layer needs, with a CSR matrix. The loader sorts its edges by target."""
    hops = len(FANOUTS) - index
    target_count, edge_count = sum(batch.num_sampled_nodes[:hops]), sum(batch.num_sampled_edges[:hops])
    sources, targets = batch.edge_index[:, :edge_count]
    offsets = torch._convert_indices_from_coo_to_csr(targets, target_count)
    block = torch.sparse_csr_tensor(offsets, sources, torch.ones(edge_count), (target_count, len(values)))
    return layer((values, values[:target_count]), block)


def with_pyg(folder: Path, dropout: float, convolve):
    from torch_geometric import typing
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.nn import SAGEConv

    require(typing.WITH_PYG_LIB, "PyG does not use pyg-lib")
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    features, labels, training = node_tensors(folder)
    targets = np.repeat(np.arange(len(labels)), np.diff(graph_array(folder, "offsets")))
    data = Data(features, torch.from_numpy(np.stack([graph_array(folder, "sources"), targets])), y=labels)
    loader = NeighborLoader(data, FANOUTS, training, is_sorted=True, batch_size=BATCH_SIZE, shuffle=True)
    layers = torch.nn.ModuleList(SAGEConv(*widths) for widths in LAYER_WIDTHS)
    return peer_loop(
        layers, dropout, lambda: ((batch.x, batch, batch.y[: batch.batch_size]) for batch in loader), convolve
    )


CONTENDERS = {
    "trainer": trainer,
    "dgl": with_dgl,
    "pyg_trimmed": partial(with_pyg, convolve=on_trimmed_edges),
    "pyg_sparse": partial(with_pyg, convolve=on_sparse_block),
}


def main(who: str, folder: Path, dropout: float) -> None:
    torch.manual_seed(0)
    train_epoch = CONTENDERS[who](folder, dropout)
    shares = np.bincount(graph_array(folder, "labels")) / len(graph_array(folder, "labels"))
    guessing = -(shares * np.log(shares)).sum()
    epochs = itertools.count()

    def do_round() -> float:
        began = time.process_time()
        loss = train_epoch()
        seconds = time.process_time() - began
        is_warm_up = next(epochs) == 0
        require(is_warm_up or loss < guessing, f"a loss of {loss:.3f} is no better than guessing, {guessing:.3f}")
        return seconds

    serve_rounds(do_round)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))

"""pyg_accuracy.py MODEL PREPARED: trains a model file's two-layer network with PyG, on the whole graph at each step.

It prints the validation and test metrics of the epoch that did best in validation. Only the data comes from our code.
A task gives its number of outputs, its loss, and its metric on a split.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch.nn import functional
from torch_geometric import seed_everything
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.utils import negative_sampling, to_torch_csr_tensor

from submitter_plugins.stages.graph import Graph, Split
from submitter_plugins.stages.table import Table


class Network(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int, model: dict) -> None:
        super().__init__()
        train = model["train"]
        hidden, self.dropout = train["hidden"], train["dropout"]
        if train["network"] == "gat":
            self.first = GATConv(inputs, hidden // train["heads"], train["heads"], dropout=self.dropout)
            self.last = GATConv(hidden, outputs, dropout=self.dropout)
        elif train["network"] == "sage":
            self.first, self.last = SAGEConv(inputs, hidden), SAGEConv(hidden, outputs)
        else:
            options = {"add_self_loops": model["sampler"]["self_loops"], "cached": True}
            self.first, self.last = GCNConv(inputs, hidden, **options), GCNConv(hidden, outputs, **options)

    def forward(self, features: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        # Dropout leaves a zero as it is, so drawing only for the other values is the same, and much faster.
        dropped = features.clone()
        functional.dropout(dropped.values(), self.dropout, self.training, inplace=True)
        hidden = self.first(dropped.to_dense(), edges).relu()
        return self.last(functional.dropout(hidden, self.dropout, self.training), edges)


def indices(array: np.ndarray) -> torch.Tensor:
    return torch.tensor(array, dtype=torch.int64)


def classify(graph: Graph, _edges: torch.Tensor, _hidden: int):
    labels, training = indices(graph.labels), indices(graph.nodes_in(Split.TRAIN))

    def accuracy(outputs: torch.Tensor, split: Split) -> float:
        return (outputs.argmax(dim=1) == labels)[indices(graph.nodes_in(split))].float().mean().item()

    return len(graph.classes), lambda outputs: functional.cross_entropy(outputs[training], labels[training]), accuracy


def regress(graph: Graph, _edges: torch.Tensor, _hidden: int):
    """It learns amounts in standard units, as ours does."""
    amounts, training = torch.tensor(graph.labels)[:, None], indices(graph.nodes_in(Split.TRAIN))
    amounts = (amounts - amounts[training].mean()) / amounts[training].std()

    def r_squared(outputs: torch.Tensor, split: Split) -> float:
        nodes = indices(graph.nodes_in(split))
        return 1 - (functional.mse_loss(outputs[nodes], amounts[nodes]) / amounts[nodes].var(correction=0)).item()

    return 1, lambda outputs: functional.mse_loss(outputs[training], amounts[training]), r_squared


def link(graph: Graph, edges: torch.Tensor, hidden: int):
    """As PyG's example `link_pred.py`: dot products, and a fresh negative for each training edge in each epoch."""
    present = indices(graph.links[Split.TRAIN].present.T)

    def products(vectors: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        return (vectors[pairs[0]] * vectors[pairs[1]]).sum(dim=1)

    def loss(vectors: torch.Tensor) -> torch.Tensor:
        pairs = torch.cat([present, negative_sampling(edges, len(vectors), present.shape[1])], dim=1)
        is_linked = torch.arange(pairs.shape[1]) < present.shape[1]
        return functional.binary_cross_entropy_with_logits(products(vectors, pairs), is_linked.float())

    def auc(vectors: torch.Tensor, split: Split) -> float:
        links = graph.links[split]
        linked, unlinked = (products(vectors, indices(pairs.T)).numpy() for pairs in (links.present, links.absent))
        return float(mannwhitneyu(linked, unlinked).statistic) / (len(linked) * len(unlinked))

    return hidden, loss, auc


def train(model: dict, prepared: Path) -> dict[str, float]:
    seed_everything(model["params"]["seed"])
    graph, settings = Graph.load(prepared / "graph"), model["train"]
    nodes = np.arange(graph.adjacency.node_count)
    features = torch.from_numpy(Table.load(prepared / "features").pull(nodes)).to_sparse()
    edges = indices(np.stack([graph.adjacency.sources, np.repeat(nodes, np.diff(graph.adjacency.offsets))]))
    task = {"classify": classify, "regress": regress, "link": link}[graph.task]
    width, loss, metric = task(graph, edges, settings["hidden"])
    if settings["network"] == "sage":  # which would otherwise copy a row of features for each edge
        edges = to_torch_csr_tensor(edges.flip(0), size=len(nodes))
    network = Network(features.shape[1], width, model)
    optimiser = torch.optim.Adam(network.parameters(), settings["learning_rate"], weight_decay=settings["weight_decay"])
    curve = []
    for _ in range(model["sampler"]["epochs"]):
        optimiser.zero_grad()
        loss(network.train()(features, edges)).backward()
        optimiser.step()
        with torch.no_grad():
            outputs = network.eval()(features, edges)
        curve.append({"val": metric(outputs, Split.VAL), "test": metric(outputs, Split.TEST)})
    return max(curve, key=lambda point: point["val"])


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    print(json.dumps(train(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))))

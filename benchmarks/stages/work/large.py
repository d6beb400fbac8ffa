"""large.py STEP FOLDER: one step on the graph in FOLDER/data, or with `check_STEP` the check of what it wrote."""

import sys
import time
from pathlib import Path

import numpy as np
from make_large_graph import WATCHED_EVERY
from pyarrow import csv
from rounds import BATCH_SIZE, CLASSES, report, require
from sample import check as check_hops
from sample import our_hops
from stage import measure

from submitter_plugins.stages.data_settings import PrepareArgs
from submitter_plugins.stages.graph import Graph
from submitter_plugins.stages.graph_settings import PullArgs, SampleArgs, TrainingSettings
from submitter_plugins.stages.prepare import prepare as prepare_graph
from submitter_plugins.stages.stored_passes import StoredPass, pull_pass, sample_pass
from submitter_plugins.stages.table import Table

FANOUTS, SLOTS, CHECKED_ROWS = [10, 10], 2, 2000


def prepare(folder: Path) -> None:
    measure(prepare_graph, PrepareArgs(data=str(folder / "data"), directed=True), folder / "prepare", SLOTS)


def sample(folder: Path) -> None:
    args = SampleArgs(graph=folder / "prepare", epochs=1, batch_size=BATCH_SIZE, neighbours=FANOUTS)
    measure(sample_pass, args, folder / "sample", SLOTS)


def pull(folder: Path) -> None:
    measure(pull_pass, PullArgs(graph=folder / "prepare", batches=folder / "sample"), folder / "pull", SLOTS)


def epoch(folder: Path) -> None:
    """As the `train` stage trains, without validation and predictions."""
    import torch

    from submitter_plugins.stages.gcn.trainer import Pass, Trainer

    torch.set_num_threads(SLOTS)
    graph, features = Graph.load(folder / "prepare/graph"), Table.load(folder / "prepare/features")
    stored, settings = StoredPass(folder / "sample", 0), TrainingSettings(network="sage", hidden=64, validate_every=2)
    sampling = stored.settings.model_copy(update={"epochs": 2})  # since a last epoch is always validated
    trainer = Trainer(graph, features, sampling, settings, torch.device("cpu"))
    began = time.perf_counter()
    (record,) = trainer.fit(Pass(stored.epochs, stored.batches, Table.load(folder / "pull/0")))
    report(time.perf_counter() - began)
    # A small trial takes too few steps to learn anything.
    if len(training_nodes(folder)) >= 50 * BATCH_SIZE:
        require(record.train_loss < np.log(CLASSES), f"a loss of {record.train_loss:.3f} is no better than guessing")


def training_nodes(folder: Path) -> np.ndarray:
    labels = csv.read_csv(folder / "data/labels.csv")
    return labels["node"].to_numpy()[np.array(labels["split"].to_pylist()) == "train"]


def check_rows(folder: Path, table: Path, nodes: np.ndarray) -> None:
    """The features are standard already, so scaling hardly changes them."""
    stored, some = Table.load(table), nodes[:: max(1, len(nodes) // CHECKED_ROWS)]
    require(len(stored) == len(nodes), "rows are missing")
    features = np.load(folder / "data/features.npy", "r")[some]
    require(np.allclose(stored.pull(some), features, atol=0.05), "the rows differ from the features")


def check_prepare(folder: Path) -> None:
    adjacency = Graph.load(folder / "prepare/graph").adjacency
    sources, targets = np.load(folder / "data/watched.npy")
    for node in range(0, adjacency.node_count, WATCHED_EVERY):
        stored = adjacency.sources[adjacency.offsets[node] : adjacency.offsets[node + 1]]
        require(np.array_equal(np.sort(stored), np.setdiff1d(sources[targets == node], [node])), "the edges differ")
    check_rows(folder, folder / "prepare/features", np.arange(len(np.load(folder / "data/features.npy", "r"))))


def check_sample(folder: Path) -> None:
    batches, graph = list(StoredPass(folder / "sample", 0).batches(0)), Graph.load(folder / "prepare/graph")
    seeds = np.sort(np.concatenate([batch.seeds for batch in batches]))
    require(np.array_equal(seeds, training_nodes(folder)), "the epoch does not hold each training node once")
    check_hops(our_hops(batches[0]), FANOUTS, graph.adjacency.offsets, graph.adjacency.sources)


def check_pull(folder: Path) -> None:
    check_rows(folder, folder / "pull/0", StoredPass(folder / "sample", 0).nodes)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))

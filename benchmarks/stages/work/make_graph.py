"""make_graph.py FOLDER NODES: a power-law graph as a user would have it, and prepared."""

import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv
from rounds import CLASSES, WIDTH, report
from scipy import sparse

from submitter.stage import Task
from submitter_plugins.stages.definitions import Prepare

EDGES_PER_NODE, EXPONENT = 20, 2.5
SPLIT_SHARES = {"train": 0.1, "val": 0.001, "test": 0.001, "none": 0.898}


def write_graph(folder: Path, count: int) -> None:
    """Chung and Lu's model: both ends of an edge are drawn in proportion to power-law weights."""
    random, nodes = np.random.default_rng(0), np.arange(count, dtype=np.int32)
    weights = np.arange(1, count + 1) ** (-1 / (EXPONENT - 1))
    shares = random.permutation(weights / weights.sum())
    sources, targets = (
        random.permutation(np.repeat(nodes, random.multinomial(EDGES_PER_NODE * count, shares))) for _ in range(2)
    )
    csv.write_csv(pa.table({"src": sources, "dst": targets}), folder / "edges.csv")
    features = random.standard_normal((count, WIDTH), np.float32)
    np.save(folder / "features.npy", features)

    adjacency = sparse.csr_matrix((sources != targets, (targets, sources)), shape=(count, count))
    adjacency.eliminate_zeros()
    np.save(folder / "degrees.npy", np.diff(adjacency.indptr))
    # Labels follow from the features two hops away, so that a model can be seen to learn.
    labels = (adjacency @ (adjacency @ features[:, :CLASSES])).argmax(axis=1)
    splits = random.choice(list(SPLIT_SHARES), count, p=list(SPLIT_SHARES.values()))
    csv.write_csv(pa.table({"node": nodes, "label": labels, "split": splits}), folder / "labels.csv")


if __name__ == "__main__":
    began, folder = time.perf_counter(), Path(sys.argv[1])
    (folder / "prepared").mkdir(parents=True)
    write_graph(folder, int(sys.argv[2]))
    Prepare().run(Prepare.args(data=str(folder), directed=True, scaling="none"), Task(*[folder / "prepared"] * 2))
    report(time.perf_counter() - began)

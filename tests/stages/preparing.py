"""A small graph folder, and helpers to vary it and to look at what `prepare` made of it."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from scipy import sparse

from submitter_plugins.stages.definitions import Prepare
from submitter_plugins.stages.graph import NO_LABEL, Graph
from submitter_plugins.stages.table import Table
from tests.stages.running import run_stage

EDGES = "src,dst\n0,1\n1,2\n3,1\n"
LABELS = "node,label,split\n0,café,train\n1,tea,train\n2,café,val\n3,tea,test\n"
FEATURES = np.arange(10, dtype=np.float32).reshape(5, 2)
LINKS = {("0", "1"), ("1", "2"), ("3", "1")}
NODES = {"0": ("café", 1), "1": ("tea", 1), "2": ("café", 2), "3": ("tea", 3), "4": (None, 0)}
USUAL = {"edges.csv": EDGES, "labels.csv": LABELS, "features.npy": FEATURES}


class Preparer:
    """Prepares a new folder at each call, in which `files` replace or (as None) remove the usual ones."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, files=(), **args):
        work = Path(tempfile.mkdtemp(dir=self.folder))
        for name, content in (USUAL | dict(files)).items():
            if content is not None:
                save(work / "my data" / name, content)
        self.out = run_stage(Prepare, work / "out", {"data": str(work / "my data"), "scaling": "none"} | args)
        graph, self.table = Graph.load(self.out / "graph"), Table.load(self.out / "features")
        return graph, self.table.pull(np.arange(graph.adjacency.node_count))


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        if isinstance(content, str | bytes):
            file.write(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".json":
            file.write(json.dumps(content).encode())
        elif path.suffix == ".parquet":
            parquet.write_table(pa.table(content), file)
        elif isinstance(content, dict):
            np.savez(file, **content)
        else:
            (sparse.save_npz if sparse.issparse(content) else np.save)(file, content)


def instead(name, content):
    """Return the files in which this one stands for the usual one of the same stem."""
    return {usual: None for usual in USUAL if usual.split(".")[0] == name.split(".")[0]} | {name: content}


def links_of(graph):
    ids, adjacency = np.array(graph.node_ids()), graph.adjacency
    return sorted(zip(ids[adjacency.sources], np.repeat(ids, np.diff(adjacency.offsets)), strict=True))


def nodes_of(graph):
    labels = [None if label == NO_LABEL else graph.classes[label] for label in graph.labels]
    return dict(zip(graph.node_ids(), zip(labels, graph.splits.tolist(), strict=True), strict=True))

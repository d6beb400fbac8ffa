"""preparing.py WHO GRAPH OUT CORES: the seconds that a graph's files take to become arrays, on that many cores."""

import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv
from rounds import report, require
from scipy import sparse


def stage(graph: Path, out: Path, cores: int) -> None:
    from submitter.stage import Task
    from submitter_plugins.stages.data_settings import PrepareArgs
    from submitter_plugins.stages.graph import Graph
    from submitter_plugins.stages.prepare import prepare
    from submitter_plugins.stages.table import Table

    began = time.perf_counter()
    prepare(PrepareArgs(data=str(graph), directed=True), Task(out, out, slots=cores))
    report(time.perf_counter() - began)
    degrees = np.diff(Graph.load(out / "graph").adjacency.offsets)
    require(np.array_equal(degrees, np.load(graph / "degrees.npy")), "the degrees differ from the generator's")
    nodes = np.arange(0, len(degrees), 100)
    rows, features = Table.load(out / "features").pull(nodes), np.load(graph / "features.npy", "r")[nodes]
    # The features are standard already, so scaling hardly changes them.
    require(np.allclose(rows, features, atol=0.05), "the rows differ from the features")


def read_edges(graph: Path) -> sparse.csr_matrix:
    """It is told that the ids are row numbers of 32 bits. It merges repeated edges, but keeps self-loops."""
    edges = csv.read_csv(
        graph / "edges.csv", convert_options=csv.ConvertOptions(column_types={"src": pa.int32(), "dst": pa.int32()})
    )
    count = len(np.load(graph / "features.npy", "r"))
    ends = edges["dst"].to_numpy(), edges["src"].to_numpy()
    return sparse.csr_matrix((np.ones(len(edges), bool), ends), shape=(count, count))


def check_edges(graph: Path, matrix: sparse.csr_matrix) -> None:
    degrees = np.diff(matrix.indptr) - matrix.diagonal()
    require(np.array_equal(degrees, np.load(graph / "degrees.npy")), "the degrees differ from the generator's")


def edges(graph: Path, _out: Path, _cores: int) -> None:
    began = time.perf_counter()
    matrix = read_edges(graph)
    report(time.perf_counter() - began)
    check_edges(graph, matrix)


def everything(graph: Path, out: Path, _cores: int) -> None:
    """What a script for this one graph would do in the place of `prepare`."""
    began = time.perf_counter()
    matrix, labels, features = read_edges(graph), csv.read_csv(graph / "labels.csv"), np.load(graph / "features.npy")
    features -= features.mean(axis=0)
    features /= features.std(axis=0)
    splits = labels["split"].combine_chunks().dictionary_encode().indices
    for number, array in enumerate((matrix.indptr, matrix.indices, labels["label"], splits, features)):
        with open(out / f"{number}.npy", "wb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())
    report(time.perf_counter() - began)
    check_edges(graph, matrix)


def main(who: str, graph: Path, out: Path, cores: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
    pa.set_cpu_count(cores)
    out.mkdir()
    try:
        {"stage": stage, "edges": edges, "everything": everything}[who](graph, out, cores)
    finally:
        shutil.rmtree(out)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))

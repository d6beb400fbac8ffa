"""make_large_graph.py FOLDER NODES: a power-law graph that need not fit in memory, written in pieces."""

import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from pyarrow import csv
from rounds import CLASSES, report

EDGES_PER_NODE, WIDTH, PIECE_NODES = 20, 128, 50_000
SPLIT_SHARES = {"train": 0.01, "val": 0.001, "test": 0.001, "none": 0.988}
WATCHED_EVERY = 1000
"""The edges into these nodes are also saved as an array, to check results with."""


def pieces(count: int) -> list[int]:
    return [min(PIECE_NODES, count - start) for start in range(0, count, PIECE_NODES)]


def write_edges(folder: Path, count: int, random: np.random.Generator) -> None:
    """Chung and Lu's model with the exponent 2.5, in which the cube root of an end's rank is uniform."""
    by_rank, watched = random.permutation(count).astype(np.int32), []
    with csv.CSVWriter(folder / "edges.csv", pa.schema({"src": pa.int32(), "dst": pa.int32()})) as writer:
        for nodes in pieces(count):
            roots = random.uniform(1, np.cbrt(count + 1), (2, EDGES_PER_NODE * nodes))
            edges = by_rank.take((roots * roots * roots).astype(np.int64) - 1, mode="clip")
            writer.write(pa.table({"src": edges[0], "dst": edges[1]}))
            watched.append(edges[:, edges[1] % WATCHED_EVERY == 0])
    np.save(folder / "watched.npy", np.hstack(watched))


def write_nodes(folder: Path, count: int, random: np.random.Generator) -> None:
    """A node's class is the largest of its first features. Only the nodes of the splits have labels."""
    labels = []
    with (folder / "features.npy").open("wb") as file:
        npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, WIDTH)})
        for nodes in pieces(count):
            rows = random.standard_normal((nodes, WIDTH), np.float32)
            file.write(rows.data)
            labels.append(rows[:, :CLASSES].argmax(axis=1))
    splits = random.choice(list(SPLIT_SHARES), count, p=list(SPLIT_SHARES.values()))
    known = np.flatnonzero(splits != "none")
    columns = {"node": known, "label": np.concatenate(labels)[known], "split": splits[known]}
    csv.write_csv(pa.table(columns), folder / "labels.csv")


if __name__ == "__main__":
    began, folder, random = time.perf_counter(), Path(sys.argv[1]), np.random.default_rng(0)
    folder.mkdir()
    write_edges(folder, int(sys.argv[2]), random)
    write_nodes(folder, int(sys.argv[2]), random)
    report(time.perf_counter() - began)

"""Measures the figures in docs/stages.md: `python tests/stages/benchmark.py`."""

import resource
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
from pyarrow import csv

from submitter.stage import Task
from submitter_plugins.stages.definitions import Prepare
from submitter_plugins.stages.graph import Graph
from submitter_plugins.stages.sampler import EpochSampler
from submitter_plugins.stages.settings import SamplingSettings
from submitter_plugins.stages.table import Table

NODES, EDGES, EXPONENT, WIDTH = 1_000_000, 20_000_000, 2.5, 64
BATCHES, KEYS, REPEATS = 100, 100_000, 7
random = np.random.default_rng(0)


def write_power_law_graph(folder):
    """A Chung-Lu graph: both ends of an edge are drawn in proportion to power-law weights."""
    weights = np.arange(1, NODES + 1) ** (-1 / (EXPONENT - 1))
    shares = random.permutation(weights / weights.sum())
    ends = {
        name: random.permutation(np.repeat(np.arange(NODES), random.multinomial(EDGES, shares)))
        for name in ("src", "dst")
    }
    csv.write_csv(pa.table(ends), folder / "edges.csv")
    csv.write_csv(pa.table({"node": np.arange(NODES), "label": np.arange(NODES) % 10}), folder / "labels.csv")
    np.save(folder / "features.npy", random.random((NODES, WIDTH), np.float32))


def report(name, unit, work):
    """`work` returns how many things it did."""
    rates = []
    for _ in range(REPEATS):
        start = time.process_time()
        rates.append(work() / (time.process_time() - start) / 1e6)
    print(f"{name}: {median(rates):.1f} million {unit} a CPU second ({min(rates):.1f} to {max(rates):.1f})")


def measure_prepare(data, out):
    start = time.process_time()
    Prepare().run(Prepare.args(data=str(data), directed=True), Task(out, out))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"prepare: {time.process_time() - start:.1f} CPU seconds, peak memory {peak_gb:.1f} GB")


def measure_sampler(adjacency, fanouts):
    settings = SamplingSettings(neighbours=fanouts, layers=len(fanouts) - 1)
    sampler = EpochSampler(adjacency, np.arange(NODES, dtype=np.int32), settings)
    report(
        f"sampler, fan-out {fanouts}",
        "edges",
        lambda: sum(batch.edge_count for batch in sampler.batches([0], range(BATCHES))),
    )


def measure_table(folder):
    keys = random.integers(2**64, size=NODES, dtype=np.uint64)
    rows = random.random((NODES, WIDTH), np.float32)
    Table.from_rows(keys, rows, shards=4).save(folder)
    table = Table.load(folder)
    positions = random.integers(NODES, size=(10, KEYS))
    requests = keys[positions]
    report("table", "keys", lambda: sum(len(table.pull(request)) for request in requests))
    report("numpy.take", "rows", lambda: sum(len(rows.take(request, axis=0)) for request in positions))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        write_power_law_graph(work)
        measure_prepare(work, work / "prepared")
        for fanouts in [(10, 10), (15, 10, 5)]:
            measure_sampler(Graph.load(work / "prepared" / "graph").adjacency, fanouts)
        measure_table(work / "table")

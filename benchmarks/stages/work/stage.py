"""stage.py STAGE GRAPH SCRATCH: one task of a stage, from files to files."""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
from rounds import report, require

from submitter.stage import Task
from submitter_plugins.stages.graph import Graph, Split
from submitter_plugins.stages.graph_settings import PullArgs, SampleArgs
from submitter_plugins.stages.stored_passes import StoredPass, pull_pass, sample_pass
from submitter_plugins.stages.table import Table


def measure(work, args, out: Path, slots: int = 1) -> None:
    shutil.rmtree(out, ignore_errors=True)
    (out / "0").mkdir(parents=True)
    began = time.perf_counter()
    work(args, Task(out, out / "0", slots=slots))
    report(time.perf_counter() - began)


def sample(graph: Path, scratch: Path) -> None:
    measure(sample_pass, SampleArgs(graph=graph / "prepared", epochs=5, neighbours=10), scratch / "sample")
    seeds = np.concatenate([batch.seeds for batch in StoredPass(scratch / "sample", 0).batches(4)])
    training = Graph.load(graph / "prepared/graph").nodes_in(Split.TRAIN)
    require(np.array_equal(np.sort(seeds), training), "an epoch does not hold each training node once")


def pull(graph: Path, scratch: Path) -> None:
    if not (scratch / "sample").exists():
        sample(graph, scratch)
    measure(pull_pass, PullArgs(graph=graph / "prepared", batches=scratch / "sample"), scratch / "pull")
    nodes = StoredPass(scratch / "sample", 0).nodes
    pulled = Table.load(scratch / "pull/0").pull(nodes)
    require(np.array_equal(pulled, np.load(graph / "features.npy")[nodes]), "the rows differ from the features")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))

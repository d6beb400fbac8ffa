"""Sampling, pulling, messages and training, beside their peers."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..environments import HOME, from_conda_forge
from ..measuring import US, Comparison, Contender, Goal, Growth
from .processes import Command, resident, run_once

NODES, KEYS = 1_000_000, 100_000
DGL, DGL_FUSED = "DGL", "DGL, fused"
RPC, RPC_IN_PIECES, TCP = "torch.distributed.rpc", "torch.distributed.rpc, in pieces", "raw TCP"
RPC_SHARED = "torch.distributed.rpc, in pieces, shared memory"
Start = Callable[[Callable[[], Command]], Contender]


def ours() -> Path:
    """The interpreter that runs the benchmarks, since it has the `gnn` extra."""
    return Path(sys.executable)


def dgl() -> Path:
    return from_conda_forge("dgl", "dgl=2.2.1", "pytorch=*=cpu*", "pip", then_pip=["torchdata==0.7.1"]) / "python"


def pyg_lib() -> Path:
    return from_conda_forge("pyg-lib", "pyg-lib=0.4.0=cpu*", "numpy") / "python"


def redis() -> Path:
    return from_conda_forge("redis", "redis-server", "redis-py", "hiredis", "numpy") / "python"


def graph(nodes: int = NODES) -> Path:
    """Generated once, and kept."""
    folder = HOME / f"graph-{nodes}"
    if not (folder / "prepared/graph/manifest.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        run_once([ours(), "make_graph.py", folder, nodes])
    return folder


def sampling(fanouts: str, start: Start) -> Comparison:
    def sampler(python: Callable[[], Path], who: str) -> Contender:
        return start(lambda: [python(), "sample.py", who, graph(), fanouts, 30, "cpu"])

    contenders = {
        US: sampler(ours, "one_slot"),
        DGL_FUSED: sampler(dgl, "dgl_fused"),
        DGL: sampler(dgl, "dgl_plain"),
        "DGL GraphBolt": sampler(dgl, "graphbolt"),
        "pyg-lib": sampler(pyg_lib, "pyg"),
    }
    goals = [Goal(DGL_FUSED, as_fast=3), Goal(DGL, as_fast=3)]
    return Comparison(f"Sample 1M edges, fan-out {fanouts}, one thread", contenders, goals, 5, (1_000_000, "edges"))


def sampling_on_two_slots(start: Start) -> Comparison:
    def sampler(who: str) -> Contender:
        return start(lambda: [ours(), "sample.py", who, graph(), "15,10,5", 200, "wall"])

    contenders = {US: sampler("two_slots"), "itself on one slot": sampler("one_slot")}
    return Comparison("Sample 1M edges, fan-out 15,10,5, two slots", contenders, [], 5, (1_000_000, "edges"))


def pulling(start: Start) -> Comparison:
    def puller(python: Callable[[], Path], who: str) -> Contender:
        return start(lambda: [python(), "pull.py", who, NODES, KEYS])

    contenders = {
        US: puller(ours, "table"),
        "ours over TCP, as between hosts": puller(ours, "table_over_tcp"),
        RPC: puller(ours, "rpc"),
        RPC_IN_PIECES: puller(ours, "rpc_in_pieces"),
        RPC_SHARED: puller(ours, "rpc_shared_memory"),
        "Redis": puller(redis, "redis_mget"),
        "numpy.take, in one process": puller(ours, "take"),
    }
    work = "Pull 100,000 rows of 64 floats from another process"
    return Comparison(
        work, contenders, [Goal(peer, as_fast=1.5) for peer in (RPC, RPC_IN_PIECES, RPC_SHARED)], 21, (KEYS, "keys")
    )


def pulling_more(start: Start) -> Growth:
    def puller(rows: int, keys: int) -> Contender:
        return start(lambda: [ours(), "pull.py", "table", rows, keys])

    return Growth("Pull from a server", "100,000 of 1M rows", puller(NODES, KEYS), puller(10 * NODES, 10 * KEYS))


def messaging(start: Start) -> Comparison:
    def echoed(who: str) -> Contender:
        return start(lambda: [ours(), "message.py", who, 1_000_000])

    contenders = {US: echoed("transport"), TCP: echoed("tcp"), "bare pyzmq": echoed("zeromq")}
    return Comparison("One-way 1 MB message", contenders, [Goal(TCP, at_most=1.5)], 21)


def training(start: Start) -> Comparison:
    contenders = {
        US: start(lambda: [ours(), "epoch.py", "trainer", graph()]),
        DGL: start(lambda: [dgl(), "epoch.py", "dgl", graph()]),
        "DGL, without dropout": start(lambda: [dgl(), "epoch.py", "dgl_without_dropout", graph()]),
    }
    return Comparison("One training epoch, one thread", contenders, [Goal(DGL, as_fast=1.3)], 3)


def stage_growth(stage: str, scratch: Path) -> Growth:
    def run(nodes: int) -> Contender:
        return lambda: run_once([ours(), "stage.py", stage, graph(nodes), scratch / str(nodes)])

    return Growth(
        f"The `{stage}` stage", "100,000 nodes, 2M edges", run(NODES // 10), run(NODES), 1 if stage == "prepare" else 3
    )


def measurements(scratch: Path) -> Iterator[Comparison | Growth]:
    samplings = [partial(sampling, fanouts) for fanouts in ("10,10", "15,10,5")]
    for measurement in (*samplings, sampling_on_two_slots, pulling, messaging, training, pulling_more):
        with ExitStack() as processes:
            yield measurement(partial(resident, processes, scratch))
    yield from (stage_growth(stage, scratch) for stage in ("prepare", "sample", "pull"))

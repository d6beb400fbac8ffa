"""Sampling, pulling, messages and training, beside their peers."""

import shutil
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..environments import HOME, from_conda_forge
from ..measuring import US, Comparison, Contender, Goal, Growth, LateFigure, alternate, median_s
from .processes import Command, resident, run_once

NODES, KEYS = 1_000_000, 100_000
FANOUTS = "10,10", "15,10,5"
DGL, DGL_FUSED = "DGL", "DGL, fused"
RPC, RPC_IN_PIECES, TCP = "torch.distributed.rpc", "torch.distributed.rpc, in pieces", "raw TCP"
TAKE, SCATTERED = "numpy.take, in one process", "ours, with keys scattered as hashes are"
Start = Callable[[Callable[[], Command]], Contender]


def ours() -> Path:
    """The interpreter that runs the benchmarks, since it has the `gnn` extra."""
    return Path(sys.executable)


def dgl() -> Path:
    return from_conda_forge("dgl", "dgl=2.2.1", "pytorch=*=cpu*", "pip", then_pip=["torchdata==0.7.1"]) / "python"


def pyg_lib() -> Path:
    """conda-forge's PyG brings the dependencies, and pip a newer PyG."""
    packages = "pyg-lib=0.4.0=cpu*", "pytorch_geometric", "pip"
    return from_conda_forge("pyg-lib", *packages, then_pip=["torch-geometric==2.8.1"]) / "python"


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


def sampling_lead(fanouts: str, scratch: Path) -> LateFigure:
    """Repeats `sampling` with new processes, since the ratio varies more between runs than within one."""

    def lead() -> float:
        with ExitStack() as processes:
            comparison = sampling(fanouts, partial(resident, processes, scratch))
            samples = alternate({name: comparison.contenders[name] for name in (US, DGL, DGL_FUSED)}, comparison.rounds)
        return min(median_s(samples[DGL]), median_s(samples[DGL_FUSED])) / median_s(samples[US])

    def measure(runs: int) -> str:
        leads = [lead() for _ in range(runs)]
        return (
            f"{min(leads):.1f}× to {max(leads):.1f}× in {runs} runs, with a median of {statistics.median(leads):.1f}×"
        )

    return LateFigure(f"The sampler's lead over DGL's best mode, fan-out {fanouts}", measure, 5)


def sampling_on_two_slots(start: Start) -> Comparison:
    def sampler(who: str) -> Contender:
        return start(lambda: [ours(), "sample.py", who, graph(), "15,10,5", 200, "wall"])

    contenders = {US: sampler("two_slots"), "itself on one slot": sampler("one_slot")}
    return Comparison("Sample 1M edges, fan-out 15,10,5, two slots", contenders, [], 5, (1_000_000, "edges"))


def puller(start: Start, who: str, python: Callable[[], Path] = ours) -> Contender:
    return start(lambda: [python(), "pull.py", who, NODES, KEYS])


def pulling_over_tcp(start: Start) -> Comparison:
    contenders = {
        US: puller(start, "table_over_tcp"),
        SCATTERED: puller(start, "scattered_keys_over_tcp"),
        RPC: puller(start, "rpc"),
        RPC_IN_PIECES: puller(start, "rpc_in_pieces"),
    }
    goals = [Goal(RPC, as_fast=2), Goal(RPC_IN_PIECES, as_fast=2)]
    return Comparison("Pull 100,000 rows of 64 floats over TCP", contenders, goals, 21, (KEYS, "keys"))


def pulling_on_one_host(start: Start) -> Comparison:
    contenders = {
        US: puller(start, "table"),
        SCATTERED: puller(start, "scattered_keys"),
        "ours, through a shared buffer": puller(start, "table_through_buffer"),
        TAKE: puller(start, "take"),
        f"{RPC_IN_PIECES}, shared memory": puller(start, "rpc_shared_memory"),
        "Redis": puller(start, "redis_mget", redis),
    }
    work = "Pull 100,000 rows of 64 floats on one host"
    return Comparison(work, contenders, [Goal(TAKE, at_most=1.5)], 21, (KEYS, "keys"))


def pulling_more(start: Start) -> Growth:
    def pull(rows: int, keys: int) -> Contender:
        return start(lambda: [ours(), "pull.py", "table", rows, keys])

    return Growth("Pull from a server", "100,000 of 1M rows", pull(NODES, KEYS), pull(10 * NODES, 10 * KEYS))


def messaging(start: Start) -> Comparison:
    def echoed(who: str) -> Contender:
        return start(lambda: [ours(), "message.py", who, 1_000_000])

    contenders = {US: echoed("transport"), TCP: echoed("tcp")}
    return Comparison("One-way 1 MB message", contenders, [Goal(TCP, at_most=1.3)], 21)


def training(dropout: float, start: Start) -> Comparison:
    def trainer(python: Callable[[], Path], who: str) -> Contender:
        return start(lambda: [python(), "epoch.py", who, graph(), dropout])

    peers = {
        "PyG, sparse blocks": trainer(pyg_lib, "pyg_sparse"),
        "PyG, `trim_to_layer`": trainer(pyg_lib, "pyg_trimmed"),
        DGL: trainer(dgl, "dgl"),
    }
    work = f"A GraphSAGE epoch, {f'dropout {dropout}' if dropout else 'no dropout'}, one thread"
    return Comparison(work, {US: trainer(ours, "trainer"), **peers}, [Goal(peer, as_fast=1.5) for peer in peers])


def preparing(cores: int, scratch: Path) -> Comparison:
    def preparer(who: str) -> Contender:
        return lambda: run_once([ours(), "preparing.py", who, graph(), scratch / "prepare", cores])

    peer = "PyArrow and SciPy, the edges alone, in memory"
    contenders = {
        US: preparer("stage"),
        peer: preparer("edges"),
        "the same with labels and features, to disk": preparer("everything"),
    }
    work = f"`prepare` 20M edges, {'one core' if cores == 1 else f'{cores} cores'}"
    return Comparison(work, contenders, [Goal(peer, at_most=2)], 3, peak_under_mb=1000)


def stage_growth(stage: str, scratch: Path, rounds: int, at_most: float | None = None) -> Growth:
    def run(nodes: int) -> Contender:
        if stage == "prepare":
            return lambda: run_once([ours(), "preparing.py", "stage", graph(nodes), scratch / "prepare", 1])
        return lambda: run_once([ours(), "stage.py", stage, graph(nodes), scratch / str(nodes)])

    return Growth(f"The `{stage}` stage", "100,000 nodes, 2M edges", run(NODES // 10), run(NODES), rounds, at_most)


def measurements(scratch: Path) -> Iterator[Comparison | Growth | LateFigure]:
    samplings = [partial(sampling, fanouts) for fanouts in FANOUTS]
    trainings = [partial(training, dropout) for dropout in (0.5, 0)]
    pullings = pulling_over_tcp, pulling_on_one_host, pulling_more
    for measurement in (*samplings, sampling_on_two_slots, *pullings, messaging, *trainings):
        with ExitStack() as processes:
            yield measurement(partial(resident, processes, scratch))
    yield from (sampling_lead(fanouts, scratch) for fanouts in FANOUTS)
    yield from (preparing(cores, scratch) for cores in (1, 2))
    yield stage_growth("prepare", scratch, rounds=3)
    yield stage_growth("sample", scratch, rounds=3)
    yield stage_growth("pull", scratch, rounds=7, at_most=12)

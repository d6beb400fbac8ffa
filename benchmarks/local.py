"""Whole commands that run short tasks on two slots of this machine."""

from collections.abc import Iterator
from pathlib import Path

from .environments import from_debian, from_pypi, ours
from .graphs import SNAKEMAKE_FLAGS, Graph, chain, fan
from .measuring import US, Contender, Mark, Race, Sample, timed


def running(graph: Graph, scratch: Path, *argv: object) -> Contender:
    def once() -> Sample:
        folder = graph.write(scratch)
        sample = timed(argv, cwd=folder)
        graph.check(folder)
        return sample

    return once


def measurements(scratch: Path) -> Iterator[Race]:
    commands = {
        US: (ours() / "submit", "pipeline.json", "--slots=2"),
        "make": (from_debian("make", "make"), "-j2", "--silent", "--no-builtin-rules"),
        "Snakemake": (from_pypi("snakemake", "snakemake") / "snakemake", *SNAKEMAKE_FLAGS, "--quiet=all"),
        "HyperQueue": (
            from_pypi("hyperqueue", "hyperqueue") / "python",
            Path(__file__).with_name("hyperqueue_client.py"),
        ),
    }

    def race(work: str, graph: Graph, *marks: Mark, rounds: int) -> Race:
        names = (US, *(mark.peer for mark in marks))
        return Race(work, {name: running(graph, scratch, *commands[name]) for name in names}, marks, rounds)

    yield race("1 → 5,000 chunks → 1", fan(5000), Mark("make", at_most=2), rounds=5)
    yield race("1 → 5,000 nodes → 1", fan(5000, as_chunks=False), Mark("make", at_most=2), rounds=5)
    yield race("1 → 1,000 chunks → 1", fan(1000), Mark("Snakemake", as_fast=8), Mark("HyperQueue"), rounds=3)
    yield race("A chain of 200 nodes", chain(200), Mark("Snakemake", as_fast=4), Mark("HyperQueue"), rounds=3)

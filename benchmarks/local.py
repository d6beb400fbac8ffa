"""Times whole commands that run short tasks on two slots of this machine."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .environments import from_debian, from_pypi, ours
from .graphs import SNAKEMAKE_FLAGS, Graph, chain, fan
from .measuring import US, Comparison, Contender, Goal, Sample, against_release, timed


def running(graph: Graph, scratch: Path, *argv: object) -> Contender:
    """A contender that runs the graph with this command, in a new folder each time."""

    def once() -> Sample:
        folder = graph.write(scratch)
        sample = timed(argv, cwd=folder)
        graph.check(folder)
        return sample

    return once


def submitting(graph: Graph, scratch: Path, submit: Path) -> Contender:
    """A contender that runs the graph with this `submit` program."""
    return running(graph, scratch, submit, "pipeline.json", "--slots=2")


def measurements(scratch: Path) -> Iterator[Comparison]:
    peer_commands = {
        "make": (from_debian("make", "make"), "-j2", "--silent", "--no-builtin-rules"),
        "Snakemake": (from_pypi("snakemake", "snakemake") / "snakemake", *SNAKEMAKE_FLAGS, "--quiet=all"),
        "HyperQueue": (
            from_pypi("hyperqueue", "hyperqueue") / "python",
            Path(__file__).with_name("hyperqueue_client.py"),
        ),
    }
    for work, graph, goals, rounds in (
        ("1 → 5,000 chunks → 1", fan(5000), [Goal("make", at_most=2)], 5),
        ("1 → 5,000 nodes → 1", fan(5000, as_chunks=False), [Goal("make", at_most=2)], 5),
        ("1 → 1,000 chunks → 1", fan(1000), [Goal("Snakemake", as_fast=8), Goal("HyperQueue")], 3),
        ("A chain of 200 nodes", chain(200), [Goal("Snakemake", as_fast=4), Goal("HyperQueue")], 3),
    ):
        peers = {goal.peer: running(graph, scratch, *peer_commands[goal.peer]) for goal in goals}
        yield Comparison(work, {US: submitting(graph, scratch, ours() / "submit"), **peers}, goals, rounds)
        yield from against_release(work, partial(submitting, graph, scratch))

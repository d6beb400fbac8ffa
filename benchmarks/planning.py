"""Compares `submit plan` with Snakemake's dry run of the same number of jobs."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .environments import from_pypi, ours
from .graphs import SNAKEMAKE_FLAGS, Graph, fan
from .measuring import US, Comparison, Contender, Goal, Sample, against_release, timed


def planning(graph: Graph, scratch: Path, submit: Path) -> Contender:
    """A contender that plans the graph with this `submit` program."""

    def once() -> Sample:
        sample = timed([submit, "plan", "pipeline.json"], cwd=graph.write(scratch))
        assert f" {len(graph.prerequisites):,} tasks" in sample.output
        assert len(sample.output.splitlines()) == 2 + len(graph.nodes)
        return sample

    return once


def _dry_run(graph: Graph, scratch: Path) -> Contender:
    def once() -> Sample:
        snakemake = from_pypi("snakemake", "snakemake") / "snakemake"
        sample = timed([snakemake, "--dry-run", *SNAKEMAKE_FLAGS, "--quiet=rules"], cwd=graph.write(scratch))
        assert re.search(rf"^total +{len(graph.prerequisites)}$", sample.output, re.MULTILINE)
        return sample

    return once


def measurements(scratch: Path) -> Iterator[Comparison]:
    for work, graph, as_fast in (
        ("Plan 100,000 chunks", fan(100_000), 100),
        ("Plan 10,000 nodes", fan(10_000, as_chunks=False), 8),
    ):
        contenders = {US: planning(graph, scratch, ours() / "submit"), "Snakemake": _dry_run(graph, scratch)}
        yield Comparison(work, contenders, [Goal("Snakemake", as_fast)], rounds=3)
        yield from against_release(work, partial(planning, graph, scratch))

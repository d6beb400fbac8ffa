"""Measures time and memory at the usual size, and at ten times that size."""

from collections.abc import Iterator
from pathlib import Path

from .environments import ours
from .finished_runs import finished, run_chunks, status
from .graphs import fan
from .local import submitting
from .measuring import Contender, Growth, Sample, timed
from .planning import planning


def _rerun(chunks: int) -> Contender:
    def once() -> Sample:
        sample = timed([ours() / "submit", "pipeline.json"], cwd=finished(chunks))
        assert f"{chunks:,} reused" in sample.output
        return sample

    return once


def measurements(scratch: Path) -> Iterator[Growth]:
    submit = ours() / "submit"
    for work, size, contender, rounds in (
        ("Plan chunks", 100_000, lambda count: planning(fan(count), scratch, submit), 3),
        ("Plan nodes", 10_000, lambda count: planning(fan(count, as_chunks=False), scratch, submit), 3),
        ("Run chunks", 10_000, lambda count: lambda: run_chunks(count)[1], 1),
        ("Run nodes", 1000, lambda count: submitting(fan(count, as_chunks=False), scratch, submit), 3),
        ("`status`", 10_000, status, 3),
        ("`status --json`", 10_000, lambda count: status(count, as_json=True), 3),
        ("Rerun with nothing to do", 10_000, _rerun, 3),
    ):
        yield Growth(work, f"{size:,}", contender(size), contender(10 * size), rounds)

"""Compares the commands that must answer quickly with a Python that starts and does nothing."""

import json
import subprocess
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .environments import ours
from .finished_runs import status
from .measuring import US, Comparison, Goal, Sample, timed
from .runner_job import RunnerJob

BARE_PYTHON = "python -c pass"


def _bare_python() -> Sample:
    return timed([ours() / "python", "-c", "pass"], peak=False)


def _help() -> Sample:
    sample = timed([ours() / "submit", "--help"], peak=False)
    assert "status" in sample.output and "train" in sample.output
    return sample


def measurements(scratch: Path) -> Iterator[Comparison]:
    def runner() -> Sample:
        job = RunnerJob(scratch, chunks=1)
        began = time.time()
        timed(job.argv, peak=False)
        return Sample(job.attempts()[0].started - began)

    @cache
    def run_that_failed() -> Path:
        nodes = {"many": {"command": ["true"], "chunks": 100_000}, "last": {"command": ["false"], "needs": "many"}}
        (scratch / "pipeline.json").write_text(json.dumps({"nodes": nodes}))
        subprocess.run([ours() / "submit", "pipeline.json"], cwd=scratch, capture_output=True)
        return scratch

    def failed_status() -> Sample:
        sample = timed([ours() / "submit", "status"], cwd=run_that_failed(), peak=False)
        assert "100,000/100,000" in sample.output and "last[0]" in sample.output
        return sample

    for work, contender, at_most in (
        ("`status` of 100,000 finished chunks", status(100_000, peak=False), 40),
        ("The same, in a run that then failed", failed_status, 40),
        ("`--help`", _help, 8),
        ("A cluster's runner, until its first task starts", runner, 3),
    ):
        yield Comparison(
            work, {US: contender, BARE_PYTHON: _bare_python}, [Goal(BARE_PYTHON, at_most=at_most)], rounds=31
        )

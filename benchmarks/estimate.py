"""Compares the estimate of a real run, half-way through, with the time that the run then took."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest

from submitter import Pipeline
from tests.clusters.slurm import Slurm

from .measuring import Figure
from .slurm import FOR_SHORT_JOBS, cluster

CHUNKS, SECONDS, AT_ONCE, MAX_ERROR = 40, 3, 4, 0.25


def error_at_half_way(folder: Path, profile: dict[str, object]) -> tuple[float, float]:
    """Return the estimate and the truth, in seconds."""
    (folder / "profile.json").write_text(json.dumps(profile))
    pipeline = Pipeline("steady", folder=folder)
    pipeline.add("frames", ["sleep", str(SECONDS)], chunks=CHUNKS, resources={"slots": 1, "memory": "100M"})
    run, estimates = pipeline.submit(engine=folder / "profile.json"), []
    while (status := run.status()).is_live:
        estimates.append((status.elapsed_s, status.remaining_s))
        time.sleep(0.5)
    length_s = status.check().elapsed_s
    elapsed_s, remaining_s = min(estimates, key=lambda entry: abs(entry[0] - length_s / 2))
    return remaining_s, length_s - elapsed_s


class Accuracy(NamedTuple):
    """A row of the table of single figures, which is measured only if it is asked for."""

    what: str
    scratch: Path
    profile: dict[str, object]

    HEADINGS = Figure.HEADINGS

    def _measure(self) -> tuple[float, float]:
        if self.profile["engine"] == "local":
            with patch.dict(os.environ, XDG_STATE_HOME=str(self.scratch)):
                return error_at_half_way(Path(tempfile.mkdtemp(dir=self.scratch)), self.profile)
        with cluster(self.scratch, FOR_SHORT_JOBS) as (slurm, folder, env), patch.dict(os.environ, env):
            # This leaves the one host that has four slots.
            slurm.run("scontrol", "update", "partition=main", "nodes=ws01")
            return error_at_half_way(folder, self.profile)

    def rows(self, rounds: int | None) -> Iterator[list[str]]:
        samples = [self._measure() for _ in range(rounds or 2)]
        estimate_s, truth_s = max(samples, key=lambda sample: abs(sample[0] / sample[1] - 1))
        error = estimate_s / truth_s - 1
        verdict = "met" if abs(error) <= MAX_ERROR else "**missed**"
        value = f"{estimate_s:.1f} s for {truth_s:.1f} s ({error:+.0%}), the worst of {len(samples)}"
        yield [self.what, f"{value}; within {MAX_ERROR:.0%}: {verdict}"]


def measurements(scratch: Path) -> Iterator[Accuracy]:
    what = f"Estimate at half-way, {CHUNKS} chunks of {SECONDS} s on {AT_ONCE} slots"
    yield Accuracy(f"{what}, local", scratch, {"engine": "local", "options": {"slots": AT_ONCE}})
    try:
        Slurm.check_requirements()
    except pytest.skip.Exception as reason:
        print(f"Slurm is not measured: {reason}", file=sys.stderr)
        return
    yield Accuracy(f"{what}, Slurm", scratch, {"engine": "slurm"})
    yield Accuracy(f"{what}, Slurm with bundles", scratch, {"engine": "slurm", "bundle": {"slots": AT_ONCE}})

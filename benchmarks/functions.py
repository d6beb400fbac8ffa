"""Times whole scripts that call a short Python function many times on two slots, and fetch its values."""

import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .environments import from_pypi, ours
from .measuring import US, Comparison, Contender, Goal, Sample, timed

CALLS = 1000

FUNCTION = """
def square(number):
    return number * number
"""
OURS = f"""
from submitter import Pipeline

pipeline = Pipeline("squares")
squares = pipeline.map(square, range({CALLS}))
print(pipeline.submit(slots=2).result(squares))
"""
# The local executor has no limit on running jobs, and `result` looks only once a second, so the script does the pacing.
# `_throttling` would put 0.2 s between submissions.
JOB_PER_CALL = f"""
import time
import submitit

executor = submitit.LocalExecutor("logs")
executor._throttling = 0
jobs, running = [], []
for number in range({CALLS}):
    while len(running := [job for job in running if not job.done()]) == 2:
        time.sleep(0.002)
    jobs.append(executor.submit(square, number))
    running.append(jobs[-1])
while not all(job.done() for job in running):
    time.sleep(0.002)
print([job.result() for job in jobs])
"""
JOB_PER_SLOT = f"""
import time
import submitit

executor = submitit.LocalExecutor("logs")
executor._throttling = 0
halves = [submitit.helpers.FunctionSequence() for _ in range(2)]
for number in range({CALLS}):
    halves[2 * number // {CALLS}].add(square, number)
jobs = [executor.submit(half) for half in halves]
while not all(job.done() for job in jobs):
    time.sleep(0.002)
print([value for job in jobs for value in job.result()])
"""


def _calling(script: str, scratch: Path, python: Path) -> Contender:
    """A contender that runs the script with this Python, in a new folder each time."""

    def once() -> Sample:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        (folder / "squares.py").write_text(FUNCTION + script)
        sample = timed([python, "squares.py"], cwd=folder, peak=False)
        assert sample.output == f"{[number * number for number in range(CALLS)]}\n"
        return sample

    return once


def measurements(scratch: Path) -> Iterator[Comparison]:
    peer = from_pypi("submitit", "submitit") / "python"
    contenders = {
        US: _calling(OURS, scratch, ours() / "python"),
        # It takes minutes, so one run stands for every round.
        "submitit": cache(_calling(JOB_PER_CALL, scratch, peer)),
        "submitit, all calls in two jobs": _calling(JOB_PER_SLOT, scratch, peer),
    }
    yield Comparison(f"{CALLS:,} short function calls", contenders, [Goal("submitit", as_fast=10)])

"""Times short chunks and large submissions on real Slurm. Each sample gets a new cluster."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.clusters.slurm import Slurm

from .environments import ours
from .measuring import US, Comparison, Goal, Sample, timed

CHUNKS, PACK, NODES = 1000, 100, 10
FOR_SHORT_JOBS = "sched_interval=1,sched_min_interval=0,batch_sched_delay=0,default_queue_depth=1000,bf_interval=1"
FOR_SUBMITTING = "defer"
"""With this scheduler parameter, the controller does not try to start each job as it arrives."""
ARRAY, SBATCH_EACH = "plain array", "one sbatch per task"

# Several copies of this loop run at once. Copy $1 of $2 submits the chains of chunks $1, $1 + $2, and so on.
SBATCH_LOOP = f"""
for ((chunk = $1; chunk < {CHUNKS}; chunk += $2)); do
  previous=
  for ((node = 0; node < {NODES}; node++)); do
    previous=$(sbatch --parsable --output=/dev/null ${{previous:+--dependency=afterok:$previous}} --wrap=true) || exit
  done
done
"""


@contextmanager
def cluster(scratch: Path, parameters: str) -> Iterator[tuple[Slurm, Path, dict[str, str]]]:
    """Start a cluster, and yield it with an empty folder and the environment variables to use it."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    with Slurm(SCHED_PARAMS=parameters, EXTRA_CONF="MaxJobCount=20000", ENFORCE_MEMORY="") as slurm:
        own = {"XDG_CONFIG_HOME": str(folder / "config"), "XDG_STATE_HOME": str(folder / "state")}
        yield slurm, folder, os.environ | slurm.env | own


def submit_command(folder: Path, nodes: dict[str, object]) -> list[object]:
    defaults = {"resources": {"slots": 1, "memory": "100M"}}
    (folder / "pipeline.json").write_text(json.dumps({"defaults": defaults, "nodes": nodes}))
    return [ours() / "submit", "pipeline.json", "--engine", "slurm"]


def short_chunks(scratch: Path, pack: int | str | None) -> Sample:
    """Time from the command's start until the last chunk has made its file. Without `pack`, use a plain job array."""
    with cluster(scratch, FOR_SHORT_JOBS) as (slurm, folder, env):
        (folder / "made").mkdir()
        argv = [
            "sbatch",
            f"--array=0-{CHUNKS - 1}",
            "--output=/dev/null",
            "--wrap=exec touch made/$SLURM_ARRAY_TASK_ID",
        ]
        if pack:
            node = {"command": ["touch", "made/{{ chunk.index }}"], "chunks": CHUNKS, "pack": pack}
            argv = submit_command(folder, {"touch": node})
        began = time.time()
        timed(argv, folder, env)
        while slurm.run("squeue", "--noheader"):
            time.sleep(1)
        made = {path.name: path.stat().st_mtime for path in (folder / "made").iterdir()}
        assert made.keys() == set(map(str, range(CHUNKS))), f"{len(made)} files were made"
        if pack:
            assert json.loads(timed([argv[0], "status", "--json"], folder, env).output)["state"] == "succeeded"
        return Sample(max(made.values()) - began)


def submission(scratch: Path, by_us: bool) -> Sample:
    """Time the submission to a partition that starts no jobs. Each chunk needs the same chunk of the node before."""
    with cluster(scratch, FOR_SUBMITTING) as (slurm, folder, env):
        slurm.run("scontrol", "update", "partition=main", "state=down")
        loops = len(os.sched_getaffinity(0))
        argv = ["bash", "-c", f'seq 0 {loops - 1} | xargs -P{loops} -I@ bash -c "$0" loop @ {loops}', SBATCH_LOOP]
        if by_us:
            first = {"command": "true", "chunks": CHUNKS, "pack": 1}
            later = {f"n{index}": first | {"needs_each": f"n{index - 1}"} for index in range(1, NODES)}
            argv = submit_command(folder, {"n0": first, **later})
        sample = timed(argv, folder, env)
        tasks = [line for line in slurm.queue("%j %T") if ".follow-up." not in line]
        assert len(tasks) == NODES * CHUNKS and all(line.endswith(" PENDING") for line in tasks), len(tasks)
        return Sample(sample.seconds)


def measurements(scratch: Path) -> Iterator[Comparison]:
    try:
        Slurm.check_requirements()
    except pytest.skip.Exception as reason:
        print(f"Slurm is not measured: {reason}", file=sys.stderr)
        return
    packs = {US: PACK, 'ours with `pack: "auto"`, first run': "auto", ARRAY: None}
    yield Comparison(
        f"Slurm, {CHUNKS:,} short chunks in packs of {PACK}",
        {name: partial(short_chunks, scratch, pack) for name, pack in packs.items()},
        [Goal(ARRAY, as_fast=5)],
        rounds=3,
    )
    yield Comparison(
        f"Slurm, submit {NODES} nodes of {CHUNKS:,} chunks",
        {US: partial(submission, scratch, by_us=True), SBATCH_EACH: partial(submission, scratch, by_us=False)},
        [Goal(SBATCH_EACH, as_fast=30)],
        rounds=2,
    )

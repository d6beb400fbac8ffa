"""Times bundles on real Slurm where each job starts late. Tasks sleep, and each sample gets a new cluster."""

import heapq
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.clusters.slurm import Slurm

from .environments import DATA, from_debian, from_pypi, ours
from .graphs import SNAKEMAKE_FLAGS
from .measuring import US, Comparison, Figure, Goal, Sample, timed

LATE_S, SLOTS, GRAPH_S, MOST_JOBS = 10, 16, 10, 5
CHUNKS, BUNDLES, BUNDLE_SLOTS, WORK_PER_SLOT_S = 2000, 4, 8, 60
SNAKEMAKE_LIMIT_S, LIMIT_S = 420, 900
GRAPHS = {
    "1000genome": "1000genome-chameleon-8ch-250k-001.json",
    "montage": "montage-chameleon-2mass-005d-001.json",
    "sarek": "sarek-dirt02-001.json",
}
HYPERQUEUE, BOUND, IN_ORDER = "HyperQueue", "the lower bound", "in order, with no overhead"
PEERS = Path(__file__).with_name("peers")

# No contender is told how long a task takes.
TASK = """echo "${EPOCHREALTIME/,/.}" >> "made/$1"
read -r seconds < "seconds/$1"
sleep "$seconds"
echo "${EPOCHREALTIME/,/.}" >> "made/$1"
"""


class LateFigure(NamedTuple):
    """A Figure that is measured only if its row is asked for."""

    what: str
    measure: Callable[[], str]

    HEADINGS = Figure.HEADINGS

    def rows(self, rounds: int | None) -> Iterator[list[str]]:
        yield [self.what, self.measure()]


class Work(NamedTuple):
    """Each task's parents and length, and the same tasks as our pipeline's nodes."""

    parents: dict[str, list[str]]
    seconds: dict[str, float]
    nodes: dict[str, object]

    def least_s(self, slots: int) -> float:
        """The longer of the critical path and the work for each slot."""
        ends: dict[str, float] = {}
        for task in TopologicalSorter(self.parents).static_order():
            ends[task] = self.seconds[task] + max((ends[parent] for parent in self.parents[task]), default=0)
        return max(*ends.values(), sum(self.seconds.values()) / slots)

    def last_end(self, folder: Path) -> float:
        """Check that every task ran once and after its parents, and return when the last one ended."""
        times = {path.name: list(map(float, path.read_text().split())) for path in (folder / "made").iterdir()}
        assert times.keys() == self.parents.keys(), f"{len(times)} of {len(self.parents)} tasks ran"
        assert all(len(pair) == 2 for pair in times.values()), "a task ran twice, or did not end"
        assert all(times[parent][1] <= times[task][0] for task in times for parent in self.parents[task])
        return max(end for _, end in times.values())


def recorded(path: Path) -> Work:
    """A WfFormat graph, with its run times scaled so that it needs GRAPH_S on SLOTS."""
    workflow = json.loads(path.read_text())["workflow"]
    parents = {task["id"]: task["parents"] for task in workflow["specification"]["tasks"]}
    seconds = {task["id"]: task["runtimeInSeconds"] for task in workflow["execution"]["tasks"]}
    nodes = {task: {"command": ["bash", "task.sh", task], "needs": needs} for task, needs in parents.items()}
    scale = GRAPH_S / Work(parents, seconds, nodes).least_s(SLOTS)
    return Work(parents, {task: length * scale for task, length in seconds.items()}, nodes)


def uneven() -> Work:
    """Chunks with log-normal lengths, in random order."""
    rng = random.Random(0)
    lengths = [rng.lognormvariate(0, 1.25) for _ in range(CHUNKS)]
    scale = WORK_PER_SLOT_S * BUNDLES * BUNDLE_SLOTS / sum(lengths)
    seconds = {str(chunk): length * scale for chunk, length in enumerate(lengths)}
    node = {"command": ["bash", "task.sh", "{{ chunk.index }}"], "chunks": CHUNKS}
    return Work({chunk: [] for chunk in seconds}, seconds, {"uneven": node})


def in_order_s(work: Work, slots: int) -> float:
    """The time for independent tasks if each takes the first free slot. To do better, one must know their lengths."""
    free_at = [0.0] * slots
    for length in work.seconds.values():
        heapq.heapreplace(free_at, free_at[0] + length)
    return max(free_at)


class Trial(NamedTuple):
    slurm: Slurm
    folder: Path
    env: dict[str, str]

    def run(self, *argv: object) -> float:
        """Run a command, wait until the queue is empty, and return when the command began."""
        began = time.time()
        timed(argv, self.folder, self.env, peak=False)
        while queue := self.slurm.queue():
            assert time.time() < began + LIMIT_S, queue
            time.sleep(1)
        return began

    def submit(self, work: Work, slots: object, **profile: object) -> float:
        """Like `run`, for our own pipeline."""
        defaults = {"resources": {"slots": slots, "memory": "100M"}}
        (self.folder / "pipeline.json").write_text(json.dumps({"defaults": defaults, "nodes": work.nodes}))
        (self.folder / "profile.json").write_text(json.dumps({"engine": "slurm", **profile}))
        began = self.run(submit := ours() / "submit", "pipeline.json", "--engine", "profile.json")
        assert json.loads(timed([submit, "status", "--json"], self.folder, self.env).output)["state"] == "succeeded"
        return began


@contextmanager
def trial(scratch: Path, work: Work, late_s: int = LATE_S) -> Iterator[Trial]:
    """Write the tasks into a new folder, and start a cluster."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for name in ("made", "seconds"):
        (folder / name).mkdir()
    for task, length in work.seconds.items():
        (folder / "seconds" / task).write_text(f"{length:.4f}\n")
    (folder / "task.sh").write_text(TASK)
    (folder / "graph.json").write_text(json.dumps(work.parents))
    prolog = _script(folder / "prolog", f"exec /bin/sleep {late_s}")
    with Slurm(EXTRA_CONF=f"PrologSlurmctld={prolog}" if late_s else "", ENFORCE_MEMORY="", MIN_JOB_AGE=3600) as slurm:
        own = {"XDG_CONFIG_HOME": str(folder / "config"), "XDG_STATE_HOME": str(folder / "state")}
        yield Trial(slurm, folder, os.environ | slurm.env | own)


def _script(path: Path, lines: str) -> Path:
    path.write_text(f"#!/bin/sh\n{lines}\n")
    path.chmod(0o755)
    return path


class Bundled:
    """Our contender. It also keeps each round's number of jobs, and the time until its run closed."""

    def __init__(self, scratch: Path, work: Work, bundle: Mapping[str, object]) -> None:
        self._scratch, self._work, self._bundle = scratch, work, bundle
        self._rounds: list[tuple[int, float]] = []

    def __call__(self) -> Sample:
        with trial(self._scratch, self._work) as this:
            began = this.submit(self._work, 1, bundle=self._bundle)
            jobs = this.slurm.run("squeue", "--noheader", "--array", "--states=all").splitlines()
            closed = max(entry.stat().st_mtime for entry in this.folder.glob(".submit/runs/*/ledger/*"))
            self._rounds.append((len(jobs), closed - began))
            return Sample(self._work.last_end(this.folder) - began)

    def costs(self, most_jobs: int | None = None) -> str:
        if not self._rounds:
            self()
        jobs, closed_s = max(jobs for jobs, _ in self._rounds), statistics.median(s for _, s in self._rounds)
        goal = f" (at most {most_jobs}: {'met' if jobs <= most_jobs else '**missed**'})" if most_jobs else ""
        return f"{jobs}{goal}; {closed_s:.1f} s"


def hyperqueue(scratch: Path, work: Work) -> Sample:
    command = f"exec {from_pypi('hyperqueue', 'hyperqueue') / 'python'} {PEERS / 'graph_hyperqueue.py'}"
    with trial(scratch, work) as this:
        began = this.run("sbatch", f"--cpus-per-task={SLOTS}", "--time=60", "--wrap", command)
        return Sample(work.last_end(this.folder) - began)


def snakemake(scratch: Path, work: Work) -> str:
    """One round, in which Snakemake may use the whole cluster, and asks for its jobs' states every second."""
    programs = from_pypi("snakemake-slurm", "snakemake", "snakemake-executor-plugin-slurm")
    argv = [programs / "snakemake", f"--snakefile={PEERS / 'graph.smk'}", *SNAKEMAKE_FLAGS, "--cores=64", "--jobs=64"]
    argv += ["--executor=slurm", "--slurm-no-account", "--slurm-status-command=squeue", "--slurm-status-attempts=1"]
    argv += ["--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1"]
    with trial(scratch, work) as this:
        # The executor drops SLURM_CONF in its jobs, and Slurm's commands would then look for a controller through DNS.
        (this.folder / "bin").mkdir()
        for name in ("srun", "sacct", *this.slurm.programs):
            _script(this.folder / "bin" / name, f'SLURM_CONF={this.env["SLURM_CONF"]} exec {shutil.which(name)} "$@"')
        env, began = this.env | {"PATH": f"{this.folder / 'bin'}:{this.env['PATH']}"}, time.time()
        with suppress(subprocess.TimeoutExpired):
            done = subprocess.run(argv, cwd=this.folder, env=env, capture_output=True, timeout=SNAKEMAKE_LIMIT_S)
            assert done.returncode == 0, done.stderr.decode()[-3000:]
            return f"{work.last_end(this.folder) - began:.0f} s"
        started = len(os.listdir(this.folder / "made"))
        return f"stopped after {SNAKEMAKE_LIMIT_S} s, with {started} of {len(work.parents)} tasks started"


def runner_cpu_s(scratch: Path, work: Work, elastic: bool) -> float:
    """The CPU time for each task of the runners and all that they start, without bundles and on an idle cluster."""
    with trial(scratch, work, late_s=0) as this:
        timer = f'{from_debian("time", "time")} --append --output={this.folder}/cpu --format="%U %S $SLURM_JOB_NAME"'
        # A runner starts this script again, and its own time includes that.
        lines = f'[ "$TIMED_JOB" = "$SLURM_JOB_ID" ] || timer={this.folder}/timer\nexport TIMED_JOB=$SLURM_JOB_ID'
        _script(this.folder / "timer", f'exec {timer} "$@"')
        python = _script(this.folder / "python", f'{lines}\nexec $timer {ours() / "python"} "$@"')
        this.submit(work, [1, 4], options={"elastic": elastic, "python": str(python)})
        work.last_end(this.folder)
        rows = [line.split() for line in (this.folder / "cpu").read_text().splitlines() if line[0].isdigit()]
        runners = [float(user) + float(system) for user, system, job in rows if job.split(".")[1] in work.parents]
        assert len(runners) == len(work.parents), len(runners)
        return statistics.mean(runners)


def elastic_cost(scratch: Path, work: Work) -> str:
    return "{:.2f} s, against {:.2f} s without".format(*(runner_cpu_s(scratch, work, on) for on in (True, False)))


def measurements(scratch: Path) -> Iterator[Comparison | LateFigure]:
    try:
        Slurm.check_requirements()
    except pytest.skip.Exception as reason:
        print(f"Bundles are not measured: {reason}", file=sys.stderr)
        return
    costs = "our Slurm jobs, helpers included; time until the run has closed"
    data = DATA / "workflows"
    for name, file in GRAPHS.items():
        if not (data / file).exists():
            print(f"{data / file} is absent, and is not measured. SUBMIT_TEST_DATA names the folder.", file=sys.stderr)
            continue
        work = recorded(data / file)
        title = f"Busy Slurm, {name} ({len(work.parents)} tasks)"
        us = Bundled(scratch, work, {"slots": SLOTS, "time": "1h", "max_jobs": 1})
        peers = {HYPERQUEUE: partial(hyperqueue, scratch, work), BOUND: partial(Sample, LATE_S + work.least_s(SLOTS))}
        yield Comparison(f"{title}, in a bundle", {US: us, **peers}, [Goal(HYPERQUEUE, at_most=1.15)], rounds=3)
        yield LateFigure(f"{title}, in a bundle: {costs}", partial(us.costs, MOST_JOBS))
        yield LateFigure(f"{title}: Snakemake with its Slurm executor", partial(snakemake, scratch, work))
        if name == "montage":
            what = "Idle Slurm, montage with elastic sizing: CPU time a task in runners"
            yield LateFigure(what, partial(elastic_cost, scratch, work))

    work, slots = uneven(), BUNDLES * BUNDLE_SLOTS
    title = f"Busy Slurm, {CHUNKS:,} uneven chunks in {BUNDLES} bundles"
    us = Bundled(scratch, work, {"slots": BUNDLE_SLOTS, "max_jobs": BUNDLES})
    limits = {BOUND: work.least_s(slots), IN_ORDER: in_order_s(work, slots)}
    contenders = {US: us, **{name: partial(Sample, LATE_S + seconds) for name, seconds in limits.items()}}
    yield Comparison(title, contenders, [Goal(BOUND, at_most=1.2)], rounds=3)
    yield LateFigure(f"{title}: {costs}", us.costs)

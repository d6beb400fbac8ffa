"""Runs `prepare`, `sample`, `pull` and an epoch once, on a graph whose features exceed a cap on memory."""

import os
import re
import resource
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .measuring import Figure, timed
from .stages.processes import SCRIPTS, Command, run_once

NODES = int(os.environ.get("LARGE_GRAPH_NODES", "10_000_000"))
CAP_MB = int(os.environ.get("LARGE_GRAPH_CAP_MB", "4096"))
STEPS = {"prepare": "`prepare`", "sample": "`sample`, one epoch", "pull": "`pull`", "epoch": "A GraphSAGE epoch"}
MB, POLL_S = 2**20, 0.05


class CappedStep(NamedTuple):
    work: str
    seconds: float
    own_peak: int
    total_peak: int
    read: int

    HEADINGS = ("Step", "Time", "Peak", "Peak with cached files", "Read from disk")

    def rows(self, rounds: int | None) -> Iterator[list[str]]:
        sizes = (f"{size / MB:,.0f} MB" for size in (self.own_peak, self.total_peak, self.read))
        yield [self.work, f"{self.seconds:.1f} s", *sizes]


@contextmanager
def _capped_group() -> Iterator[Path]:
    """Create a control group, whose cap counts cached files too. It is inside our own, so that one's limits hold."""
    if not (own := re.search(r"^\d+:memory:/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)):
        sys.exit("large_graph needs the memory controller of cgroup v1, which this system does not have.")
    group = Path("/sys/fs/cgroup/memory", own[1], f"bench-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        sys.exit(f"large_graph cannot create a control group: {error}. Run it as root.")
    try:
        (group / "memory.limit_in_bytes").write_text(str(CAP_MB * MB))
        (group / "memory.swappiness").write_text("0")
        yield group
    finally:
        group.rmdir()


def _uncache(folder: Path) -> None:
    """Drop the files from the system's cache, since pages that are already there would not count towards the cap."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _run_capped(work: str, command: Command) -> CappedStep:
    blocks_before, own_peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock, 0
    with _capped_group() as group, ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_once, ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs", *command])
        while wait([running], POLL_S).not_done:
            own_peak = max(own_peak, int(re.search(r"\brss (\d+)", (group / "memory.stat").read_text())[1]))
        total_peak = int((group / "memory.max_usage_in_bytes").read_text())
    read = 512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - blocks_before)
    return CappedStep(work, running.result().seconds, own_peak, total_peak, read)


def measurements(scratch: Path) -> Iterator[Figure | CappedStep]:
    with _capped_group():
        pass  # a system that refuses says so before the graph is generated
    run_once([sys.executable, "make_large_graph.py", scratch / "data", NODES])
    edges, features = ((scratch / "data" / name).stat().st_size / MB for name in ("edges.csv", "features.npy"))
    sizes = f"{NODES:,} nodes, {edges:,.0f} MB of edges and {features:,.0f} MB of features"
    yield Figure("The large graph", f"{sizes}, under a cap of {CAP_MB:,} MB")
    for step, work in STEPS.items():
        _uncache(scratch)
        measured = _run_capped(work, [sys.executable, "large.py", step, scratch])
        if step != "epoch":  # which checks its own loss
            timed([sys.executable, "large.py", f"check_{step}", scratch], SCRIPTS, peak=False)
        yield measured

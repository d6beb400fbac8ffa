"""Counts the files and the file system calls that each additional task costs. Both are slow on NFS and Lustre."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .environments import from_debian, ours
from .measuring import Figure, timed
from .runner_job import RunnerJob

FEWER, MORE = 100, 300
"""Two numbers of tasks. The difference between their counts leaves out what a run costs only once."""
_KINDS = {"read": "reads", "write": "writes", "fsync": "syncs"}
"""Every other traced call is a metadata call."""


def _count(argv: Sequence[object], cwd: Path, under: object) -> Counter[str]:
    """Run a command with strace, and count its calls and new files in the folder `under`."""
    before = len(list(Path(under).rglob("*")))
    with tempfile.NamedTemporaryFile("r") as trace:
        calls = "--trace=%file,%stat,%fstat,getdents64,read,write,fsync"
        timed([from_debian("strace", "strace"), "-f", "-y", "-s0", calls, "-o", trace.name, *argv], cwd, peak=False)
        # Match on the first argument that names a file. In `openat(AT_FDCWD, ...)`, that is the second argument.
        named = re.findall(
            rf'^\d+ +(\w+)\((?:AT_FDCWD[^,]*, |""\.*, )?\d*["<]{re.escape(str(under))}', trace.read(), re.M
        )
    counts = Counter(_KINDS.get(call, "metadata calls") for call in named)
    counts["files and folders"] = len(list(Path(under).rglob("*"))) - before
    return counts


def _format_counts(counts: Counter[str], tasks: int = 1) -> str:
    kinds = ("files and folders", "metadata calls", "reads", "writes", "syncs")
    return ", ".join(f"{round(counts[kind] / tasks, 1):g} {kind}" for kind in kinds)


def _per_task(count: Callable[[int], Counter[str]]) -> str:
    return _format_counts(count(MORE) - count(FEWER), MORE - FEWER)


def measurements(scratch: Path) -> Iterator[Figure]:
    def local(nodes: dict[str, object]) -> Counter[str]:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        (folder / "pipeline.json").write_text(json.dumps({"nodes": nodes}))
        return _count([ours() / "submit", "pipeline.json"], folder, folder / ".submit")

    def cluster(chunks: int, *, of_installation: bool = False) -> Counter[str]:
        job = RunnerJob(scratch, chunks)
        counts = _count(job.argv, scratch, ours().parent if of_installation else job.work)
        assert len(job.attempts()) == chunks
        return counts

    silent, printing = {"command": ["true"]}, {"command": ["echo", "hello"]}
    yield Figure("Local, a silent chunk", _per_task(lambda count: local({"node": {**silent, "chunks": count}})))
    yield Figure("Local, a chunk with a log", _per_task(lambda count: local({"node": {**printing, "chunks": count}})))
    writing = {"command": ["cp", "pipeline.json", "{{ chunk.out }}/f"]}
    yield Figure(
        "Local, a chunk that copies a file to its folder",
        _per_task(lambda count: local({"node": {**writing, "chunks": count}})),
    )
    yield Figure("Local, a silent node", _per_task(lambda count: local(dict.fromkeys(map(str, range(count)), silent))))
    yield Figure("Cluster, a silent chunk in a pack", _per_task(cluster))
    yield Figure("Cluster, a silent chunk in a job of its own", _format_counts(cluster(1)))
    yield Figure("Cluster, each job, in the Python environment", _format_counts(cluster(1, of_installation=True)))

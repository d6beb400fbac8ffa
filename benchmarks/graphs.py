"""The graphs of `touch` tasks that the benchmarks run, as each contender's users would write them."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

SNAKEMAKE_FLAGS = (
    "--cores=2",
    "--scheduler=greedy",
    "--scheduler-greedy-omit-prioritize-by-temp-and-input",
    "--max-jobs-per-timespan=1000000/1s",
    "--drop-metadata",
    "--ignore-incomplete",
    "--nolock",
)
"""Snakemake's fastest settings: no solver, no rate limit and no record of provenance."""


class Graph(NamedTuple):
    """One graph in three forms: plain prerequisites, our pipeline's nodes, and Snakemake's rules."""

    prerequisites: dict[str, list[str]]
    """The tasks that each task needs. A task creates `made/NAME`. The last one depends on all the others."""
    nodes: dict[str, object]
    rules: str

    def write(self, scratch: Path) -> Path:
        """Write every contender's input file into a new folder, and return the folder."""
        folder = Path(tempfile.mkdtemp(dir=scratch))
        (folder / "made").mkdir()
        (folder / "pipeline.json").write_text(json.dumps({"nodes": self.nodes}))
        (folder / "graph.json").write_text(json.dumps(self.prerequisites))
        (folder / "Snakefile").write_text(self.rules)
        targets = [
            f"made/{task}: {' '.join(f'made/{need}' for need in needs)}\n\ttouch $@\n"
            for task, needs in reversed(self.prerequisites.items())
        ]
        (folder / "Makefile").write_text("".join(targets))
        return folder

    def check(self, folder: Path) -> None:
        """Check that every task ran, and that none ran before its prerequisites."""
        times = {path.name: path.stat().st_mtime_ns for path in (folder / "made").iterdir()}
        assert times.keys() == self.prerequisites.keys()
        assert all(times[need] <= times[task] for task, needs in self.prerequisites.items() for need in needs)


def _nodes(prerequisites: dict[str, list[str]]) -> dict[str, object]:
    return {task: {"command": f"touch made/{task}", "needs": needs} for task, needs in prerequisites.items()}


def fan(width: int, *, as_chunks: bool = True) -> Graph:
    """A graph of one task, then `width` tasks in parallel, then one task."""
    middle = [str(index) for index in range(width)]
    prerequisites = {"first": [], **{task: ["first"] for task in middle}, "last": middle}
    chunked = {
        "first": {"command": "touch made/first"},
        "middle": {"command": "touch made/{{ chunk.index }}", "chunks": width, "needs": ["first"]},
        "last": {"command": "touch made/last", "needs": ["middle"]},
    }
    rules = f"""
rule last:
    input: expand("made/{{index}}", index=range({width}))
    output: "made/last"
    shell: "touch {{output}}"
rule middle:
    input: "made/first"
    output: "made/{{index,[0-9]+}}"
    shell: "touch {{output}}"
rule first:
    output: "made/first"
    shell: "touch {{output}}"
"""
    return Graph(prerequisites, chunked if as_chunks else _nodes(prerequisites), rules)


def chain(length: int) -> Graph:
    """A graph in which each task needs the one before it."""
    prerequisites = {str(index): [str(index - 1)] if index else [] for index in range(length)}
    rules = f"""
import sys
sys.setrecursionlimit(100_000)
rule all:
    input: "made/{length - 1}"
rule link:
    input: lambda wildcards: [f"made/{{int(wildcards.index) - 1}}"] if int(wildcards.index) else []
    output: "made/{{index,[0-9]+}}"
    shell: "touch {{output}}"
"""
    return Graph(prerequisites, _nodes(prerequisites), rules)

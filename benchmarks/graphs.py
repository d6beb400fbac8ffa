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
"""Its fastest: no solver, no rate limit and no record of provenance."""


class Graph(NamedTuple):
    prerequisites: dict[str, list[str]]
    """By task. Each touches `made/` and its name, and the last one needs all the others."""
    nodes: dict[str, object]
    rules: str

    def write(self, scratch: Path) -> Path:
        """A new folder with the graph in every form."""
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
        """Every task ran, and none before its prerequisites."""
        times = {path.name: path.stat().st_mtime_ns for path in (folder / "made").iterdir()}
        assert times.keys() == self.prerequisites.keys()
        assert all(times[need] <= times[task] for task, needs in self.prerequisites.items() for need in needs)


def _nodes(prerequisites: dict[str, list[str]]) -> dict[str, object]:
    return {task: {"command": f"touch made/{task}", "needs": needs} for task, needs in prerequisites.items()}


def fan(width: int, *, as_chunks: bool = True) -> Graph:
    """1 → width → 1."""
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

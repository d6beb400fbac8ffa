"""Times the layout of graphs of several sizes, beside the `dot` program on what `submit graph` prints."""

import json
import random
import subprocess
import time
from collections.abc import Iterator
from math import isqrt
from pathlib import Path

from submitter.api.pipeline import Pipeline, frozen_plan
from submitter.planning.plan import Plan
from submitter.views.graph import as_dot, whole_drawing
from submitter.views.graphviz_process import run_dot

from .environments import from_debian
from .measuring import US, Comparison, Goal, Sample

DOT = "Graphviz's dot"


def layered(count: int) -> dict[str, object]:
    """A square of layers. Each node needs two of the layer before, or one time in ten of any earlier layer."""
    rng, width = random.Random(0), isqrt(count)

    def prerequisite(layer: int) -> str:
        earlier = rng.randrange(layer) if rng.random() < 0.1 else layer - 1
        return f"node{earlier * width + rng.randrange(width)}"

    needs = ({prerequisite(index // width) for _ in range(2) if index >= width} for index in range(count))
    return {f"node{index}": {"command": "true", "needs": sorted(some)} for index, some in enumerate(needs)}


def _comparison(plan: Plan, rounds: int) -> Comparison:
    program, source = from_debian("dot", "graphviz"), as_dot(plan, None)

    def ours() -> Sample:
        run_dot.cache_clear()
        start = time.perf_counter()
        assert len(whole_drawing(plan).boxes) == len(plan.nodes)
        return Sample(time.perf_counter() - start)

    def plain_dot() -> Sample:
        start = time.perf_counter()
        subprocess.run([program, "-Tjson0"], input=source, text=True, capture_output=True, check=True)
        return Sample(time.perf_counter() - start)

    return Comparison(
        f"Laying out a graph of {len(plan.nodes):,} nodes", {US: ours, DOT: plain_dot}, [Goal(DOT)], rounds
    )


def measurements(scratch: Path) -> Iterator[Comparison]:
    for count, rounds in ((10, 5), (150, 5), (500, 5), (1500, 3)):
        (file := scratch / "pipeline.json").write_text(json.dumps({"nodes": layered(count)}))
        yield _comparison(frozen_plan(Pipeline.load(file)), rounds)

"""Drives the stages directly, as the task runner would."""

import json
from pathlib import Path

from submitter.stage import Task
from submitter_plugins.stages.definitions import Prepare, Pull, Sample, Train

EXAMPLE = Path(__file__).parents[2] / "examples" / "gnn" / "pipeline.json"


def run_stage(stage, out, args, chunks=None, **granted):
    for chunk in range(chunks or 1):
        chunk_out = out / str(chunk) if chunks else out
        chunk_out.mkdir(parents=True, exist_ok=True)
        stage().run(stage.args(**args), Task(out, chunk_out, chunk, chunks or 1, **granted))
    return out


def run_example(work, **changes):
    """Run the example pipeline's nodes with its own arguments, and return the metrics."""
    pipeline = json.loads(EXAMPLE.read_text())
    params = pipeline["params"] | changes
    values = {f"{{{{ params.{name} }}}}": value for name, value in params.items()}
    values |= {f"{{{{ nodes.{name}.out }}}}": work / name for name in pipeline["nodes"]}
    for (name, node), stage in zip(pipeline["nodes"].items(), (Prepare, Sample, Pull, Train), strict=True):
        args = {key: values.get(value, value) for key, value in node["args"].items()}
        run_stage(stage, work / name, args, chunks=params["passes"] if "chunk.out" in stage.uses else None)
    return json.loads((work / "train" / "metrics.json").read_text())

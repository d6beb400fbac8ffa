"""Drives the stages directly, as the task runner would."""

import csv
import json
from pathlib import Path

import pytest

from submitter.stage import Task
from submitter_plugins.stages.definitions import Prepare, Pull, Sample, Train
from submitter_plugins.stages.gcn.prediction import predict_chunk
from submitter_plugins.stages.stored_passes import StoredPass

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
    return metrics_in(work / "train")


def sample_and_pull(graph, work, passes=1, slots=1, **sampling):
    """Run `sample` and `pull`, and return the folders that `train` takes."""
    batches = run_stage(Sample, work / "sample", {"graph": graph, **sampling}, passes, slots=slots)
    folders = {"graph": graph, "batches": batches}
    return folders | {"rows": run_stage(Pull, work / "pull", folders, passes, slots=slots)}


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


def rows_in(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def predicted(trained, prepared, work, chunks=1, embeddings=False):
    """Predict in chunks, and return all their rows."""
    rows = []
    for chunk in range(chunks):
        (folder := work / "predict" / str(chunk)).mkdir(parents=True, exist_ok=True)
        predict_chunk(trained, prepared, Task(folder.parent, folder, chunk, chunks), embeddings=embeddings)
        rows += rows_in(folder / "predictions.csv")
    return rows


def interrupt_training(monkeypatch, args, out, epoch):
    """Run `train` until it reaches `epoch`."""
    read_batches = StoredPass.batches

    def dying(stored, number):
        if number == epoch:
            raise KeyboardInterrupt
        return read_batches(stored, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoredPass, "batches", dying)
        run_stage(Train, out, args | {"checkpoint_seconds": 0})

"""Builds the pipeline of `submit predict` from what a training's run has stored."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from submitter import InputError, Pipeline
from submitter.commands import find_finished_task

from ..data_settings import NONE, PrepareArgs, is_none
from ..model_base import code_files
from .sweep import escape_placeholders
from .training_pipeline import STAGE

if TYPE_CHECKING:
    from submitter.commands import FinishedTask

# No name is one of a training's, so that its links in `latest` stay as they are.
PREPARE, PREDICT, JOIN = "predict-data", "predict", "predict-join"
GRAPH_FILES = ("edges", "features", "labels", "nodes")
MODEL_FILES = ("model.npz", "network.npz", "embeddings/manifest.json")
BYTES_PER_CHUNK, MAX_CHUNKS = 256 << 20, 64
TRAIN_AGAIN = "Submit the training again, which makes only what is missing."


def prediction_pipeline(
    trained: FinishedTask,
    out: Path,
    assignments: Mapping[str, str],
    *,
    embeddings: bool,
    chunks: int | None,
    warn: Callable[[str], None],
) -> Pipeline:
    model, settings, prepared = _training_of(trained)
    _check_out(out, trained.work)
    if embeddings and model == "ctr":
        raise InputError("the click model has no vector for an impression", "Leave it out.", place="--embeddings")
    if trained.edited_inputs:
        warn(f"{', '.join(trained.edited_inputs)} changed after the training, so the saved model may not fit it")
    nodes: dict[str, dict[str, Any]] = {}
    source, read = escape_placeholders(str(prepared)), [prepared]
    original = _preparing_task(prepared)
    if prepare := _preparation(original, prepared, model, assignments, warn):
        nodes[PREPARE], source = escape_placeholders(prepare), f"{{{{ nodes.{PREPARE}.out }}}}"
        read = [Path(path) for path in prepare["inputs"] if path]
    _protect_data(out, [*(_paths_read_by(original) if original else ()), *read], warn)
    code = code_files(SimpleNamespace(**settings), trained.cwd)
    model_files = filter(Path.exists, (trained.out / name for name in MODEL_FILES))
    nodes[PREDICT] = {
        "stage": "predict",
        "args": {
            "model": model,
            "trained": escape_placeholders(str(trained.out)),
            "prepared": source,
            "embeddings": embeddings,
            "settings": escape_placeholders(settings) if model == "ctr" else None,
        },
        "inputs": escape_placeholders([*map(str, model_files), *_manifests(prepared), *code]),
        "chunks": chunks or _chunk_count(read),
        **{level: settings.get(level, "normal") for level in ("cpu", "ram")},
    }
    nodes[JOIN] = {
        "stage": "join-predictions",
        "args": {"parts": f"{{{{ nodes.{PREDICT}.outs_file }}}}", "file": escape_placeholders(str(out))},
        "reuse": False,  # The file is the user's, and may have been changed or replaced.
    }
    return Pipeline.from_dict({"name": PREDICT, "nodes": nodes}, folder=trained.cwd)


def _training_of(task: FinishedTask) -> tuple[str, dict[str, Any], Path]:
    """Return the model's name, its training settings and its prepared folder."""
    if task.stage == STAGE:
        model, settings, prepared = task.args["model"], task.args["train"], task.args["prepared"]["prepare"]
    elif task.stage == "train":
        model, settings, prepared = "gcn", task.args, task.args["graph"]
    else:
        maker = f"the stage {task.stage!r}" if task.stage else "a command"
        remedy = "Name the folder of a `train` node, such as .submit/latest/train."
        raise InputError(f"{maker} wrote this folder, and it holds no trained model", remedy, file=task.out)
    if not (task.out / "metrics.json").exists():
        raise InputError("the trained model has been removed", TRAIN_AGAIN, file=task.out)
    if not _manifests(prepared := task.cwd / prepared):
        remedy = "Submit the training again. If its `prepare` is `temporary`, remove that key first."
        raise InputError("the data that the model was trained on has been removed", remedy, file=prepared)
    # A matrix gives its values as text.
    return model, {name: value for name, value in settings.items() if value != "null"}, prepared


def _manifests(prepared: Path) -> list[str]:
    """List the small files that change whenever a prepared folder is written."""
    return sorted(map(str, prepared.rglob("manifest.json")))


def _check_out(out: Path, work: Path) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder", "Name the CSV file to write.", place="--out")
    if not out.parent.is_dir():
        raise InputError(f"there is no folder {out.parent}", "Create it, or name another file.", place="--out")
    if out.resolve().is_relative_to(work.resolve() / "results"):
        raise InputError(f"{out} is among the run's results", "Name a file outside the work folder.", place="--out")


def _protect_data(out: Path, data: list[Path], warn: Callable[[str], None]) -> None:
    """Refuse to write over a file of the data, and warn of a new file among them."""
    if not any(out.resolve().is_relative_to(path.resolve()) for path in data):
        return
    if out.exists():
        remedy = "Name another file. If this one is an earlier prediction, you can remove it instead."
        raise InputError(f"{out} is among the files of the data", remedy, place="--out")
    warn(f"{out} is in the data folder, so the next run will take its data for changed")


def _paths_read_by(task: FinishedTask) -> list[Path]:
    """Return the folder and the files that a preparing task was given."""
    paths = _graph_args(task).input_paths(task.cwd) if task.stage == "prepare" else [_data_of(task)]
    return [task.cwd / os.path.expanduser(path) for path in paths if path]


def _graph_args(task: FinishedTask) -> PrepareArgs:
    return PrepareArgs.model_validate({name: value for name, value in task.args.items() if name != "like"})


def _preparing_task(prepared: Path) -> FinishedTask | None:
    """Return the task that wrote a prepared folder, if it ran one of our stages and its run is still there."""
    with suppress(InputError):
        task = find_finished_task(prepared)
        return task if task.stage in ("prepare", "prepare-clicks") else None
    return None


def _data_of(task: FinishedTask) -> str:
    data = str(task.args.get("data", ""))
    return data and str(task.cwd / os.path.expanduser(data))


def _preparation(
    original: FinishedTask | None,
    prepared: Path,
    model: str,
    assignments: Mapping[str, str],
    warn: Callable[[str], None],
) -> dict[str, Any] | None:
    """Return a node that reads new or edited data as the training's was read, or None if that data will do."""
    known = ("data", *(GRAPH_FILES if model == "gcn" else ()))
    for name in assignments.keys() - known:
        raise InputError(f"{name!r} cannot be set for a trained model", f"Set {' or '.join(known)}.", place="--set")
    if original is None:
        if assignments:
            remedy = "Run the stages `prepare`, with `like`, and `predict` in a pipeline of your own."
            raise InputError("no run has a record of how this data was read", remedy, file=prepared)
        return None
    if not assignments and not original.edited_inputs:
        return None
    if not assignments:
        warn(f"{original.edited_inputs[0]} changed after the training, so the data is read again")
    data = _existing(assignments["data"], "data") if "data" in assignments else _data_of(original)
    args = {**original.args, "data": data}
    files: list[str] = []
    if model == "gcn":
        graph = _graph_settings(original, args["data"], assignments)
        args, files = graph.model_dump(mode="json"), graph.input_paths(original.cwd)
    inputs = list(dict.fromkeys([args["data"], *files]))
    return {"stage": original.stage, "args": args | {"like": str(prepared)}, "inputs": inputs + _manifests(prepared)}


def _graph_settings(original: FinishedTask, data: str, assignments: Mapping[str, str]) -> PrepareArgs:
    """Point the training's data settings at the new files. Its column names still hold."""
    old = _graph_args(original)
    settings: dict[str, Any] = old.model_dump(mode="json") | {"data": data}
    for name in GRAPH_FILES:
        part = settings.get(name) or {}
        if (text := assignments.get(name)) is not None:
            settings[name] = text if text.startswith("{") else part | {"file": _named_file(text, data, name)}
        elif not (file := part.get("file")) or is_none(file):
            continue
        elif "data" not in assignments:
            part["file"] = str(original.cwd / old.locate(file, original.cwd))
        else:
            # Only the new folder is looked in, so that the training's files never stand in for missing ones.
            places = [Path(data, file)] * (not os.path.isabs(file) and ".." not in Path(file).parts)
            found = next((path for path in (*places, Path(data, Path(file).name)) if path.exists()), None)
            if not found and name != "labels":
                remedy = f"Put it there, or name its file with --set {name}=FILE."
                raise InputError(f"{data} has no {Path(file).name}", remedy, place="--set data")
            part["file"] = str(found or NONE)
    try:
        return PrepareArgs.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        place = " ".join(["--set", ".".join(map(str, problem["loc"]))]).strip()
        raise InputError(problem["msg"].removeprefix("Value error, "), place=place) from None


def _named_file(text: str, data: str, name: str) -> str:
    """Find a file that `--set` names: from the current folder, or else in the data folder."""
    if is_none(text):
        return text
    inside = os.path.join(data, text)
    return _existing(inside if not os.path.exists(text) and os.path.exists(inside) else text, name)


def _existing(text: str, name: str) -> str:
    if not text or not os.path.exists(path := os.path.abspath(os.path.expanduser(text))):
        remedy = "Correct the path, which starts from the current folder."
        raise InputError(f"there is no file or folder {text!r}", remedy, place=f"--set {name}")
    return path


def _chunk_count(paths: list[Path]) -> int:
    """Choose a number of chunks by the size of the data."""
    files = {file for path in paths for file in (path, *path.rglob("*")) if file.is_file()}
    return min(MAX_CHUNKS, 1 + sum(file.stat().st_size for file in files) // BYTES_PER_CHUNK)

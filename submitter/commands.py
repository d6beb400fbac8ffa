"""The public API for commands that plugins add through the entry point group `dag_submitter.commands`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .cli.options import run_flags
from .cli.output import warn

if TYPE_CHECKING:
    from .api.finished_tasks import FinishedTask as FinishedTask
    from .api.pipeline import Pipeline
    from .spec.validation import SettingsFile

__all__ = ["find_finished_task", "read_settings", "run_flags", "submit_and_follow", "training_settings", "warn"]


def submit_and_follow(pipeline: Pipeline, **flags: Any) -> int:
    """Run a pipeline as `submit PIPELINE` does, with the values of `run_flags`, and return the exit code."""
    from .cli import progress

    return progress.submit_and_follow(pipeline, **flags)


def find_finished_task(folder: str | os.PathLike[str]) -> FinishedTask:
    """Say which task left the results in a node's or a chunk's folder. Raises InputError unless it has succeeded."""
    from .api import finished_tasks

    return finished_tasks.find_finished_task(folder)


def read_settings(path: str | os.PathLike[str]) -> SettingsFile:
    """Read a JSON or YAML file, which the plugin can then check against its pydantic models."""
    from .spec.documents import read_document
    from .spec.validation import SettingsFile

    return SettingsFile(read_document(Path(path)))


def training_settings(engine: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Return the counts, ports and folders that a profile sets for `submit train`."""
    from .spec.profile import TrainingSettings, find_profile

    file = find_profile(engine).file
    return {name: value for name in TrainingSettings.model_fields if (value := getattr(file, name)) is not None}

"""Python stages: the class that a plugin implements, and the `main` that runs one in a task."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator

from .errors import InputError, SubmitError
from .interpreter import module_command
from .planning.source_code import read_sources
from .registry import install_hint, load_stage
from .runner.meeting import Meeting
from .spec.fields import validate_leniently
from .spec.text import decode_text

__all__ = [
    "InputError",
    "Meeting",
    "Stage",
    "StageArgs",
    "Task",
    "decode_text",
    "install_hint",
    "module_command",
    "read_sources",
]


class StageArgs(BaseModel):
    """The base class of a stage's arguments. They are validated at planning, and again in the task."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="wrap")
    @classmethod
    def _validate_leniently(cls, data: Any, validate: Callable[[Any], Any]) -> Any:
        return validate_leniently(validate, data)


@dataclass(frozen=True)
class Task:
    """The task in which a stage runs: its output folders, chunk, resources and role."""

    out: Path
    chunk_out: Path
    chunk: int = 0
    chunks: int = 1
    item: str | None = None
    attempt: int = 1
    slots: int = 1
    gpus: int = 0
    role: str = ""
    rank: int = 0
    ranks: int = 1
    meeting: Meeting | None = None
    """Where a role publishes its address and looks up those of the other roles. None if the task is not a role."""

    @classmethod
    def from_environment(cls) -> Task:
        """Build it from the `SUBMIT_*` variables that the runner sets."""
        env = os.environ
        return cls(
            out=Path(env["SUBMIT_OUT"]),
            chunk_out=Path(env.get("SUBMIT_CHUNK_OUT", env["SUBMIT_OUT"])),
            chunk=int(env["SUBMIT_CHUNK"]),
            chunks=int(env["SUBMIT_CHUNKS"]),
            item=env.get("SUBMIT_ITEM"),
            attempt=int(env["SUBMIT_ATTEMPT"]),
            slots=int(env["SUBMIT_SLOTS"]),
            gpus=int(env["SUBMIT_GPUS"]),
            role=env["SUBMIT_ROLE"],
            rank=int(env["SUBMIT_RANK"]),
            ranks=int(env["SUBMIT_RANKS"]),
            meeting=Meeting(env["SUBMIT_MEETING"]) if env["SUBMIT_ROLE"] else None,
        )

    def in_chunk_folder(self) -> Task:
        """Return this task with its chunk's folder as `out`, for a stage with `folder_per_chunk`."""
        return replace(self, out=self.chunk_out)


ArgsT = TypeVar("ArgsT", bound=StageArgs)


class Stage(ABC, Generic[ArgsT]):
    """A unit of work in Python, registered in the entry point group `dag_submitter.stages`.

    Planning imports the module that defines a stage, so heavy libraries are imported inside `run`.
    """

    args: ClassVar[type[StageArgs]]
    version: ClassVar[str] = "1"
    """Part of the node's key: change it when the same arguments give another result."""
    uses: ClassVar[tuple[str, ...]] = ("chunk.index", "chunk.count", "chunk.out")
    """The chunk values that `run` uses. If `chunk.out` is not listed, `task.chunk_out` is the same as `task.out`."""
    folder_per_chunk: ClassVar[bool] = False
    """Each task makes a whole result. Several chunks then get a folder each, as if `uses` had `chunk.out`."""
    ranked_by: ClassVar[tuple[str, ...]] = ()
    """Keys of its `metrics.json`. The table of `submit results` is sorted by the first that it has, highest first."""
    data_args: ClassVar[tuple[str, ...]] = ()
    """Arguments that name data which the node must list itself. Planning warns if it has no `inputs`."""
    requires: ClassVar[tuple[str, ...]] = ()
    """Modules that must be installed."""
    install_hint: ClassVar[str] = ""

    @abstractmethod
    def run(self, args: ArgsT, task: Task) -> None:
        """Do the work. An `InputError` is logged without a traceback; any exception fails the task."""

    @classmethod
    def input_files(cls, args: ArgsT, folder: Path) -> list[str]:
        """List the files that the arguments name, which become `inputs`. `folder` is where the task will run.

        Planning calls this. To refuse an argument, raise an `InputError` with the argument's name as its place.
        """
        return []

    @classmethod
    def missing_modules(cls) -> list[str]:
        """List the modules in `requires` that are not installed."""
        return [module for module in cls.requires if find_spec(module) is None]


def main() -> None:
    """Run one stage. The command line holds its name, and its arguments as JSON."""
    name, args = sys.argv[1:]
    try:
        stage = load_stage(name)
        stage().run(stage.args.model_validate_json(args), Task.from_environment())
    except SubmitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)

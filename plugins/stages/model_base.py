"""The base classes of a model for `submit train`, and the loading of models and trainers.

Planning imports this module, so it must not import heavy libraries.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import (
    Field,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from submitter.stage import InputError, StageArgs, Task, read_sources

from .task_helpers import SERVER, WORKER

MODELS = {
    "gcn": "submitter_plugins.stages.gcn.gcn_model:Gcn",
    "ctr": "submitter_plugins.stages.ctr.model:Ctr",
}
HIGHEST_PORT = 65535
RANKED_BY = ("val_accuracy", "val_r2", "val_f1", "val_auc")
"""The metrics by which the variants of a sweep are ranked. The test split must play no part in that."""

Level = Literal["none", "normal", "intensive", "extreme"]
Port = Annotated[int, Field(ge=1, le=HIGHEST_PORT)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


OPTIONAL = "optional"
"""Marks a setting, as `Annotated[..., OPTIONAL]`, that counts only where it is given. No parameter implies it."""


class Settings(StageArgs):
    """Settings whose dump leaves out the optional ones that have their default.

    A dump goes into a node's key. So a new setting is made optional, and earlier results are still reused.
    """

    @model_validator(mode="before")
    @classmethod
    def _read_json_text(cls, values: Any) -> Any:
        """Read lists, mappings and null that come as JSON text, as they do from `--set` and from a matrix."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for name, setting in cls.model_fields.items():
            text = values.get(name)
            if isinstance(text, str) and setting.annotation is not str and text.startswith(("[", "{", "null")):
                with suppress(ValueError):
                    values[name] = json.loads(text)
        return values

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: SerializerFunctionWrapHandler) -> Any:
        fields = type(self).model_fields
        return {
            name: value
            for name, value in dump(self).items()
            if OPTIONAL not in fields[name].metadata or getattr(self, name) != fields[name].default
        }


class Layout(StageArgs):
    """How many processes train, and where. Every model file may have these keys in its `train` section."""

    server_num: PositiveInt = 1
    worker_num: PositiveInt = 1
    sender_num: PositiveInt = 1
    hosts: PositiveInt = 1
    start_port: Port | None = None
    log_dir: Path | None = None
    retries: int = Field(0, ge=0)

    def port_of(self, role: str, rank: int) -> int:
        """Return a rank's port, or 0 for any free port. Servers count up from `start_port`, and then workers."""
        if self.start_port is None:
            return 0
        return self.start_port + {SERVER: 0, WORKER: self.server_num}[role] + rank


class TrainSettings(Settings):
    """The base class of a model's `train` section."""

    trainer: str | None = Field(None, description="The user's own trainer, as module:Class")

    @field_validator("trainer")
    @classmethod
    def _check_reference(cls, reference: str | None) -> str | None:
        if reference is not None and not is_class_reference(reference):
            raise ValueError(f"{reference!r} does not name a class. Write it as module:Class.")
        return reference


@dataclass(frozen=True)
class Role:
    """One kind of process that a model needs, such as its workers."""

    count: int
    service: bool = False
    """A service never ends by itself: it gets SIGTERM once the other roles have finished."""
    levels: Mapping[str, str] = field(default_factory=dict)
    """Its `cpu`, `ram` and `gpu`. A process that does the work of several roles gets the highest of each."""


SamplerT = TypeVar("SamplerT", bound=StageArgs)
TrainT = TypeVar("TrainT", bound=TrainSettings)
TrainerT = TypeVar("TrainerT")


@dataclass(frozen=True)
class Model(ABC, Generic[SamplerT, TrainT]):
    """A model with its settings.

    Planning imports a model's module, so heavy libraries are imported inside `run_role` and `run_single`. Both must
    write `metrics.json` to `task.out`. A retry finds that folder as the last attempt left it.

    The parameters `data` and `seed` fill the settings of those names, in either section.
    """

    sampler: SamplerT
    train: TrainT
    layout: Layout

    sampler_settings: ClassVar[type[StageArgs]]
    train_settings: ClassVar[type[TrainSettings]]
    outputs: ClassVar[tuple[str, ...]] = ("metrics.json",)

    def highest_port(self) -> int:
        return self.layout.port_of(WORKER, self.layout.worker_num - 1)

    @abstractmethod
    def preparation(self) -> dict[str, dict[str, Any]]:
        """Return the nodes that run before `train`, as a pipeline file would describe them."""

    @abstractmethod
    def roles(self) -> dict[str, Role]:
        """Return the roles by name: SERVER, WORKER and, if the model streams its batches, SAMPLER."""

    @abstractmethod
    def run_role(self, task: Task, prepared: Mapping[str, Path]) -> None:
        """Do the work of `task.role` and `task.rank`. `prepared` has each preparation node's output folder."""

    @abstractmethod
    def run_single(self, task: Task, prepared: Mapping[str, Path]) -> None:
        """Do all the work in this process."""


def load_model(name: str) -> type[Model[Any, Any]]:
    module, _, attribute = MODELS[name].partition(":")
    model: type[Model[Any, Any]] = getattr(importlib.import_module(module), attribute)
    return model


def load_trainer(reference: str | None, standard: type[TrainerT]) -> type[TrainerT]:
    """Import the subclass of `standard` that `train.trainer` names. If it names none, return `standard`."""
    if reference is None:
        return standard
    found = load_class(reference, "train.trainer")
    if not (isinstance(found, type) and issubclass(found, standard)):
        remedy = f"Name a subclass of {standard.__module__}.{standard.__name__}."
        raise InputError(f"{reference} is not a trainer for this model", remedy, place="train.trainer")
    return found


def load_class(reference: str, place: str) -> object:
    """Import what `module:Name` names, from an installed module or one in the current folder."""
    module, name = _split_reference(reference, place)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # tasks run in the model file's folder
    module_file(reference, Path.cwd(), place)
    if (found := getattr(importlib.import_module(module), name, None)) is None:
        raise InputError(f"{module} has no {name}", "Define it there, or correct the name.", place=place)
    return found


def module_file(reference: str, folder: Path, place: str) -> str | None:
    """Find the file of the module in `module:Name` without running it, or raise. Some modules have no file."""
    top, *inner = _split_reference(reference, place)[0].split(".")
    spec = find_spec(top) or PathFinder.find_spec(top, [str(folder)])
    for name in inner:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    if spec is None:
        raise InputError(f"cannot find the module of {reference}", f"Put it in {folder}, or install it.", place=place)
    return spec.origin if spec.has_location else None


def code_files(settings: object, folder: Path) -> list[str]:
    """List the files of the user's `network` and `trainer`, and of the local modules that they import."""
    files: list[str] = []
    for place in ("trainer", "network"):
        if ":" in (reference := getattr(settings, place, None) or ""):
            own = module_file(reference, folder, place)
            imported = _read_code(reference, folder, place)[1]
            # An empty `__init__.py` is left out, so that a trainer alone in its package keeps its earlier results.
            files += [*filter(None, [own]), *filter(os.path.getsize, sorted(imported))]
    return list(dict.fromkeys(files))


def code_digest(*references: str | None) -> str:
    """Digest the user's code behind each `module:Name`, as a task finds it. Built-in names and None give ""."""
    return "".join(_read_code(one, Path.cwd(), "")[0] for one in references if one and ":" in one)


def _read_code(reference: str, folder: Path, place: str) -> tuple[str, dict[str, str]]:
    try:
        return read_sources(*_split_reference(reference, place), [*sys.path, str(folder)])
    except ValueError as error:
        cause, _, remedy = str(error).partition(". ")
        raise InputError(cause, remedy, place=place) from None


def is_class_reference(text: str) -> bool:
    """Tell whether text has the form `module:Class`."""
    module, _, name = text.partition(":")
    return all(word.isidentifier() for word in (*module.split("."), name))


def _split_reference(reference: str, place: str) -> tuple[str, str]:
    if not is_class_reference(reference):
        raise InputError(f"{reference!r} does not name a class", "Write it as module:Class.", place=place)
    module, _, name = reference.partition(":")
    return module, name

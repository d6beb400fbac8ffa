"""The base classes of a model for `submit train`, and the loading of models and trainers.

Planning imports this module, so it must not import heavy libraries.
"""

from __future__ import annotations

import importlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import Field, PositiveInt, SerializerFunctionWrapHandler, field_validator, model_serializer

from submitter.stage import InputError, StageArgs, Task

from .task_helpers import SERVER, WORKER

MODELS = {
    "gcn": "submitter_plugins.stages.gcn.gcn_model:Gcn",
    "ctr": "submitter_plugins.stages.ctr.model:Ctr",
}
HIGHEST_PORT = 65535

Level = Literal["none", "normal", "intensive", "extreme"]
Port = Annotated[int, Field(ge=1, le=HIGHEST_PORT)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


OPTIONAL = "optional"
"""Marks a setting, as `Annotated[..., OPTIONAL]`, that counts only where it is given. No parameter implies it."""


class Settings(StageArgs):
    """Settings whose dump leaves out the optional ones that have their default.

    A dump goes into a node's key. So a new setting is made optional, and earlier results are still reused.
    """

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
        if reference is not None:
            module, _, name = reference.partition(":")
            if not all(word.isidentifier() for word in (*module.split("."), name)):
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
    module, _, name = reference.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # tasks run in the model file's folder
    found = getattr(importlib.import_module(module), name, None)
    if not (isinstance(found, type) and issubclass(found, standard)):
        cause = f"{module} has no {name}" if found is None else f"{reference} is not a trainer for this model"
        remedy = f"Name a subclass of {standard.__module__}.{standard.__name__}."
        raise InputError(cause, remedy, place="train.trainer")
    return found

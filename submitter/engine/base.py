"""What every engine has, and the engines that run work on this machine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple


@dataclass(frozen=True)
class NoOptions:
    pass


class Engine:
    """Registered in the entry point group `dag_submitter.engines`.

    `status` loads the engine, so its module imports nothing slow.
    """

    Options: ClassVar[type[Any]] = NoOptions
    """A dataclass for the profile's `options`. A ValueError from `__post_init__` is reported as bad input."""
    NodeOptions: ClassVar[type[Any]] = NoOptions
    """A dataclass for a node's `options`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = self.Options(**options)


class Machine(NamedTuple):
    slots: int
    memory_mb: int
    gpus: Sequence[str] = ()
    """Values for CUDA_VISIBLE_DEVICES."""


class MachineEngine(Engine, ABC):
    """Says what this machine has. The core's pool of workers shares it out."""

    @abstractmethod
    def machine(self) -> Machine: ...


def engine_class(name: str) -> type[Engine]:
    from ..registry import load_plugin

    engine: type[Engine] = load_plugin("engine", name)
    return engine


def node_option_names() -> set[str]:
    """The node options of every installed engine."""
    from ..registry import installed

    return {option for name in installed("engine") for option in engine_class(name).NodeOptions.__dataclass_fields__}

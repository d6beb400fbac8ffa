"""What every engine has, and the engines that run work on this machine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ..planning.plan import PlannedNode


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
    programs: ClassVar[Sequence[str]] = ()
    """The commands that it runs, for `submit doctor` and `submit init --profile`."""
    secret_variables: ClassVar[Sequence[str]] = ()
    """Variables that hold its credentials. The `finally` command, whose output is stored, does not get them."""
    template_package: ClassVar[str] = "submitter_templates"
    """The package that holds its templates. They can use the built-in ones too."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = self.Options(**options)

    def shortcomings(self, node: PlannedNode) -> Iterator[str]:
        """What planning warns of, worded to follow the engine's name. Raise InputError to refuse the node."""
        return iter(())


class Machine(NamedTuple):
    slots: int
    memory_mb: int
    gpus: Sequence[str] = ()
    """Values for CUDA_VISIBLE_DEVICES."""


class MachineEngine(Engine, ABC):
    """Says what this machine has. The core's pool of workers shares it out."""

    @abstractmethod
    def machine(self) -> Machine: ...

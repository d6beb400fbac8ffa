"""The base class of all engines, and that of engines which run tasks on this machine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ..planning.plan import PlannedNode


@dataclass(frozen=True)
class NoOptions:
    """The options of an engine that has none."""


class Presets(NamedTuple):
    """What a job's directives and the user's variables say, in the scheduler's own syntax."""

    queue: str | None = None
    """The queue that they choose, if the profile and the node choose none."""
    limits_hosts: bool = False
    """Whether they may rule out hosts in a way that the scheduler does not check at submission."""
    time_s: int | None = None
    """The time limit that they set for a job. It replaces the profile's `default_time`."""
    qos: str | None = None
    """The QOS that they choose. It must be one of the engine's `NodeOptions`."""


class Engine:
    """A plugin in the entry point group `dag_submitter.engines`. `status` loads it, so it must import nothing slow."""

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
        """Yield a warning, such as "cannot honour queue", for each unmet request. Raise InputError to refuse a node."""
        return iter(())

    def presets(self, node_options: Mapping[str, Any]) -> Presets:
        """Read the directives of the profile and of a node with these options. It must not ask the scheduler."""
        return Presets()


class Machine(NamedTuple):
    """What tasks may use on this machine. `gpus` holds values for CUDA_VISIBLE_DEVICES."""

    slots: int
    memory_mb: int
    gpus: Sequence[str] = ()


class MachineEngine(Engine, ABC):
    """An engine that runs tasks on this machine. It only reports the resources, and the core schedules the tasks."""

    @abstractmethod
    def machine(self) -> Machine: ...

"""The choices for `submit train --engine`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, Literal

from submitter.commands import training_settings
from submitter.stage import InputError

from ..model_base import Layout, Model
from .mpi_launcher import require_mpiexec

Launch = Literal["single", "roles", "mpi"]


@dataclass(frozen=True)
class TrainingEngine:
    """A way to run a model: in one process, as roles, or under `mpiexec`."""

    name: str
    launch: Launch
    scheduler: str = "local"
    """The engine or profile that the pipeline is submitted to."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The layout settings from the profile."""
    ignores: tuple[str, ...] = ()

    def adapt(self, model: Model[Any, Any], warn: Callable[[str], None]) -> Model[Any, Any]:
        """Reset the layout settings that this engine ignores, and warn if any was set."""
        defaults = {name: Layout.model_fields[name].default for name in self.ignores}
        if ignored := [name for name, default in defaults.items() if getattr(model.layout, name) != default]:
            warn(f"the engine {self.name} ignores {', '.join(ignored)}")
        return replace(model, layout=model.layout.model_copy(update=defaults))


SINGLE = TrainingEngine(
    "Single", "single", ignores=("server_num", "worker_num", "sender_num", "hosts", "start_port", "log_dir")
)
LOCAL_CLUSTER = TrainingEngine("LocalCluster", "roles", ignores=("hosts",))
LOCAL_MPI = TrainingEngine("LocalMPI", "mpi", ignores=("hosts",))
BUILT_IN = {engine.name.lower(): engine for engine in (SINGLE, LOCAL_CLUSTER, LOCAL_MPI)}


def choose_engine(choice: str | None) -> TrainingEngine:
    """Return the built-in engine or the site profile that `--engine` names."""
    choice = choice or SINGLE.name
    if engine := BUILT_IN.get(choice.lower()):
        if engine is LOCAL_MPI:
            require_mpiexec()  # fail now if it is missing, and not after the data has been prepared
        return engine
    try:
        return TrainingEngine(choice, "roles", choice, training_settings(choice))
    except InputError as error:
        if error.file:
            raise
        close = get_close_matches(choice.lower(), BUILT_IN, n=1)
        remedy = f"Did you mean {BUILT_IN[close[0]].name}?" if close else error.remedy
        remedy += " Training takes Single, LocalCluster, LocalMPI, or a site profile."
        raise InputError(error.cause, remedy, place=error.place) from None

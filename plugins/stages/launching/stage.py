"""The `train-model` stage, which every task of the `train` node runs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from pydantic import Field

from submitter.stage import Stage, StageArgs, Task, install_hint

from ..model_base import RANKED_BY, Layout, Model, code_files, load_model


class TrainModelArgs(StageArgs):
    model: str
    sampler: dict[str, Any]
    train: dict[str, Any]
    layout: Layout
    prepared: dict[str, Path] = Field(description="The folder of each preparation node")
    mpi: bool = Field(False, description="Start the roles as ranks under mpiexec")

    def build(self) -> Model[Any, Any]:
        kind = load_model(self.model)
        sampler, train = kind.sampler_settings(**self.sampler), kind.train_settings(**self.train)
        return kind(sampler, train, self.layout)


class TrainModel(Stage[TrainModelArgs]):
    """Train a model of `submit train`: as one of its roles, under mpiexec, or in this process alone."""

    args = TrainModelArgs
    ranked_by = RANKED_BY
    uses = ()
    folder_per_chunk = True
    requires = ("numba", "numpy", "torch")
    install_hint = install_hint("gnn")

    @classmethod
    def input_files(cls, args: TrainModelArgs, folder: Path) -> list[str]:
        return code_files(load_model(args.model).train_settings(**args.train), folder)

    def run(self, args: TrainModelArgs, task: Task) -> None:
        # Roles may share cores. OpenMP's idle threads must then sleep, or they take CPU time from other roles.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        model, task = args.build(), task.in_chunk_folder()
        if args.mpi:
            from .mpi_launcher import run_under_mpiexec

            run_under_mpiexec(model.roles(), args.model_dump_json(), task)
        elif task.role:
            model.run_role(task, args.prepared)
        else:
            model.run_single(task, args.prepared)

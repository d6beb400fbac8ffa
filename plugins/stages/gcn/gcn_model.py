"""The model `gcn` of `submit train`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from submitter.stage import Task

from ..data_settings import PrepareArgs
from ..graph_settings import GcnModel, GcnSamplerSettings, GcnTrainSettings
from ..model_base import Role
from ..task_helpers import SAMPLER, SERVER, WORKER

PREPARE = "prepare"


class Gcn(GcnModel):
    """A graph convolutional network. It runs as samplers, table servers and workers."""

    sampler_settings = GcnSamplerSettings
    train_settings = GcnTrainSettings
    outputs = ("metrics.json", "model.npz", "predictions.csv")

    def highest_port(self) -> int:
        return max(super().highest_port(), (self.sampler.port or 0) + self.layout.worker_num - 1)

    def preparation(self) -> dict[str, dict[str, Any]]:
        # The seed is left out, so that runs with different seeds use the same graph and the same split.
        args = self.sampler.model_dump(include=set(PrepareArgs.model_fields) - {"seed"})
        outputs = ["{{ out }}/graph/manifest.json", "{{ out }}/features/manifest.json"]
        return {PREPARE: {"stage": "prepare", "args": args, "inputs": [self.sampler.data], "outputs": outputs}}

    def roles(self) -> dict[str, Role]:
        return {
            SERVER: Role(self.layout.server_num, service=True),
            SAMPLER: Role(self.layout.sender_num),
            WORKER: Role(self.layout.worker_num, levels=self.train.model_dump(include={"cpu", "ram", "gpu"})),
        }

    def run_role(self, task: Task, prepared: Mapping[str, Path]) -> None:
        # PyTorch is slow to import, and only workers need it.
        if task.role == WORKER:
            from .worker_role import run_worker

            run_worker(self, task, prepared[PREPARE])
        else:
            from .data_roles import run_sampler, run_server

            {SAMPLER: run_sampler, SERVER: run_server}[task.role](self, task, prepared[PREPARE])

    def run_single(self, task: Task, prepared: Mapping[str, Path]) -> None:
        from .worker_role import run_single_process

        run_single_process(self, task, prepared[PREPARE])

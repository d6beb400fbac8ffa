"""The model `ctr` of `submit train`, and the stage that prepares its data."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from submitter.stage import Stage, Task, install_hint

from ..model_base import Model, Role
from ..task_helpers import SERVER, WORKER, log, meeting_of
from .settings import ClickSettings, DataSettings, FeedSettings, PrepareClicksArgs

PREPARE = "prepare"


class PrepareClicks(Stage[PrepareClicksArgs]):
    """Hash a table of impressions into arrays that every worker memory-maps."""

    args = PrepareClicksArgs
    uses = ()
    folder_per_chunk = True
    data_args = ("data",)
    requires = ("numba", "numpy", "pyarrow", "scipy")
    install_hint = install_hint("gnn")

    def run(self, args: PrepareClicksArgs, task: Task) -> None:
        from .clicks import generate_clicks
        from .reader import read_clicks, read_new_clicks

        if args.like is not None:
            read_new_clicks(args, args.like).save(task.chunk_out)
            return
        clicks = read_clicks(args) if args.data else generate_clicks(args.generated_rows, args.seed)
        if not args.data:
            log(f"no data given: generated {args.generated_rows:,} rows (seed {args.seed})")
        clicks.save(task.chunk_out)


class Ctr(Model[FeedSettings, ClickSettings]):
    """A factorisation machine that predicts clicks. It runs as table servers and workers."""

    sampler_settings = FeedSettings
    train_settings = ClickSettings
    outputs = ("metrics.json", "network.npz", "embeddings/manifest.json")

    def preparation(self) -> dict[str, dict[str, Any]]:
        args = self.sampler.model_dump(mode="json", include=set(DataSettings.model_fields))
        files = {"inputs": [self.sampler.data], "outputs": ["{{ out }}/manifest.json"]}
        return {PREPARE: {"stage": "prepare-clicks", "args": args, **files}}

    def roles(self) -> dict[str, Role]:
        levels = self.train.model_dump(include={"cpu", "ram", "gpu"})
        return {SERVER: Role(self.layout.server_num, service=True), WORKER: Role(self.layout.worker_num, levels=levels)}

    def run_role(self, task: Task, prepared: Mapping[str, Path]) -> None:
        from ..table.server import serve_tables
        from .state import TrainingState

        state = TrainingState(self.sampler, self.train, prepared[PREPARE], task.out)
        if task.role == SERVER:
            tables, port = state.tables(task.rank, task.ranks), self.layout.port_of(SERVER, task.rank)
            meeting = meeting_of(task)
            serve_tables(meeting, tables, task.rank, clients=meeting.roles[WORKER], port=port, threads=task.slots)
        else:
            from .worker import run_worker  # imports PyTorch, which servers do not need

            run_worker(state, task)

    def run_single(self, task: Task, prepared: Mapping[str, Path]) -> None:
        from ..table.owner import TableOwner
        from .state import TrainingState
        from .worker import run_worker

        state = TrainingState(self.sampler, self.train, prepared[PREPARE], task.out)
        run_worker(state, task, local={0: TableOwner(state.tables())})

"""The stages `prepare`, `sample`, `pull` and `train`.

Planning imports this module, so heavy libraries are imported inside `run`.
"""

from __future__ import annotations

from pathlib import Path

from submitter.stage import Stage, Task, install_hint

from .data_settings import PrepareStageArgs
from .graph_settings import PullArgs, SampleArgs, TrainArgs
from .model_base import RANKED_BY, code_files


class Prepare(Stage[PrepareStageArgs]):
    """Convert a graph folder into arrays and a feature table that every task memory-maps."""

    args = PrepareStageArgs
    uses = ()
    folder_per_chunk = True
    data_args = ("data",)
    requires = ("numba", "numpy", "pyarrow", "scipy")
    install_hint = install_hint("gnn")

    @classmethod
    def input_files(cls, args: PrepareStageArgs, folder: Path) -> list[str]:
        # `data` counts only where the node lists it, because finished results have it so in their keys.
        return [path for path in args.input_paths(folder) if path != args.data]

    def run(self, args: PrepareStageArgs, task: Task) -> None:
        from .prepare import prepare

        prepare(args, task.in_chunk_folder())


class Sample(Stage[SampleArgs]):
    """Sample mini-batches. Each chunk does one pass, which is a range of epochs."""

    args = SampleArgs
    uses = ("chunk.index", "chunk.count", "chunk.out")
    requires = ("numba", "numpy")
    install_hint = install_hint("gnn")

    def run(self, args: SampleArgs, task: Task) -> None:
        from .stored_passes import sample_pass

        sample_pass(args, task)


class Pull(Stage[PullArgs]):
    """Copy feature rows out of the table. Each chunk copies the rows that the batches of its pass use."""

    args = PullArgs
    uses = ("chunk.index", "chunk.out")
    requires = ("numba", "numpy")
    install_hint = install_hint("gnn")

    def run(self, args: PullArgs, task: Task) -> None:
        from .stored_passes import pull_pass

        pull_pass(args, task)


class Train(Stage[TrainArgs]):
    """Train a network on the sampled passes, and report on the epoch that did best in validation."""

    args = TrainArgs
    ranked_by = RANKED_BY
    uses = ()
    folder_per_chunk = True
    requires = ("numba", "numpy", "torch")
    install_hint = install_hint("gnn")

    @classmethod
    def input_files(cls, args: TrainArgs, folder: Path) -> list[str]:
        return code_files(args, folder)

    def run(self, args: TrainArgs, task: Task) -> None:
        from .gcn.training_task import train

        train(args, task.in_chunk_folder())

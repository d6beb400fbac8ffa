"""The stages `prepare`, `sample`, `pull` and `train`.

Planning imports this module, so heavy libraries are imported inside `run`.
"""

from __future__ import annotations

from submitter.stage import Stage, Task, install_hint

from .data_settings import PrepareStageArgs
from .graph_settings import PullArgs, SampleArgs, TrainArgs


class Prepare(Stage[PrepareStageArgs]):
    """Convert a graph folder into arrays and a feature table that every task memory-maps."""

    args = PrepareStageArgs
    uses = ()
    requires = ("numba", "numpy", "pyarrow", "scipy")
    install_hint = install_hint("gnn")

    def run(self, args: PrepareStageArgs, task: Task) -> None:
        from .prepare import prepare

        prepare(args, task)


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
    """Train a GCN on the sampled passes, and report on the epoch with the best validation accuracy."""

    args = TrainArgs
    uses = ()
    requires = ("numba", "numpy", "torch")
    install_hint = install_hint("gnn")

    def run(self, args: TrainArgs, task: Task) -> None:
        from .gcn.training_task import train

        train(args, task)

"""Trains the same networks with `submit train` and with PyG, on public graphs, and compares their test metrics."""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .environments import DATA
from .measuring import US, met_or_missed, timed
from .stages.processes import ENVIRONMENT, SCRIPTS

SAMPLER = {"epochs": 200, "batch_size": 1000, "neighbours": 10, "layers": 1}
TRAIN = {"hidden": 64, "dropout": 0.5, "learning_rate": 0.01, "weight_decay": 5e-4}
CHAMELEON = {
    "edges": "chameleon_edges.csv",
    "features": "chameleon.json",
    "labels": {"file": "chameleon_target.csv", "transform": "log"},
    "task": "regress",
}
TOLERANCES = {"accuracy": 0.015, "r2": 0.03, "auc": 0.02}


class Agreement(NamedTuple):
    """One network on one graph. A round is a seed, which changes the weights and the batches but not the split."""

    work: str
    metric: str
    model: dict[str, object]
    scratch: Path
    rounds: int = 3

    HEADINGS = ("Test metric, mean and range", US, "PyG", "Difference", "Goal")

    def rows(self, rounds: int | None) -> Iterator[list[str]]:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        ours, theirs = zip(*(self._train(folder, seed) for seed in range(rounds or self.rounds)), strict=True)
        difference, tolerance = statistics.mean(ours) - statistics.mean(theirs), TOLERANCES[self.metric]
        scores = (f"{statistics.mean(each):.3f} ({min(each):.3f} to {max(each):.3f})" for each in (ours, theirs))
        goal = f"at most {tolerance} below: {met_or_missed(difference >= -tolerance)}"
        yield [self.work, *scores, f"{difference:+.3f}", goal]

    def _train(self, folder: Path, seed: int) -> tuple[float, float]:
        """Return our test metric and PyG's. PyG reads the same model file, and what our run prepared."""
        model, run = folder / "model.yaml", folder / ".submit/latest"
        model.write_text(json.dumps({**self.model, "params": {"seed": seed}}))
        timed([Path(sys.executable).with_name("submit"), "train", "--model", model], env=ENVIRONMENT, peak=False)
        ours = json.loads((run / "train/metrics.json").read_text())[f"test_{self.metric}"]
        peer = timed([sys.executable, "pyg_accuracy.py", model, run / "prepare"], SCRIPTS, ENVIRONMENT, peak=False)
        return ours, json.loads(peer.output)["test"]


CASES = {
    "Cora, accuracy of `sage`": ("cora", "accuracy", {}, {"network": "sage"}),
    "Cora, accuracy of `gat`": (
        "cora",
        "accuracy",
        {},
        {"network": "gat", "heads": 8, "dropout": 0.6, "learning_rate": 0.005},
    ),
    "Cora, AUC of links with `gcn`": (
        "cora",
        "auc",
        {"task": "link", "self_loops": True, "epochs": 100},
        {"network": "gcn", "dropout": 0, "weight_decay": 0},
    ),
    "Chameleon, R² of log traffic with `gcn`": (
        "chameleon",
        "r2",
        CHAMELEON | {"self_loops": True},
        {"network": "gcn"},
    ),
    "Chameleon, R² of log traffic with `sage`": ("chameleon", "r2", CHAMELEON, {"network": "sage"}),
}
"""Each has its graph, its metric, and what it changes in `SAMPLER` and `TRAIN`."""


def measurements(scratch: Path) -> Iterator[Agreement]:
    for work, (graph, metric, sampler, train) in CASES.items():
        if not (DATA / graph).exists():
            print(f"{DATA / graph} is absent, and is not measured. SUBMIT_TEST_DATA names the folder.", file=sys.stderr)
            continue
        model = {"model": "gcn", "sampler": SAMPLER | sampler | {"data": str(DATA / graph)}, "train": TRAIN | train}
        yield Agreement(work, metric, model, scratch)

import json

import numpy as np
import pytest

from submitter.stage import Task
from submitter_plugins.stages.ctr.clicks import Impressions
from submitter_plugins.stages.ctr.model import Ctr, PrepareClicks
from submitter_plugins.stages.ctr.settings import ClickSettings, FeedSettings
from submitter_plugins.stages.ctr.trainer import ClickTrainer
from submitter_plugins.stages.ctr.worker import share_of_pass
from submitter_plugins.stages.model_base import Layout
from submitter_plugins.stages.table import Table
from tests.helpers import REPOSITORY

OWN_TRAINER = """
import os, signal, torch
from submitter_plugins.stages.ctr.trainer import ClickTrainer

class Deep(ClickTrainer):
    def build_network(self):
        inputs = len(self.clicks.columns) * self.settings.width
        layers = [torch.nn.Linear(inputs, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)]
        return torch.nn.Sequential(torch.nn.Flatten(), *layers, torch.nn.Flatten(0))

    def train_pass(self, number, batches):
        loss = super().train_pass(number, batches)
        if os.environ["SUBMIT_RANK"] == "1":
            with open("trace", "a") as trace:
                print(number, file=trace)
            if number == 3 and os.environ["SUBMIT_ATTEMPT"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)
        return loss
"""


def train(project, engine, **changes):
    project.write("model.yaml", (REPOSITORY / "examples" / "ctr" / "model.yaml").read_text())
    assignments = [f"--set={name}={value}" for name, value in changes.items()]
    project.cli("train", "--model", "model.yaml", "--engine", engine, "--wait", *assignments)
    return json.loads((project.folder / ".submit" / "latest" / "train" / "metrics.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_it_comes_close_to_the_best_possible_auc(project, count):
    metrics = train(project, "LocalCluster", server_num=count, worker_num=count)
    assert metrics["best_possible_auc"] > 0.8
    assert metrics["test_auc"] == pytest.approx(metrics["best_possible_auc"], abs=0.02)
    assert sum(record["rows"] for record in metrics["passes"]) == 2 * 160_000


@pytest.mark.slow
def test_it_trains_on_real_clicks(project, shared_data):
    metrics = train(project, "Single", data=shared_data("clicks"))
    assert (metrics["generated_data"], metrics["best_possible_auc"]) == (False, None)
    # With 69 clicks in all, the AUC is mostly noise. Guessing their rate gives a loss of 0.041.
    assert np.mean([record["train_loss"] for record in metrics["passes"][3:]]) < 0.045
    assert len(Table.load(project.folder / ".submit" / "latest" / "train" / "embeddings")) > 100


@pytest.mark.slow
def test_an_own_trainer_with_uneven_batches_resumes_after_a_kill(project):
    project.write("mine.py", OWN_TRAINER)
    # Passes of 2,667 rows give one worker two batches and the other one.
    small = {"generated_rows": 10_000, "batch_size": 1333}
    metrics = train(project, "LocalCluster", trainer="mine:Deep", worker_num=2, retries=1, **small)
    assert project.lines() == list("1233456")
    assert [record["pass"] for record in metrics["passes"]] == [1, 2, 3, 4, 5, 6]


def train_here(out, **settings):
    feed = FeedSettings(generated_rows=3000)
    PrepareClicks().run(feed, Task(out / "data", out))
    Ctr(feed, ClickSettings(shards=2, **settings), Layout()).run_single(Task(out, out), {"prepare": out / "data"})
    return json.loads((out / "metrics.json").read_text())


@pytest.mark.parametrize(("seed", "resumes"), [(0, True), (1, False)])
def test_a_retry_gives_the_result_of_an_uninterrupted_run(tmp_path, monkeypatch, capsys, seed, resumes):
    train_pass = ClickTrainer.train_pass

    def fail_in_the_fourth(self, number, batches):
        return train_pass(self, number, batches) / (number != 4)

    with monkeypatch.context() as patch:
        patch.setattr(ClickTrainer, "train_pass", fail_in_the_fourth)
        with pytest.raises(ZeroDivisionError):
            train_here(tmp_path / "retried", seed=seed)
    assert train_here(tmp_path / "retried") == train_here(tmp_path / "straight")
    assert ("resuming from the checkpoint after pass 3" in capsys.readouterr().out) == resumes
    assert not (tmp_path / "retried" / "checkpoints").exists()


@pytest.mark.parametrize("count", [2, 4097])
def test_an_epoch_holds_each_row_once(count):
    rows = Impressions(np.arange(count, dtype=np.uint64)[:, None], np.zeros(count, np.float32))
    shares = [share_of_pass(rows, FeedSettings(), number, worker, 4) for number in (4, 5, 6) for worker in range(4)]
    assert sorted(np.concatenate([share.keys for share in shares]).ravel()) == list(range(count))

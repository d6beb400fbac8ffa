import json

import numpy as np
import pytest

from submitter.stage import Task
from submitter_plugins.stages.ctr.clicks import Clicks, Impressions
from submitter_plugins.stages.ctr.model import Ctr, PrepareClicks
from submitter_plugins.stages.ctr.settings import ClickSettings, FeedSettings, PrepareClicksArgs
from submitter_plugins.stages.ctr.trainer import ClickTrainer
from submitter_plugins.stages.ctr.worker import share_of_pass
from submitter_plugins.stages.metrics import area_under_curve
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


def train_here(out, data="", **settings):
    PrepareClicks().run(PrepareClicksArgs(data=str(data), generated_rows=3000), Task(out / "data", out / "data"))
    model = Ctr(FeedSettings(), ClickSettings(shards=2, **settings), Layout())
    model.run_single(Task(out, out), {"prepare": out / "data"})
    return json.loads((out / "metrics.json").read_text())


def heavy_tailed_prices(random, count):
    size = random.normal(size=count)
    return np.exp(3 * size + 5).round(), 2 * size - 1


def a_dip_with_gaps(random, count):
    size, is_missing = random.normal(size=count), random.random(count) < 0.2
    return np.where(is_missing, "", size.round(3).astype(str)), np.where(is_missing, 1, 1.5 * size**2 - 3)


def tags(random, count):
    has, effects = random.random((count, 40)) < 0.1, random.normal(size=40)
    return ["|".join(f"t{tag}" for tag in np.flatnonzero(row)) for row in has], has @ effects - 1


def write_clicks(path, effect, count=20_000):
    """Write clicks that depend on the column `x` alone, and return their true log odds."""
    random = np.random.default_rng(0)
    cells, log_odds = effect(random, count)
    rows = zip(random.logistic(size=count) < log_odds, cells, random.integers(50, size=count), strict=True)
    path.write_text("click,x,site\n" + "".join(f"{click:d},{x},s{site}\n" for click, x, site in rows))
    return log_odds


def best_auc(prepared, log_odds):
    clicks = Clicks.load(prepared)
    return area_under_curve(clicks.test.clicked, log_odds[clicks.splits == 2])


@pytest.mark.parametrize("effect", [heavy_tailed_prices, a_dip_with_gaps, tags])
def test_numbers_and_lists_give_nearly_the_best_possible_auc(tmp_path, effect):
    log_odds = write_clicks(tmp_path / "clicks.csv", effect)
    auc = train_here(tmp_path, tmp_path / "clicks.csv")["test_auc"]
    assert 0.8 < auc == pytest.approx(best_auc(tmp_path / "data", log_odds), abs=0.02)


def test_a_trainer_that_knows_one_key_for_each_cell_learns_from_numbers(tmp_path, monkeypatch):
    train_batch = ClickTrainer.train_batch
    monkeypatch.setattr(ClickTrainer, "train_batch", lambda self, b: train_batch(self, Impressions(b.keys, b.clicked)))
    write_clicks(tmp_path / "clicks.csv", a_dip_with_gaps)
    assert train_here(tmp_path, tmp_path / "clicks.csv")["test_auc"] > 0.8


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

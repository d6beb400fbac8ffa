"""The user's own network, trainer and loop, as docs/networks.md shows them."""

import re
import runpy
import sys

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from submitter.stage import InputError
from submitter_plugins.stages.definitions import Prepare, Train
from submitter_plugins.stages.generated import generate_graph
from submitter_plugins.stages.graph import Split
from submitter_plugins.stages.graph_settings import TrainingSettings
from submitter_plugins.stages.loader import Loader, StoredLoader
from tests.helpers import REPOSITORY
from tests.stages.running import interrupt_training, metrics_in, predicted, rows_in, run_stage, sample_and_pull

MANUAL = dict(re.findall(r"```python\n# (\w+\.py).*?\n(.*?)```", (REPOSITORY / "docs/networks.md").read_text(), re.S))
OTHERS = """
import torch
from torch_geometric.nn import GCNConv, SAGEConv
from submitter_plugins.stages.gcn.trainer import Trainer

class Lazy(torch.nn.Module):
    def __init__(self, out_channels, width):
        super().__init__()
        self.first, self.second = SAGEConv(-1, width), SAGEConv(-1, out_channels)
        self.between = torch.nn.Sequential(torch.nn.BatchNorm1d(width), torch.nn.ReLU(), torch.nn.Dropout(0.5))

    def forward(self, x, edge_index):
        return self.second(self.between(self.first(x, edge_index)), edge_index)

class Building(Trainer):
    def build_network(self):
        return Lazy(self.widths[-1], 7)

    def predict(self):
        return super().predict()[:, ::-1]

class Cached(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first, self.second = GCNConv(in_channels, 16, cached=True), GCNConv(16, out_channels, cached=True)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index).log_softmax(dim=1)

class NoForward(torch.nn.Module):
    def __init__(self):
        super().__init__()

class TakesData(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

class WrongWidth(TakesData):
    def forward(self, x, edge_index):
        return x
"""
LAZY = {"network": "others:Lazy", "network_args": {"width": 9}}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    work = tmp_path_factory.mktemp("inputs")
    graph = run_stage(Prepare, work / "prepare", {"scaling": "none"})
    return sample_and_pull(graph, work, passes=2, epochs=10, batch_size=100, neighbours=10)


@pytest.fixture(autouse=True)
def own_modules(tmp_path, monkeypatch):
    modules = MANUAL | {"others.py": OTHERS}
    for name, text in modules.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in modules:
        sys.modules.pop(name.removesuffix(".py"), None)


@pytest.mark.parametrize(
    ("settings", "embedding_width"),
    [
        ({"network": "mine:Net"}, 16),
        ({"network": "layered:Net", "trainer": "smooth:Smoothed"}, 16),
        ({"network": "torch_geometric.nn:GIN", "dropout": 0}, 6),
        (LAZY, 6),
        ({"network": "others:Cached"}, 6),
    ],
)
def test_an_own_network_learns_and_predicts(inputs, tmp_path, settings, embedding_width):
    trained = run_stage(Train, tmp_path / "train", inputs | settings)
    assert metrics_in(trained)["test_accuracy"] > 0.75
    again, rows = predicted(trained, inputs["graph"], tmp_path, 2), rows_in(trained / "predictions.csv")
    assert [row["prediction"] for row in again] == [row["prediction"] for row in rows]
    assert len(predicted(trained, inputs["graph"], tmp_path, embeddings=True)[0]) == 1 + embedding_width


def test_a_trainers_own_network_and_predictions_are_used(inputs, tmp_path):
    trained = run_stage(Train, tmp_path / "train", inputs | {"trainer": "others:Building"})
    with np.load(trained / "model.npz") as model:
        assert model["first.lin_l.weight"].shape == (7, 32)
    assert metrics_in(trained)["test_accuracy"] < 0.1
    assert predicted(trained, inputs["graph"], tmp_path, 2) == rows_in(trained / "predictions.csv")


def test_heads_reach_an_own_network(inputs, tmp_path):
    trained = run_stage(Train, tmp_path / "train", inputs | {"network": "torch_geometric.nn:GAT", "heads": 4})
    with np.load(trained / "model.npz") as model:
        assert model["convs.0.att_src"].shape == (1, 4, 4)


def test_a_retry_of_an_own_network_ends_the_same(inputs, tmp_path, monkeypatch, capsys):
    settings = inputs | LAZY | {"checkpoint_seconds": 0}
    interrupt_training(monkeypatch, settings, tmp_path / "retried", epoch=3)
    retried, whole = (run_stage(Train, tmp_path / name, settings) for name in ("retried", "whole"))
    assert "resuming from the checkpoint after epoch 3" in capsys.readouterr().out
    assert rows_in(retried / "learning_curve.csv") == rows_in(whole / "learning_curve.csv")


def test_after_an_edit_the_old_model_neither_predicts_nor_resumes(inputs, tmp_path, capsys):
    trained = run_stage(Train, tmp_path / "train", inputs | LAZY)
    (tmp_path / "others.py").write_text(OTHERS.replace("ReLU", "Tanh"))
    with pytest.raises(InputError, match="has changed since this model was trained"):
        predicted(trained, inputs["graph"], tmp_path)
    run_stage(Train, trained, inputs | LAZY)
    assert "starting afresh" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("others:Lazy", r"(?s)cannot create others:Lazy: .*'width'.*network_args"),
        ("others:NoForward", "NoForward has no forward"),
        ("others:Building", "is not a network"),
        ("others:TakesData", r"(?s)cannot call TakesData.*forward\(self, x, edge_index\)"),
        ("others:WrongWidth", r"returns \(2, 32\) instead of \(2, 6\)"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(inputs, tmp_path, network, message):
    with pytest.raises(InputError, match=message):
        run_stage(Train, tmp_path / "train", inputs | {"network": network})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": "graphsage"}, "Choose gcn, sage, gat"),
        ({"network": "GAT", "hidden": 10}, "multiple of heads"),
        ({"network_args": {"width": 1}}, "gcn takes no network_args"),
    ],
)
def test_bad_settings_are_refused_at_planning(settings, message):
    with pytest.raises(ValidationError, match=message):
        TrainingSettings(**settings)


def test_the_manuals_loop_learns(inputs, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["loop.py", str(inputs["graph"])])
    model = runpy.run_path("loop.py")["model"].eval()
    (batch,) = Loader(inputs["graph"], [-1, -1], split="test")
    assert (model(batch.x, batch.edge_index)[: batch.batch_size].argmax(dim=1) == batch.y).float().mean() > 0.8


def contents(batches):
    return [(batch.n_id.tolist(), batch.edge_index.tolist(), batch.x.sum().item()) for batch in batches]


def test_the_loaders_give_the_batches_of_the_stages_with_their_rows(inputs):
    graph, features = generate_graph(0, directed=False)
    stored, loader = StoredLoader(**inputs), Loader(inputs["graph"], batch_size=100, threads=2)
    for epoch in range(stored.epochs):
        assert contents(loader) == contents(stored.epoch(epoch))
    for batch in stored.epoch(7):
        assert torch.equal(batch.x, torch.tensor(features)[batch.n_id])
        assert (batch.to("meta").x.shape, batch.to("meta").y.device.type) == ((batch.num_nodes, 32), "meta")
        assert batch.y.tolist() == graph.labels[batch.n_id[: batch.batch_size]].tolist()
    shares = [Loader(inputs["graph"], batch_size=100, rank=rank, workers=2) for rank in range(2)]
    seeds = [node for share in shares for batch in share for node in batch.n_id[: batch.batch_size].tolist()]
    assert sorted(seeds) == graph.nodes_in(Split.TRAIN).tolist()
    assert sum(map(len, shares)) == len(loader)


def test_the_loader_gives_the_held_out_pairs_of_a_link_task(tmp_path):
    graph = run_stage(Prepare, tmp_path / "prepare", {"task": "link", "features": "none"})
    links = generate_graph(0, directed=False, task="link")[0].links[Split.TEST]
    pairs = {0: [], 1: []}
    for batch in Loader(graph, split="test"):
        for pair, label in zip(batch.n_id[batch.edge_label_index].T.tolist(), batch.y.tolist(), strict=True):
            pairs[label].append(pair)
    assert (sorted(pairs[1]), sorted(pairs[0])) == (sorted(links.present.tolist()), sorted(links.absent.tolist()))
    assert next(iter(Loader(graph, negatives=3))).y.mean() == 0.25

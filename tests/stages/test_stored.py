"""Files that the first release wrote, which every later version must open. They are never written again.

The graph is a ring of the nodes a to h, and node number n has the features (n / 8, n % 2). The GCN was stopped
after two of four epochs, and the click model after one of two passes. The figures are of uninterrupted runs.
"""

import csv
import json
import shutil

import numpy as np
import pytest

from submitter.stage import InputError, Task
from submitter_plugins.stages.ctr.clicks import Clicks, keys_of
from submitter_plugins.stages.ctr.model import Ctr
from submitter_plugins.stages.ctr.settings import ClickSettings, FeedSettings
from submitter_plugins.stages.definitions import Train
from submitter_plugins.stages.graph import Graph, Split
from submitter_plugins.stages.model_base import Layout
from submitter_plugins.stages.storage import FORMAT, MANIFEST, load_archive, save_archive
from submitter_plugins.stages.stored_passes import StoredPass
from submitter_plugins.stages.table import Table, locate
from tests.helpers import REPOSITORY
from tests.stages.running import predicted, rows_in, run_stage

KEYS = np.array([0, 7, 2**63, 2**64 - 1], np.uint64)
ROWS = np.array([[0.008742, -0.343836], [-0.438987, -0.474634], [-0.489716, -0.498324], [-0.501008, -0.489630]])


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(REPOSITORY / "tests/stored/stages", tmp_path / "stored")


def open_table(stored):
    return Table.load(stored / "table")


def resume_gcn(stored):
    folders = {"graph": stored / "gcn/prepare", "batches": stored / "gcn/sample", "rows": stored / "gcn/pull"}
    settings = {"hidden": 4, "dropout": 0, "learning_rate": 0.1, "checkpoint_seconds": 0}
    return run_stage(Train, stored / "gcn/train", folders | settings)


def resume_ctr(stored):
    model = Ctr(FeedSettings(epochs=2, passes_per_epoch=1), ClickSettings(shards=1, factors=1), Layout())
    out = stored / "ctr/train"
    model.run_single(Task(out, out), {"prepare": stored / "ctr/prepare"})
    return out


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_table_has_its_rows(stored, ranks):
    owners, _ = locate(KEYS, 2, ranks)
    for rank in range(ranks):
        pulled = Table.load(stored / "table", rank=rank, ranks=ranks).pull(KEYS[owners == rank])
        np.testing.assert_allclose(pulled, ROWS[owners == rank], atol=1e-6)


def test_the_table_keeps_its_seed_and_its_optimisers_state(stored):
    table = open_table(stored)
    np.testing.assert_allclose(table.pull([1]), [[-0.003255, 0.005262]], atol=1e-6)
    table.push([7], [[1, 1]])  # its one earlier gradient was (2, 3)
    np.testing.assert_allclose(table.pull([7])[0], ROWS[1] - 0.5 / np.sqrt([1 + 4 + 1, 1 + 9 + 1]), atol=1e-6)


def test_the_prepared_graph_and_its_pass(stored):
    graph = Graph.load(stored / "gcn/prepare/graph")
    assert (graph.node_ids(), graph.classes) == (list("abcdefgh"), ["even", "odd"])
    assert graph.adjacency.sources.reshape(8, 2).tolist() == [sorted([(n - 1) % 8, (n + 1) % 8]) for n in range(8)]
    assert (graph.labels.tolist(), graph.nodes_in(Split.VAL).tolist()) == ([0, 1] * 4, [4, 5])
    (batch,) = StoredPass(stored / "gcn/sample", 0).batches(3)
    assert batch.seeds.tolist() == [1, 2, 0, 3]
    assert [block.sources.tolist() for block in batch.blocks] == [[2, 3, 0, 1], [1, 3, 0, 1]]
    for table in ("gcn/prepare/features", "gcn/pull/0"):
        assert Table.load(stored / table).pull([3, 0]).tolist() == [[3 / 8, 1], [0, 0]]


def test_the_gcn_resumes(stored, capsys):
    with (resume_gcn(stored) / "learning_curve.csv").open() as file:
        losses = [float(row["val_loss"]) for row in csv.DictReader(file)]
    assert "resuming from the checkpoint after epoch 2" in capsys.readouterr().out
    assert losses == pytest.approx([0.53158, 0.45772, 0.37492, 0.30601], abs=1e-4)


def test_a_model_that_records_only_its_widths_predicts(stored, tmp_path):
    trained = resume_gcn(stored)
    weights, facts = load_archive(trained / "model.npz", "GCN")
    save_archive(
        trained / "model.npz", "GCN", weights, **{key: facts[key] for key in ("widths", "classes", "self_loops")}
    )
    assert predicted(trained, stored / "gcn/prepare", tmp_path) == rows_in(trained / "predictions.csv")


def test_the_click_model_resumes(stored, capsys):
    clicks = Clicks.load(stored / "ctr/prepare").train
    assert set(clicks.keys[clicks.clicked == 1, 0]) == set(keys_of("site", ["x"]))
    passes = json.loads((resume_ctr(stored) / "metrics.json").read_text())["passes"]
    assert "resuming from the checkpoint after pass 1" in capsys.readouterr().out
    assert [record["train_loss"] for record in passes] == pytest.approx([0.59605, 0.56092], abs=1e-4)


def make_newer(path):
    manifest = json.dumps({"format": FORMAT + 1, "laid out": "otherwise"})
    if path.is_dir():
        (path / MANIFEST).write_text(manifest)
    else:
        np.savez(path, **{MANIFEST: np.array(manifest.encode())})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("newer", "use"),
    [
        ("table", open_table),
        *((f"gcn/{part}", resume_gcn) for part in ("prepare/graph", "sample/0", "pull/0", "train/checkpoint.npz")),
        *((f"ctr/{part}", resume_ctr) for part in ("prepare", "train/checkpoints/1", "train/checkpoints/1/dense")),
    ],
)
def test_a_newer_format_is_refused_and_left_untouched(stored, newer, use):
    make_newer(stored / newer)
    before = contents(stored)
    with pytest.raises(InputError, match=rf"{newer}.*written in format {FORMAT + 1}.*\n.*Upgrade dag-submitter"):
        use(stored)
    assert contents(stored) == before

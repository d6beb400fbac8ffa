"""Each task learns, reports a metric that its predictions bear out, and predicts the same again from its model."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from submitter.stage import InputError
from submitter_plugins.stages.definitions import Prepare, Train
from submitter_plugins.stages.graph import NO_LABEL, Graph, Split, encode_ids
from submitter_plugins.stages.stored_passes import StoredPass
from tests.stages.running import interrupt_training, metrics_in, predicted, rows_in, run_stage, sample_and_pull

SETTINGS = {"dropout": 0.1, "hidden": 32, "validate_every": 2, "checkpoint_seconds": 0}


def prepared(work, change=None, **args):
    folder = run_stage(Prepare, work / "prepare", args)
    if change:
        change(Graph.load(folder / "graph")).save(folder / "graph")
    return folder


def inputs_for(graph, work, epochs=12, batch_size=100):
    return sample_and_pull(graph, work, epochs=epochs, batch_size=batch_size, neighbours=10, self_loops=True) | SETTINGS


def accuracy(rows):
    return np.mean([row["prediction"] == row["label"] for row in rows])


def r2(rows, scale=float):
    predictions, labels = (np.array([scale(float(row[name])) for row in rows]) for name in ("prediction", "label"))
    return 1 - np.square(predictions - labels).sum() / np.square(labels - labels.mean()).sum()


def micro_f1(rows):
    said, true = (
        {(row["node"], tag) for row in rows for tag in row[name].split("|") if tag} for name in ("prediction", "label")
    )
    return 2 * len(said & true) / (len(said) + len(true))


def auc(rows):
    linked, others = ([float(row["probability"]) for row in rows if row["label"] == label] for label in "10")
    return mannwhitneyu(linked, others).statistic / len(linked) / len(others)


def in_split(rows, split="test"):
    return [row for row in rows if row["split"] == split]


@pytest.mark.parametrize(
    ("task", "network", "metric", "measure", "least"),
    [
        ("classify", "sage", "accuracy", accuracy, 0.85),
        ("classify", "gat", "accuracy", accuracy, 0.85),
        ("regress", "sage", "r2", r2, 0.6),
        ("multilabel", "gcn", "f1", micro_f1, 0.85),
    ],
)
def test_a_node_task(tmp_path, task, network, metric, measure, least):
    graph = prepared(tmp_path, task=task)
    trained = run_stage(Train, tmp_path / "train", inputs_for(graph, tmp_path) | {"network": network})
    metrics, rows = metrics_in(trained), rows_in(trained / "predictions.csv")
    assert metrics[f"test_{metric}"] > least
    for split in ("val", "test"):
        assert measure(in_split(rows, split)) == pytest.approx(metrics[f"{split}_{metric}"], abs=1e-5)
    curve = [row[f"val_{metric}"] for row in rows_in(trained / "learning_curve.csv")]
    assert max(map(float, filter(None, curve))) == metrics[f"val_{metric}"]

    again = predicted(trained, graph, tmp_path, chunks=4)  # one more than there are batches
    assert [row["node"] for row in again] == [row["node"] for row in rows]
    assert measure(in_split(again)) == pytest.approx(metrics[f"test_{metric}"], abs=1e-5)
    vectors = predicted(trained, graph, tmp_path, chunks=2, embeddings=True)
    assert (len(vectors), list(vectors[0])) == (len(rows), ["node", *(f"e{number}" for number in range(32))])


def test_large_amounts_are_learned_and_logarithms_are_undone(tmp_path):
    graph = prepared(tmp_path, lambda graph: replace(graph, labels=graph.labels + 50, transform="log"), task="regress")
    trained = run_stage(Train, tmp_path / "train", inputs_for(graph, tmp_path))
    rows, metrics = in_split(rows_in(trained / "predictions.csv")), metrics_in(trained)
    assert 0.6 < metrics["test_r2"] == pytest.approx(r2(rows, np.log), abs=1e-4)
    assert metrics["label_transform"] == "log"


def test_links_are_predicted_without_seeing_them(tmp_path):
    graph = prepared(tmp_path, task="link")
    inputs = inputs_for(graph, tmp_path, epochs=4, batch_size=10**6)
    trained = run_stage(Train, tmp_path / "train", inputs)
    rows, score = in_split(rows_in(trained / "predictions.csv")), metrics_in(trained)["test_auc"]
    assert 0.7 < score == pytest.approx(auc(rows))

    vectors = {row.pop("node"): np.array([*row.values()], float) for row in predicted(trained, graph, tmp_path, 2)}
    again = [row | {"probability": vectors[row["src"]] @ vectors[row["dst"]]} for row in rows]
    assert auc(again) == pytest.approx(score, abs=1e-5)

    links, asked = Graph.load(graph / "graph").links, []
    held_out = {frozenset(pair) for split in (Split.VAL, Split.TEST) for pair in links[split].present.tolist()}
    for batch in StoredPass(inputs["batches"], 0).batches(1):
        own = batch.nodes[batch.pairs[batch.pairs[:, 2] == 1, :2]].tolist()
        assert len(batch.pairs) == 2 * len(own)
        asked += own
        for block in batch.blocks:
            targets = np.repeat(batch.nodes[: block.target_count], np.diff(block.offsets))
            seen = set(map(frozenset, zip(batch.nodes[block.sources].tolist(), targets.tolist(), strict=True)))
            assert len(seen) > len(links[Split.TRAIN].present) / 2
            assert not seen & (held_out | set(map(frozenset, own)))
    assert sorted(asked) == sorted(links[Split.TRAIN].present.tolist())


def test_without_validation_and_test_labels_the_last_epoch_predicts_every_node(tmp_path):
    def only_training_labels(graph):
        return replace(graph, labels=np.where(graph.splits == Split.TRAIN, graph.labels, NO_LABEL).astype(np.int32))

    trained = run_stage(Train, tmp_path / "train", inputs_for(prepared(tmp_path, only_training_labels), tmp_path))
    metrics, rows = metrics_in(trained), in_split(rows_in(trained / "predictions.csv"))
    assert (metrics["val_accuracy"], metrics["test_accuracy"], metrics["best_epoch"]) == (None, None, 12)
    assert {row["label"] for row in rows} == {""}
    assert accuracy([row | {"label": f"community-{int(row['node']) // 500}"} for row in rows]) > 0.85


def test_an_id_that_is_a_formula_stays_text(tmp_path):
    ids = ["=1+1", "@SUM(A1)", "-2+3|x", "-1", "@name", *map(str, range(5, 3000))]
    graph = prepared(tmp_path, lambda graph: replace(graph, encoded_ids=encode_ids(ids)))
    rows = rows_in(run_stage(Train, tmp_path / "train", inputs_for(graph, tmp_path, epochs=1)) / "predictions.csv")
    assert [row["node"] for row in rows[:5]] == ["'=1+1", "'@SUM(A1)", "'-2+3|x", "-1", "@name"]


@pytest.fixture(scope="module")
def featureless(tmp_path_factory):
    work = tmp_path_factory.mktemp("featureless")
    inputs = inputs_for(prepared(work, features="none"), work)
    return inputs, run_stage(Train, work / "train", inputs)


def test_embeddings_are_learned_and_kept_with_the_best_model(featureless, tmp_path):
    inputs, trained = featureless
    assert metrics_in(trained)["test_accuracy"] > 0.5  # guessing gives 1 in 6
    frozen = run_stage(Train, tmp_path / "frozen", inputs | {"embedding_rate": 1e-12})
    assert metrics_in(frozen)["test_accuracy"] < metrics_in(trained)["test_accuracy"] - 0.1
    rows = predicted(trained, inputs["graph"], tmp_path)
    assert rows == rows_in(trained / "predictions.csv")
    assert accuracy(in_split(rows, "val")) == pytest.approx(metrics_in(trained)["val_accuracy"])


def test_a_retry_resumes_the_embeddings(featureless, tmp_path, monkeypatch, capsys):
    inputs, trained = featureless
    interrupt_training(monkeypatch, inputs, tmp_path, epoch=7)
    run_stage(Train, tmp_path, inputs)
    assert "resuming from the checkpoint after epoch 7" in capsys.readouterr().out
    for name in ("learning_curve.csv", "predictions.csv"):
        assert rows_in(tmp_path / name) == rows_in(trained / name)
    assert [folder.name for folder in (tmp_path / "checkpoint-embeddings").iterdir()] == ["12"]


def test_embeddings_follow_their_ids_into_another_graph(featureless, tmp_path):
    inputs, trained = featureless
    graph = Graph.load(inputs["graph"] / "graph")
    targets = np.repeat(np.arange(3000), np.diff(graph.adjacency.offsets))
    backwards = replace(
        graph,
        adjacency=type(graph.adjacency).from_edges(2999 - graph.adjacency.sources, 2999 - targets, 3000, directed=True),
        encoded_ids=encode_ids(graph.node_ids()[::-1]),
        identity="another",
    )
    rows = predicted(trained, prepared(tmp_path, lambda _: backwards, features="none"), tmp_path)
    expected = rows_in(trained / "predictions.csv")
    assert [row["prediction"] for row in rows[::-1]] == [row["prediction"] for row in expected]

    renamed = replace(backwards, encoded_ids=encode_ids(["new", *graph.node_ids()[1:]]))
    with pytest.raises(InputError, match="no embedding for 1 of these nodes, such as 'new'"):
        predicted(trained, prepared(tmp_path, lambda _: renamed, features="none"), tmp_path)


def test_a_model_refuses_a_graph_of_another_kind(tmp_path):
    trained = run_stage(Train, tmp_path / "train", inputs_for(prepared(tmp_path), tmp_path, epochs=1))
    with pytest.raises(InputError, match="takes 32 features, and this graph has 0"):
        predicted(trained, prepared(tmp_path, features="none"), tmp_path)
    with pytest.raises(InputError, match="task is classify, and this graph was prepared for regress"):
        predicted(trained, prepared(tmp_path, task="regress"), tmp_path)

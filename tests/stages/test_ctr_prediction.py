import csv
import json
import shutil

import numpy as np
import pytest

from submitter.stage import InputError, Task
from submitter_plugins.stages.ctr.clicks import Clicks
from submitter_plugins.stages.ctr.model import Ctr, PrepareClicks
from submitter_plugins.stages.ctr.prediction import predict_chunk
from submitter_plugins.stages.ctr.settings import ClickSettings, FeedSettings
from submitter_plugins.stages.metrics import area_under_curve
from submitter_plugins.stages.model_base import Layout
from tests.helpers import REPOSITORY
from tests.stages.running import run_stage

HEADER = ["id", "click", "price", "tags", "site"]
ROWS = [
    [f"r{n}", int(n * 37 % 101 + n % 40 > 80), n * 37 % 101 / 4, f"t{n % 5}|t{n % 7}", f"s{n % 3}"] for n in range(600)
]
OWN_TRAINER = """
import torch
from submitter_plugins.stages.ctr.trainer import ClickTrainer

class Normalised(ClickTrainer):
    def build_network(self):
        inputs = self.clicks.train.keys.shape[1] * self.settings.width
        layers = [torch.nn.BatchNorm1d(inputs), torch.nn.Dropout(0.1), torch.nn.Linear(inputs, 1)]
        return torch.nn.Sequential(torch.nn.Flatten(), *layers, torch.nn.Flatten(0))
"""


def prepare(out, rows, columns=range(5), **args):
    file = out.with_suffix(".csv")
    file.write_text("".join(",".join(str(row[column]) for column in columns) + "\n" for row in rows))
    return run_stage(PrepareClicks, out, {"data": str(file), **args})


def train(out, prepared, **settings):
    Ctr(FeedSettings(), ClickSettings(shards=1, **settings), Layout()).run_single(Task(out, out), {"prepare": prepared})
    return out


def predict(trained, prepared, chunks=1, **options):
    rows = []
    for chunk in range(chunks):
        predict_chunk(trained, prepared, Task(trained, trained, chunk, chunks), **{"embeddings": False, **options})
        with (trained / "predictions.csv").open(newline="") as file:
            rows += csv.DictReader(file)
    return rows


def numbers(rows, name="probability"):
    return np.array([float(row[name]) for row in rows])


def assert_gives_the_test_auc(trained, rows):
    test = [row for row in rows if row["split"] == "test"]
    expected = json.loads((trained / "metrics.json").read_text())["test_auc"]
    assert area_under_curve(numbers(test, "clicked"), numbers(test)) == pytest.approx(expected)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    prepared = prepare(folder / "prepare", [HEADER, *ROWS])
    return train(folder / "train", prepared), prepared


def test_predictions_follow_the_file_and_give_the_test_auc(model):
    rows = predict(*model, chunks=7)
    assert list(rows[0]) == ["row", "id", "probability", "clicked", "split"]
    expected = [(str(number), name, str(click)) for number, (name, click, *_) in enumerate(ROWS, 1)]
    assert [(row["row"], row["id"], row["clicked"]) for row in rows] == expected
    assert_gives_the_test_auc(model[0], rows)


@pytest.mark.parametrize("columns", [(0, 1, 2, 3, 4), (4, 3, 2)], ids=["labelled", "reordered"])
def test_new_rows_are_read_as_the_training_read_its_own(model, tmp_path, columns):
    new = prepare(tmp_path / "new", [[name.upper() for name in HEADER], *ROWS[5:8]], columns, like=model[1])
    rows = predict(model[0], new, chunks=4)
    assert ([row["row"] for row in rows], "clicked" in rows[0]) == (["1", "2", "3"], 1 in columns)
    np.testing.assert_allclose(numbers(rows), numbers(predict(*model)[5:8]), rtol=1e-5)


def test_new_rows_may_hold_what_the_training_never_saw(model, tmp_path):
    unseen = [["=1+1", "", 1e9, "t1|new", "elsewhere"], ["b", 1, 25, "t1|new", "elsewhere"], ["c", 0, "", "", ""]]
    rows = predict(model[0], prepare(tmp_path / "new", [HEADER, *unseen], like=model[1]))
    assert [(row["id"], row["clicked"]) for row in rows] == [("'=1+1", ""), ("b", "1"), ("c", "0")]
    beyond, highest, empty = numbers(rows)
    assert beyond == pytest.approx(highest)
    assert 0 < empty < highest


def test_without_a_header_the_clicks_may_be_left_out(tmp_path):
    prepared = prepare(tmp_path / "prepare", ROWS, (1, 2, 4))
    trained = train(tmp_path / "train", prepared)
    for columns in [(1, 2, 4), (2, 4)]:
        new = prepare(tmp_path / "new", ROWS, columns, like=prepared)
        np.testing.assert_allclose(numbers(predict(trained, new)), numbers(predict(trained, prepared)), rtol=1e-5)
    with pytest.raises(InputError, match="4 columns, where the model's data had 3"):
        prepare(tmp_path / "new", ROWS, (0, 1, 2, 4), like=prepared)


def test_an_own_network_is_restored_with_its_buffers(model, tmp_path, monkeypatch):
    (tmp_path / "normalised_clicks.py").write_text(OWN_TRAINER)
    monkeypatch.syspath_prepend(tmp_path)
    trained = train(tmp_path / "train", model[1], trainer="normalised_clicks:Normalised", factors=2)
    assert_gives_the_test_auc(trained, predict(trained, model[1]))


def test_a_prepared_folder_of_the_release_serves_predictions(tmp_path):
    prepared = shutil.copytree(REPOSITORY / "tests/stored/stages/ctr/prepare", tmp_path / "prepare")
    trained = train(tmp_path / "train", prepared)
    own = predict(trained, prepared, chunks=2)
    assert list(own[0]) == ["row_in_split", "probability", "clicked", "split"]
    assert_gives_the_test_auc(trained, own)
    new = predict(trained, prepare(tmp_path / "new", [["site"], ["x"]], [0], like=prepared))
    np.testing.assert_allclose(numbers(new), numbers(row for row in own if row["clicked"] == "1")[0], rtol=1e-5)


def test_what_cannot_be_predicted_is_refused(model, tmp_path):
    with pytest.raises(InputError, match="no vector for an impression"):
        predict(*model, embeddings=True)
    with pytest.raises(InputError, match="no column is called 'price'"):
        prepare(tmp_path / "new", [HEADER, *ROWS], (0, 1, 3, 4), like=model[1])
    with pytest.raises(InputError, match="trained on other prepared data"):
        predict(model[0], prepare(tmp_path / "other", [HEADER, *ROWS[1:]]))
    with pytest.raises(InputError, match="prepared for predictions, not for training"):
        Clicks.load(prepare(tmp_path / "new", [HEADER, *ROWS], like=model[1]))

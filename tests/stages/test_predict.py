"""A staged `train` with chunks, and `submit predict` from its folders."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from submitter import InputError, Pipeline
from submitter.commands import find_finished_task
from submitter_plugins.stages.launching.prediction_pipeline import prediction_pipeline
from submitter_plugins.stages.launching.prediction_stages import JoinPredictions
from tests.helpers import Project
from tests.stages.running import EXAMPLE, run_stage

pytestmark = pytest.mark.slow


def write_graph(project, folder, nodes, *, labelled=True):
    """A ring whose features give each node's class away."""
    project.write(f"{folder}/links.csv", "a,b\n" + "".join(f"{n},{(n + 4) % nodes}\n" for n in range(nodes)))
    if labelled:
        project.write(f"{folder}/kinds.csv", "id,kind\n" + "".join(f"{n},{'wxyz'[n % 4]}\n" for n in range(nodes)))
    np.save(project.folder / folder / "features.npy", np.eye(4)[np.arange(nodes) % 4])


@pytest.fixture
def trained(tmp_path):
    """A project that has trained two models. The first has a learning rate that is too low to learn anything."""
    project = Project(tmp_path / "a [project] {{ x }}")
    write_graph(project, "data", 60)
    data = json.loads(EXAMPLE.read_text())
    data["params"] |= {"data": "data", "epochs": 20, "passes": 1, "dropout": 0, "hidden": 16}
    data["nodes"]["prepare"]["args"] |= {"edges": "links.csv", "labels": {"file": "kinds.csv", "label": "kind"}}
    data["nodes"]["train"]["chunks"] = {"items": ["1e-9", 0.05]}
    data["nodes"]["train"]["args"]["learning_rate"] = "{{ chunk.item }}"
    project.write("pipeline.json", data)
    project.run()
    return project


def pipeline_for(folder, out="unwritten.csv", warn=print, **assignments):
    task = find_finished_task(folder)
    return prediction_pipeline(task, Path(out).absolute(), assignments, embeddings=False, chunks=None, warn=warn)


def test_a_sweep_and_predictions_from_its_best_model(trained, project, tmp_path, monkeypatch):
    """One test, because the training is slow."""
    good = next(trained.folder.glob(".submit/latest/train/0_05-*"))
    monkeypatch.chdir(trained.folder)
    check_that_each_chunk_has_its_model_and_its_rank(trained)
    check_new_data_from_another_folder(trained, good, project)
    check_that_nothing_old_is_reused(trained, good, tmp_path)
    check_that_wrong_requests_are_refused(good)


def check_that_each_chunk_has_its_model_and_its_rank(trained):
    assert len(list(trained.folder.glob(".submit/latest/train/*/model.npz"))) == 2
    rows = trained.json("results", "pipeline.json", "train")["rows"]
    assert [row["item"] for row in rows] == ["1e-9", "0.05"]
    assert rows[0]["val_accuracy"] < rows[1]["val_accuracy"] == 1
    table = trained.cli("results", "pipeline.json", "train").stdout
    assert table.index("0.05") < table.index("1e-9")


def check_new_data_from_another_folder(trained, good, project):
    write_graph(project, "new", 88, labelled=False)
    project.cli("predict", "--trained", good, "--out", "new.csv", "--set", "data=new", "--chunks", 2)
    with (project.folder / "new.csv").open() as file:
        rows = [(row["node"], row["prediction"]) for row in csv.DictReader(file)]
    assert rows == [(str(n), "wxyz"[n % 4]) for n in range(88)]
    assert good.exists()
    assert [node["to_run"] for node in trained.json("plan", "pipeline.json")["nodes"]] == [0] * 4

    def to_run():
        pipeline = pipeline_for(good, data=str(project.folder / "new"))
        return [node["to_run"] for node in pipeline.plan(to=["predict-data"])["nodes"]]

    assert to_run() == [0]
    write_graph(project, "new", 92, labelled=False)
    assert to_run() == [1]


def check_that_nothing_old_is_reused(trained, good, tmp_path):
    copy = Project(Path(shutil.copytree(trained.folder, tmp_path / "copy", symlinks=True)))
    folder, warnings = copy.folder / good.relative_to(trained.folder), []

    def keys():
        return {node["name"]: node["key"] for node in pipeline_for(folder, warn=warnings.append).plan()["nodes"]}

    before = keys()
    (folder / "model.npz").write_bytes(b"trained again")
    assert keys()["predict"] != before["predict"]
    assert ("predict-data" in before, warnings) == (False, [])
    write_graph(copy, "data", 64)
    assert "predict-data" in keys()
    assert "read again" in warnings[0]
    shutil.rmtree((copy.folder / ".submit/latest/prepare").resolve())
    with pytest.raises(InputError, match="the data that the model was trained on has been removed"):
        keys()


def check_that_wrong_requests_are_refused(good):
    assert find_finished_task(".submit/latest/train@0.05").out == good.resolve()
    for folder, options, message in [
        (".submit/latest/train@0.5", {}, "0.5"),
        ("nothing", {}, "there is no such folder"),
        ("data", {}, "not the folder of a node"),
        (".submit/latest/prepare", {}, "the stage 'prepare' wrote this folder"),
        (".submit/latest/train", {}, "(?s)2 chunks of 'train'.*ending the path in @1e-9"),
        (good, {"hidden": "3"}, "'hidden' cannot be set"),
        (good, {"data": "nothing"}, "--set data: there is no file or folder"),
        (good, {"data": ".submit"}, "has no links.csv"),
        (good, {"out": "nothing/p.csv"}, "--out: there is no folder"),
        (good, {"out": "data/kinds.csv"}, "among the files of the data"),
        (good, {"out": ".submit/latest/train/p.csv"}, "among the run's results"),
    ]:
        with pytest.raises(InputError, match=message):
            pipeline_for(folder, **options)


def test_an_unfinished_folder_is_refused(project):
    run = Pipeline.load(project.pipeline({"train": {"command": "true"}})).submit(paused=True)
    with pytest.raises(InputError, match=f"has not succeeded in run {run.id}"):
        find_finished_task(project.folder / ".submit/latest/train")


def test_parts_are_joined_under_one_header_or_not_at_all(project):
    header = 'node,"p(a\nb)"\r\n'
    parts = [
        project.write(f"{n}/predictions.csv", header + rows).parent for n, rows in enumerate(["1,a\n", "", "2,b\n"])
    ]
    args = {"parts": project.write("parts", "".join(f"{part}\n" for part in parts)), "file": project.folder / "all.csv"}
    run_stage(JoinPredictions, project.folder / "out", args)
    shutil.rmtree(parts[2])
    with pytest.raises(InputError, match="cannot be joined"):
        run_stage(JoinPredictions, project.folder / "out", args)
    assert args["file"].read_bytes().decode() == header + "1,a\n2,b\n"
    assert list(project.folder.glob(".*")) == []

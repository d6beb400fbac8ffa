import csv
import json
import subprocess
import sys
from statistics import mean
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from submitter.stage import InputError, Task
from submitter_plugins.stages.definitions import Prepare, Pull, Sample, Train
from submitter_plugins.stages.generated import generate_graph
from submitter_plugins.stages.graph_settings import PullArgs, SampleArgs
from submitter_plugins.stages.stored_passes import StoredPass
from submitter_plugins.stages.table import MissingKey, Table
from tests.stages import running
from tests.stages.running import run_example, run_stage

EPOCHS = 6
RESULTS = ("metrics.json", "predictions.csv", "learning_curve.csv", "learning_curve.svg")


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return run_stage(Prepare, tmp_path_factory.mktemp("prepare"), {"scaling": "none"})


@pytest.fixture(scope="module")
def inputs(graph, tmp_path_factory):
    return sample_and_pull(graph, tmp_path_factory.mktemp("passes"), passes=2)


@pytest.fixture(scope="module")
def uninterrupted(inputs, tmp_path_factory):
    return results_in(run_stage(Train, tmp_path_factory.mktemp("train"), inputs))


def sample_and_pull(graph, work, passes, slots=1):
    return running.sample_and_pull(graph, work, passes, slots, epochs=EPOCHS, batch_size=100)


def batches_in(folder):
    passes = [StoredPass(folder, index) for index in range(StoredPass(folder, 0).pass_count)]
    return [batch.pack().tolist() for one in passes for epoch in one.epochs for batch in one.batches(epoch)]


def results_in(out):
    return {name: (out / name).read_text() for name in RESULTS}


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, text=True).strip()


@pytest.mark.parametrize(("passes", "slots"), [(1, 1), (4, 2), (EPOCHS + 3, 1)])
def test_any_chunk_count_gives_the_same_batches_and_model(graph, inputs, uninterrupted, tmp_path, passes, slots):
    other = sample_and_pull(graph, tmp_path, passes, slots)
    assert batches_in(other["batches"]) == batches_in(inputs["batches"])
    assert results_in(run_stage(Train, tmp_path / "train", other)) == uninterrupted


def test_passes_left_by_a_run_with_more_chunks_are_ignored(graph, uninterrupted, tmp_path):
    sample_and_pull(graph, tmp_path, passes=5)
    assert results_in(run_stage(Train, tmp_path / "train", sample_and_pull(graph, tmp_path, 2))) == uninterrupted


def test_a_chunk_with_an_item_is_a_whole_sampling(graph, inputs, uninterrupted, tmp_path):
    batches, rows = tmp_path / "sample/late", tmp_path / "pull/late"
    Sample().run(SampleArgs(graph=graph, epochs=EPOCHS, batch_size=100), Task(batches.parent, batches, 1, 2, "late"))
    Pull().run(PullArgs(graph=graph, batches=batches), Task(rows.parent, rows, 1, 2, "late"))
    whole = {"graph": graph, "batches": batches, "rows": rows}
    assert results_in(run_stage(Train, tmp_path / "train", whole)) == uninterrupted
    with pytest.raises(InputError, match="only one of 2 passes"):
        run_stage(Train, tmp_path / "other", whole | {"batches": inputs["batches"] / "1"})


def test_a_pass_pulls_exactly_the_rows_it_touches(inputs):
    _, features = generate_graph(0, directed=False)
    stored, pulled = StoredPass(inputs["batches"], 1), Table.load(inputs["rows"] / "1")
    touched = np.unique(np.concatenate([b.nodes for epoch in stored.epochs for b in stored.batches(epoch)]))
    assert len(pulled) == len(touched)
    np.testing.assert_array_equal(pulled.pull(touched), features[touched])
    with pytest.raises(MissingKey):
        pulled.pull(np.arange(len(features)))


@pytest.mark.parametrize(("seconds", "killed_in", "saved"), [(0, 1, 1), (0, 5, 5), (3600, 4, 3)])
def test_a_retry_resumes_to_the_same_result(
    inputs, uninterrupted, tmp_path, monkeypatch, capsys, seconds, killed_in, saved
):
    args = inputs | {"checkpoint_seconds": seconds}
    read_batches, epochs_read = StoredPass.batches, []

    def dying_once(stored, epoch):
        epochs_read.append(epoch)
        for batch in read_batches(stored, epoch):
            yield batch
            if epochs_read == list(range(killed_in + 1)):
                raise KeyboardInterrupt

    monkeypatch.setattr(StoredPass, "batches", dying_once)
    with pytest.raises(KeyboardInterrupt):
        run_stage(Train, tmp_path, args)
    assert results_in(run_stage(Train, tmp_path, args, attempt=2)) == uninterrupted
    assert epochs_read[killed_in + 1 :] == list(range(saved, EPOCHS))
    assert f"resuming from the checkpoint after epoch {saved}" in capsys.readouterr().out


def test_a_retry_after_the_last_epoch_only_writes_the_results(inputs, uninterrupted, tmp_path):
    (run_stage(Train, tmp_path, inputs) / "metrics.json").unlink()
    assert results_in(run_stage(Train, tmp_path, inputs, attempt=2)) == uninterrupted


def test_a_checkpoint_of_other_settings_is_not_resumed(inputs, uninterrupted, tmp_path):
    run_stage(Train, tmp_path, inputs | {"hidden": 3})
    assert results_in(run_stage(Train, tmp_path, inputs)) == uninterrupted


def test_a_granted_gpu_is_used_if_cuda_is_there(inputs, tmp_path, capsys):
    metrics = json.loads((run_stage(Train, tmp_path, inputs, gpus=1) / "metrics.json").read_text())
    assert metrics["device"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert ("finds no CUDA device" in capsys.readouterr().out) != torch.cuda.is_available()


def test_the_last_epoch_is_always_validated(inputs, tmp_path):
    with (run_stage(Train, tmp_path, inputs | {"validate_every": 4}) / "learning_curve.csv").open() as file:
        assert [row["epoch"] for row in csv.DictReader(file) if row["val_accuracy"]] == ["4", "6"]


def test_divergence_is_an_error(inputs, tmp_path):
    with pytest.raises(InputError, match="diverged"):
        run_stage(Train, tmp_path, inputs | {"learning_rate": 1e30})


def test_the_example_learns_and_its_files_agree(tmp_path):
    metrics = run_example(tmp_path, epochs=30)
    assert metrics["test_accuracy"] > 0.9
    assert (metrics["epochs"], metrics["generated_data"]) == (30, True)

    results = results_in(tmp_path / "train")
    predictions = list(csv.DictReader(results["predictions.csv"].splitlines()))
    for split in ("val", "test"):
        correct = [row["prediction"] == row["label"] for row in predictions if row["split"] == split]
        assert mean(correct) == pytest.approx(metrics[f"{split}_accuracy"])
    curve = csv.DictReader(results["learning_curve.csv"].splitlines())
    assert max(float(row["val_accuracy"]) for row in curve) == metrics["val_accuracy"]
    assert len(ElementTree.fromstring(results["learning_curve.svg"]).findall(".//{*}polyline")) == 3


@pytest.mark.slow
def test_cora_reaches_the_published_accuracy(shared_data, tmp_path):
    runs = [run_example(tmp_path, data=str(shared_data("cora")), seed=seed) for seed in range(3)]
    assert mean(metrics["test_accuracy"] for metrics in runs) >= 0.805
    assert not runs[0]["generated_data"]


def test_planning_imports_no_heavy_library():
    loaded = python("import sys, submitter_plugins.stages.definitions; print(*sys.modules)").split()
    assert not {"numpy", "numba", "pyarrow", "scipy", "torch"} & set(loaded)


def test_a_new_process_compiles_nothing():
    code = "from submitter_plugins.stages.sampler import _choose_edges as k; print(len(k.stats.cache_hits))"
    assert python(code) == "1"


def test_kernels_work_with_nowhere_to_cache():
    code = (
        "from numba.core.caching import _CacheLocator as Locator\n"
        "def read_only(locator): raise PermissionError\n"
        "Locator.ensure_cache_path = read_only\n"
        "from submitter_plugins.stages.kernels import mix\n"
        "print(hex(mix(0)), mix.stats.cache_path)"
    )
    assert python(code) == "0xe220a8397b1dcdaf None"


def test_arguments_are_taken_as_people_write_them():
    assert PullArgs.model_validate({"graph": 2024, "batches": True}) == PullArgs(graph="2024", batches="true")
    with pytest.raises(ValueError, match="less than or equal to 64"):
        SampleArgs(graph="g", layers=10**30)

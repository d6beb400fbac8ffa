import subprocess
import sys

import pytest

from submitter import InputError
from submitter_plugins.stages.launching.engines import choose_engine
from submitter_plugins.stages.launching.model_file import read_model_file
from submitter_plugins.stages.launching.training_pipeline import training_pipeline
from submitter_plugins.stages.model_base import load_trainer
from tests.helpers import REPOSITORY

EXAMPLE = REPOSITORY / "examples/gnn/model.yaml"


def read(path, assignments=None, site=None, flags=None):
    return read_model_file(path, assignments or {}, site=site or {}, flags=flags or {})[1]


def test_the_defaults(project):
    model = read(project.write("m.yaml", "model: GCN\nsampler:\n"))
    sampler, layout = model.sampler, model.layout
    assert (sampler.epochs, sampler.batch_size, sampler.fanouts, sampler.self_loops) == (200, 1000, (3, 3), False)
    assert (layout.server_num, layout.worker_num, layout.sender_num, layout.start_port) == (1, 1, 1, None)


def test_flags_win_over_set_over_the_profile_over_the_file():
    site = {"server_num": 2, "worker_num": 2, "sender_num": 2}
    layout = read(EXAMPLE, {"worker_num": "3", "sender_num": "3"}, site, {"sender_num": 4}).layout
    assert (layout.server_num, layout.worker_num, layout.sender_num, layout.hosts) == (2, 3, 4, 1)


def test_parameters_fill_placeholders_and_settings_of_their_name(project):
    text = "model: gcn\nparams: {seed: 5, data: a, far: 2}\n"
    text += 'sampler: {data: "in/{{ params.data }}", neighbours: [9, "{{params.far}}"], sender_num: 3, epochs: 1}'
    model = read(project.write("m.yaml", text), {"data": "b", "epochs": "7"})
    assert (model.sampler.seed, model.train.seed, model.layout.sender_num) == (5, 5, 3)
    assert (model.sampler.data, model.sampler.neighbours, model.sampler.epochs) == ("in/b", (9, 2), 7)


@pytest.mark.parametrize("word", ["no", "010", "1.10", "2024", "true"])
def test_words_stay_as_typed_and_one_value_is_a_list(project, word):
    text = f"model: ctr\nparams: {{data: {word}}}\nsampler: {{label: {word}, columns: {word}}}\n"
    file = project.write("m.yaml", text + f"train: {{log_dir: {word}}}")
    for model in (read(file), read(file, {"data": word, "label": word, "columns": word, "log_dir": word})):
        assert (model.sampler.data, model.sampler.label, model.sampler.columns) == (word, word, (word,))
        assert str(model.layout.log_dir) == word


@pytest.mark.parametrize(
    ("text", "assignments", "message"),
    [
        ("", {}, "empty"),
        ("- gcn", {}, "expected a mapping"),
        ("sampler: {}", {}, "'model' is missing"),
        ("model: gat", {}, ":1: model: unknown model 'gat'"),
        ("model: gcn\nsampler:\n  epochs: 1\n  neighbors: 3", {}, "(?s):4: sampler.neighbors.*'neighbours'"),
        ("model: gcn\ntrain:\n  worker_num: 0", {}, ":3: train.worker_num"),
        ("model: gcn\ntrain: {trainer: mine.py}", {}, "module:Class"),
        ("model: gcn\ntrain: {start_port: 65535}", {}, "above 65535"),
        ("model: gcn\nsampler: {port: 65535}\ntrain: {worker_num: 2}", {}, "above 65535"),
        ("model: gcn\ntrain: {hidden: '{{ params.h }}'}", {}, "unknown parameter 'h'"),
        ("model: gcn\nparams: {data: null}", {}, "--set data=VALUE"),
        ("model: gcn", {"epoch": "1"}, "Did you mean 'epochs'"),
        ("model: gcn", {"epochs": "many"}, "sampler.epochs: expected a whole number"),
    ],
)
def test_a_fault_is_named_with_its_file(project, text, assignments, message):
    with pytest.raises(InputError, match=message) as raised:
        read(project.write("wrong.yaml", text), assignments)
    assert "wrong.yaml" in str(raised.value)


@pytest.mark.parametrize("content", [None, "engine: slurm\nworker_num: none"])
@pytest.mark.parametrize("flag", ["--model", "--engine"])
def test_a_missing_or_wrong_file_exits_2_and_is_named(project, flag, content):
    if content:
        project.write("that.yaml", content)
    assert "that.yaml" in project.cli("train", "--model", EXAMPLE, flag, "that.yaml", code=2).stderr


def test_engine_names_take_any_case_and_single_is_the_default(monkeypatch):
    monkeypatch.setenv("SUBMIT_ENGINE", "slurm")
    names = [choose_engine(choice).name for choice in (None, "SINGLE", "localcluster", "LocalMpi")]
    assert names == ["Single", "Single", "LocalCluster", "LocalMPI"]
    with pytest.raises(InputError, match="Did you mean LocalCluster"):
        choose_engine("local-cluster")


def test_the_settings_come_first_and_keep_out_of_the_json(project):
    project.write("site.yaml", "engine: local\nworker_num: 3")
    arguments = ("train", "--model", EXAMPLE, "--engine", "site.yaml", "--work", "work", "--dry-run")
    assert ["worker_num", "3"] in [line.split() for line in project.cli(*arguments).stdout.splitlines()[:8]]
    done = project.cli(*arguments, "--json")
    assert done.stdout.startswith("{")
    assert "sampler.epochs" in done.stderr


def test_braces_in_a_path_are_not_placeholders(project):
    (project.folder / "{{ odd }}").mkdir()
    file = project.write("m.yaml", "model: gcn")
    pipeline = training_pipeline(file, "gcn", read(file, {"data": "{{ odd }}"}), "roles")
    assert pipeline.plan(warn=lambda _: None)


def test_a_trainers_module_must_exist_and_is_an_input(project):
    file = project.write("m.yaml", "model: gcn\ntrain: {trainer: 'own.fit:Mine'}")
    with pytest.raises(InputError, match=r"m\.yaml: train\.trainer: cannot find"):
        training_pipeline(file, "gcn", read(file), "single")
    source = project.write("own/fit.py", "class Mine: ...\nraise SystemExit('planning must not run this')")
    assert training_pipeline(file, "gcn", read(file), "single").to_dict()["nodes"]["train"]["inputs"] == [str(source)]


@pytest.mark.parametrize(("name", "message"), [("Absent", "has no Absent"), ("JSONDecoder", "is not a trainer")])
def test_a_trainer_must_extend_the_standard_one(monkeypatch, name, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(InputError, match=message):
        load_trainer(f"json:{name}", dict)


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        (["launching.command"], "pydantic"),
        (["launching.model_file", "launching.training_pipeline", "launching.stage", "gcn.gcn_model"], "numpy"),
        (["gcn.data_roles"], "torch"),
    ],
)
def test_slow_imports_wait_until_they_are_needed(modules, unwanted):
    imports = ", ".join(f"submitter_plugins.stages.{module}" for module in modules)
    subprocess.run([sys.executable, "-c", f"import sys, {imports}; assert {unwanted!r} not in sys.modules"], check=True)

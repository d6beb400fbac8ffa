import json
import shlex
import subprocess
import sys

import pytest

from submitter import InputError, Pipeline
from submitter.api.pipeline import frozen_plan
from submitter_plugins.stages.launching.engines import choose_engine
from submitter_plugins.stages.launching.model_file import read_model_file, settings_table
from submitter_plugins.stages.launching.stage import TrainModelArgs
from submitter_plugins.stages.launching.training_pipeline import training_pipeline
from submitter_plugins.stages.model_base import code_digest, load_trainer
from tests.helpers import REPOSITORY

EXAMPLE = REPOSITORY / "examples/gnn/model.yaml"


def read(path, assignments=None, site=None, flags=None):
    return read_model_file(path, assignments or {}, site=site or {}, flags=flags or {})[1]


def plan(path, launch="single", **assignments):
    """The planned nodes by name."""
    name, model, sweep = read_model_file(path, assignments, site={}, flags={})
    pipeline = training_pipeline(path, name, model, launch, sweep)
    return {node["name"]: node for node in pipeline.plan(warn=lambda _: None)["nodes"]}


def staged(project, **args_by_node):
    """The example's staged pipeline, with further arguments."""
    data = json.loads(EXAMPLE.with_name("pipeline.json").read_text())
    for name, args in args_by_node.items():
        data["nodes"][name]["args"] |= args
    return Pipeline.from_dict(data, folder=project.folder)


def keys(pipeline):
    return {node["name"]: node["key"] for node in pipeline.plan(warn=lambda _: None)["nodes"]}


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
        ("model: gcn\nmatrix: {hiden: [1]}", {}, "Did you mean 'hidden'"),
        ("model: gcn\nmatrix: {hidden: []}", {}, "matrix.hidden: the field has no values"),
        ("model: gcn\nmatrix: {hidden: [8, many]}", {}, "train.hidden: expected a whole number"),
        ("model: gcn\nmatrix: {worker_num: [1, 2]}", {}, "all variants have the same worker_num"),
        ("model: gcn\nparams: {network: a}\nmatrix: {network: [gat]}", {}, "no setting uses this field"),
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


@pytest.mark.parametrize(
    ("text", "assignments", "prepare", "trains"),
    [
        (
            "model: gcn\nparams: {seed: 3, network: a, task: b, features: c}\n"
            "sampler: {neighbours: [5, 2]}\ntrain: {hidden: 8}",
            {"network": "sage", "seed": "4"},
            "667226df39274bb3",
            ["ef11c868d8669ad3", "4ac3a339dc98804d", "39cbf9d1e4339ab9"],
        ),
        (
            "model: ctr\nparams: {dense: a, lists: b}\nsampler: {columns: [a, b]}",
            {"dense": "c"},
            "2d79308ea6fab30f",
            ["b56920e17a43742d", "cceef5b698937842", "814bbcd5feb8122e"],
        ),
    ],
)
def test_keys_are_the_releases_even_with_parameters_named_like_later_settings(
    project, text, assignments, prepare, trains
):
    for launch, train in zip(("single", "roles", "mpi"), trains, strict=True):
        nodes = plan(project.write("m.yaml", text), launch, **assignments)
        assert [node["key"] for node in nodes.values()] == [prepare, train]


def test_only_a_train_with_chunks_has_another_key_than_in_the_release(project):
    train = {"stage": "train", "args": {"graph": "a", "batches": "b", "rows": "c"}}
    assert keys(Pipeline.from_dict({"nodes": {"train": train}}, folder=project.folder)) == {"train": "c314381efd6d440e"}
    chunked = Pipeline.from_dict({"nodes": {"train": {**train, "chunks": 2}}}, folder=project.folder)
    assert keys(chunked) != {"train": "c314381efd6d440e"}


def test_set_gives_optional_settings_and_the_table_shows_them(project):
    file = project.write("m.yaml", "model: gcn\nparams: {depth: 2}\ntrain: {network_args: {n: '{{ params.depth }}'}}")
    assignments = {"network": "a:B", "task": "link", "features": "none", "depth": "3", "edges": '{"file": "e.csv"}'}
    training = read_model_file(file, assignments, site={}, flags={})
    assert training.model.train.network_args == {"n": 3}
    rows = dict(line.split(None, 1) for line in settings_table(training, choose_engine(None)).splitlines())
    shown = [rows[name] for name in ("train.network", "sampler.task", "sampler.edges", "sampler.labels", "train.heads")]
    assert shown == ["a:B", "link", '{"file": "e.csv"}', "-", "-"]


@pytest.mark.parametrize("setting", ["network", "trainer"])
def test_an_edit_to_a_module_that_the_users_code_imports_trains_again(project, monkeypatch, setting):
    monkeypatch.chdir(project.folder)
    project.write("own.py", "import own_layers\nclass Mine: ...")
    file = project.write("m.yaml", f"model: gcn\ntrain: {{{setting}: 'own:Mine'}}")
    seen = []
    for text in ("WIDTH = 1", "WIDTH = 22"):
        project.write("own_layers.py", text)
        forms = keys(staged(project, train={setting: "own:Mine"})), plan(file), plan(file, "roles")
        seen.append([forms[0]["train"], *(form["train"]["key"] for form in forms[1:]), code_digest("own:Mine")])
    assert all(before != after for before, after in zip(*seen, strict=True))
    assert code_digest("gcn", None) == ""


@pytest.mark.parametrize(
    ("reference", "message"), [("own:Mime", "does not define 'Mime'"), ("lost:Mine", "cannot find the module")]
)
def test_a_missing_class_is_refused_at_planning(project, reference, message):
    project.write("own.py", "class Mine: ...")
    with pytest.raises(InputError, match=rf"m\.yaml: train\.network: .*{message}"):
        plan(project.write("m.yaml", "model: gcn"), network=reference)
    with pytest.raises(InputError, match=rf"nodes\.train\.args\.network: .*{message}"):
        keys(staged(project, train={"network": reference}))


def test_a_named_data_file_is_an_input_of_prepare_in_both_forms(project):
    file = project.write("m.yaml", "model: gcn\nsampler: {edges: e.csv}")
    with pytest.raises(InputError, match=r"there is no file .*e\.csv"):
        keys(staged(project, prepare={"edges": "e.csv"}))
    seen = set()
    for text in ("1,2", "1,2\n2,3"):
        project.write("e.csv", text)
        seen |= {plan(file)["prepare"]["key"], keys(staged(project, prepare={"edges": "e.csv"}))["prepare"]}
    assert len(seen) == 4


def test_a_sweep_prepares_once_for_each_distinct_data_setting(project):
    alone = plan(project.write("m.yaml", "model: gcn"))
    file = project.write("m.yaml", "model: gcn\nmatrix: {seed: [0, 1], neighbours: [3, [5, 2]]}")
    assert (plan(file)["prepare"]["key"], plan(file)["train"]["tasks"]) == (alone["prepare"]["key"], 4)
    assert plan(file, seed="1")["train"]["tasks"] == 2
    nodes = plan(project.write("m.yaml", "model: gcn\nmatrix: {hidden: [4, 8, 16], task: [classify, link]}"), "roles")
    assert [node["tasks"] for node in nodes.values()] == [2, 6]


def test_an_edit_to_one_variants_network_leaves_the_others_alone(project):
    file, seen = project.write("m.yaml", "model: gcn\nmatrix: {network: [gcn, 'own:Mine']}"), []
    for text in ("class Mine: ...", "class Mine: width = 2"):
        project.write("own.py", text)
        name, model, sweep = read_model_file(file, {}, site={}, flags={})
        train = frozen_plan(training_pipeline(file, name, model, "roles", sweep)).nodes[-1]
        seen.append([train.key, *train.input_stamps])
    assert [before == after for before, after in zip(*seen, strict=True)] == [True, True, False]


def test_each_variants_task_gets_the_settings_that_set_would_give(project):
    project.write("own.py", "class Mine: ...")
    text = """model: gcn
params: {rate: 1}
sampler: {neighbours: [9, "{{ item.far }}"]}
train: {learning_rate: "{{ params.rate }}", network: "own:Mine", network_args: {n: "{{ item.n }}", odd: "{{ '{{' }}"}}
matrix: {rate: [1e-3], far: [2], n: [3], self_loops: [true], trainer: [null, "own:Mine"]}"""
    file = project.write("m.yaml", text)
    name, model, sweep = read_model_file(file, {}, site={}, flags={})
    lines = training_pipeline(file, name, model, "single", sweep).dry_run(warn=lambda _: None).splitlines()
    given = [TrainModelArgs.model_validate_json(shlex.split(line)[-1]).build() for line in lines[-2:]]
    assert given == sweep.variants
    assert [model.train.trainer for model in given] == [None, "own:Mine"]
    assert (model.sampler.neighbours, model.train.learning_rate) == ((9, 2), 0.001)
    assert model.train.network_args == {"n": 3, "odd": "{{"}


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
        (["launching.prediction_pipeline", "launching.prediction_stages", "definitions"], "numpy"),
        (["gcn.data_roles"], "torch"),
    ],
)
def test_slow_imports_wait_until_they_are_needed(modules, unwanted):
    imports = ", ".join(f"submitter_plugins.stages.{module}" for module in modules)
    subprocess.run([sys.executable, "-c", f"import sys, {imports}; assert {unwanted!r} not in sys.modules"], check=True)


@pytest.mark.parametrize("stage", ["prepare", "prepare-clicks"])
@pytest.mark.parametrize(("data", "inputs", "warns"), [("data", [], True), ("data", ["data"], False), ("", [], False)])
def test_data_that_is_no_input_is_warned_of(project, stage, data, inputs, warns):
    project.write("data/edges.csv", "")
    node = {"stage": stage, "args": {"data": "{{ params.data }}"}, "inputs": inputs}
    project.write("pipeline.json", {"params": {"data": data}, "nodes": {"read": node}})
    assert ("read will not notice edits to its data" in project.cli("plan", "pipeline.json").stderr) == warns

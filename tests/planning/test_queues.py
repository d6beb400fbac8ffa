"""The profile's `queues`, `qos_limits` and `default_time`, and queues given as lists."""

import os

import pytest

from submitter import InputError, Pipeline

PROFILE = """
engine: slurm
default_time: 4h
queues:
  short: {time: 10m, slots: 8, memory: 32G, features: cpu}
  long: {time: 2d, slots: 8, memory: 32G, features: [cpu, ssd], options: {qos: slow}}
  gpu: {time: 8h, gpus: 2, min_gpus: 1}
qos_limits:
  debug: {time: 5m, slots: 2}
"""


@pytest.fixture
def plan(project):
    def plan(node, profile=PROFILE):
        pipeline = Pipeline.from_dict({"nodes": {"a": {"command": "true", **node}}}, folder=project.folder)
        planned = pipeline.plan(engine=project.write("site.yaml", profile))["nodes"][0]
        return planned["queue"], planned.get("job_time_s"), planned["slots"][1]

    return plan


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({}, ("short", 600, 2)),
        ({"resources": {"time": "11m"}}, ("long", 660, 2)),
        ({"resources": {"time": "4m"}, "chunks": 9, "pack": 3}, ("long", 720, 2)),
        ({"resources": {"time": "4m"}, "chunks": 2, "pack": 3}, ("short", 480, 2)),
        ({"resources": {"features": "nvme|ssd"}}, ("long", 14400, 2)),
        ({"resources": {"slots": [4, 64]}}, ("short", 600, 8)),
        ({"gpu": "normal"}, ("gpu", 14400, 2)),
        ({"resources": {"memory": "33G"}}, (None, 14400, 2)),
        ({"resources": {"queue": "other"}}, ("other", 14400, 2)),
        ({"resources": {"queue": ["long", "short"]}}, ("long,short", 600, 2)),
        ({"cpu": "intensive", "options": {"qos": "debug"}}, ("short", 300, 2)),
        ({"options": {"directives": "-p long"}}, ("long", 14400, 2)),
    ],
)
def test_a_node_goes_to_the_first_queue_that_fits(plan, node, expected):
    assert plan(node) == expected


def test_the_users_own_choice_of_queue_comes_first(plan, monkeypatch):
    assert plan({}, f"{PROFILE}options: {{queue: [long, ' gpu']}}")[0] == "long,gpu"
    monkeypatch.setenv("SBATCH_PARTITION", "mine")
    assert (plan({})[0], plan({"resources": {"queue": "long"}})[0]) == ("mine", "long")


@pytest.mark.parametrize("queue", [["short", "long"], "short, long", "short,long", ["short ,long,"]])
def test_several_queues_reach_the_engine_as_one_text(plan, queue):
    assert plan({"resources": {"queue": queue}}, "engine: slurm")[0] == "short,long"


def test_a_queues_options_reach_the_job_and_the_nodes_own_win(project):
    project.pipeline(
        {
            name: {"command": "true", "resources": {"time": "1h"}, "options": {"qos": qos}}
            for name, qos in (("a", None), ("b", "own"))
        }
    )
    script = project.cli(
        "pipeline.json", "--engine", project.write("site.yaml", PROFILE), "--dry-run", env={"PATH": ""}
    ).stdout
    assert [line for line in script.splitlines() if "--qos" in line] == ["#SBATCH --qos=slow", "#SBATCH --qos=own"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("options: {follow_up: {qeue: x}}", r"options\.follow_up\.qeue.*unknown key[\s\S]*'queue'"),
        ("options: {follow_up: {time: 10}}", r"options\.follow_up\.time.*not a clear length of time"),
        ("options: {follow_up: {directives: [--job-name=x]}}", r"options\.follow_up.*tracks jobs by it"),
        ("options: {follow_up: short}", r"options\.follow_up.*expected a mapping"),
        ("options: {queue: []}", r"options\.queue.*names no queue"),
        ("queues: [short, long]", r"queues.*expected a mapping"),
        ("queues: {a: {options: {qso: x}}}", r"queues\.a\.options\.qso.*unknown option"),
        ("qos_limits: {a: {gpus: 1}}", r"qos_limits\.a\.gpus.*unknown key"),
    ],
)
def test_bad_settings_are_refused_with_their_place(plan, text, message):
    with pytest.raises(InputError, match=message):
        plan({}, f"engine: slurm\n{text}")


def test_a_sites_profile_is_for_users_who_have_none_of_that_name(project):
    pipeline = Pipeline.from_dict({"nodes": {"a": {"command": "true"}}}, folder=project.folder)
    for variable, engine in (("XDG_CONFIG_DIRS", "slurm"), ("XDG_CONFIG_HOME", "sge")):
        project.write(f"{os.environ[variable]}/dag-submitter/profile.yaml", f"engine: {engine}")
        assert pipeline.plan()["engine"] == engine


def test_a_node_over_its_qos_is_told_which_allows_it(project):
    project.pipeline({"a": {"command": "true", "resources": {"time": "8m"}, "options": {"qos": "debug"}}})
    profile = project.write("site.yaml", f"{PROFILE}  normal: {{}}")
    warning = project.cli("pipeline.json", "--engine", profile, "--dry-run", env={"PATH": ""}).stderr
    assert "allows only 5m. The QOS normal allows it: put `qos: normal` in its `options`" in warning

"""What `plan` says of bundles, and how a profile asks for them."""

import pytest

from submitter import InputError, Pipeline

NODES = {
    "plain": {"chunks": 5},
    "batch": {"chunks": 9, "batch": 3, "command": "x {{ batch.items }}", "resources": {"time": "15m"}},
    "long batch": {"chunks": 9, "batch": 4, "command": "x {{ batch.items }}", "resources": {"time": "15m"}},
    "gpu": {"gpu": "normal"},
    "refuses": {"bundle": False},
    "wide": {"resources": {"slots": 17}},
    "long": {"resources": {"time": "1h"}},
    "large": {"resources": {"memory": "9G"}},
    "elsewhere": {"resources": {"features": "fast"}},
    "queue": {"resources": {"queue": "long"}},
    "account": {"options": {"account": "other"}},
    "licensed": {"resources": {"licenses": "nuke"}},
    "mpi": {"mpi": 2},
    "saves": {"checkpoint": True},
    "team": {"command": None, "roles": {"a": {"command": "x"}}},
}


def plan(project, nodes, profile, **options):
    nodes = {name: {k: v for k, v in {"command": "x", **node}.items() if v is not None} for name, node in nodes.items()}
    engine = project.write("profile.json", {"engine": "slurm", **profile})
    return Pipeline.from_dict({"nodes": nodes}, folder=project.folder).plan(engine=engine, **options)


def test_the_plan_says_which_nodes_are_jobs_of_their_own_and_why(project):
    summary = plan(project, NODES, {"bundle": {"memory": "8G"}})
    assert [node["name"] for node in summary["nodes"] if node["bundled"]] == ["plain", "batch", "gpu"]
    assert {node["name"]: node["own_job"] for node in summary["nodes"] if not node["bundled"]} == {
        "long batch": "too long",
        "refuses": "bundle: false",
        "wide": "too many slots",
        "long": "too long",
        "large": "too much memory",
        "elsewhere": "other hosts",
        "queue": "other hosts",
        "account": "other options",
        "licensed": "licenses",
        "mpi": "mpi",
        "saves": "checkpoint",
        "team": "roles",
    }
    limits = {"slots": 16, "memory_mb": 8192, "time_s": 3600, "max_jobs": 4}
    assert summary["bundles"] == [{**limits, "gpus": 0}, {**limits, "gpus": 1}]


def test_bundles_go_to_the_hosts_that_most_tasks_need(project):
    nodes = {"few": {}, "many": {"chunks": 9, "resources": {"features": "fast"}}}
    assert [node["bundled"] for node in plan(project, nodes, {"bundle": True})["nodes"]] == [True, True]


def test_gpu_tasks_can_be_kept_out(project):
    summary = plan(project, {"cpu": {}, "gpu": {"gpu": "normal"}}, {"bundle": {"gpus": 0}})
    assert [node["own_job"] for node in summary["nodes"]] == [None, "too many GPUs"]


@pytest.mark.parametrize(
    ("node", "profile", "warning"),
    [({"bundle": True}, {}, "only allows bundles"), ({}, {"bundle": {"memory": "100M"}}, "no task fits a bundle")],
)
def test_a_wish_for_bundles_that_has_no_effect_gets_a_warning(project, node, profile, warning):
    with pytest.warns(UserWarning, match=warning):
        plan(project, {"a": node}, profile)


def test_a_bundle_keeps_to_the_limits_of_the_profiles_queues(project):
    queues = {"short": {"time": "10m"}, "small": {"time": "30m", "slots": 8}}
    (kind,) = plan(project, {"a": {}}, {"bundle": True, "queues": queues})["bundles"]
    assert (kind["slots"], kind["time_s"]) == (8, 1800)


@pytest.mark.parametrize(
    ("setting", "flag", "is_on"),
    [
        (None, None, False),
        (None, True, True),
        ("yes", None, True),
        ({}, None, True),
        (False, None, False),
        ({}, False, False),
    ],
)
def test_the_flag_overrides_the_profile_and_changes_no_key(project, setting, flag, is_on):
    summary = plan(project, {"a": {}}, {"bundle": setting}, bundle=flag)
    assert ("bundles" in summary) == is_on
    assert summary["nodes"][0]["key"] == plan(project, {"a": {"bundle": False}}, {})["nodes"][0]["key"]


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        (16, r"Write true, or \{slots: 16"),
        ({"slot": 4}, "slots"),
        ({"time": 90}, "bundle.time"),
        ({"slots": 0}, "bundle.slots"),
    ],
)
def test_a_bad_setting_is_refused_with_its_place(project, setting, complaint):
    with pytest.raises(InputError, match=complaint):
        plan(project, {"a": {}}, {"bundle": setting})


def test_the_table_and_the_dry_run_show_bundles_and_the_local_engine_needs_none(project):
    project.pipeline({"a": {"command": "true", "chunks": 3}, "b": {"command": "true", "needs": "a", "bundle": False}})
    table = project.cli("plan", "pipeline.json", "--engine", "slurm", "--bundle").stdout
    assert "up to 4 bundles of 16 slots for 1h" in table
    assert "own (bundle: false)" in table
    script = project.cli("pipeline.json", "--engine", "slurm", "--bundle", "--dry-run").stdout
    assert ("--cpus-per-task=6" in script, "# These run in bundles: a" in script) == (True, True)
    assert project.run("--bundle")["state"] == "succeeded"


def test_bundles_at_the_top_of_a_pipeline_are_pointed_to_the_profile(project):
    project.pipeline({"a": {"command": "true"}}, bundle=True)
    assert "site profile, or give --bundle" in project.cli("plan", "pipeline.json", code=2).stderr

import pytest

from submitter import Pipeline
from tests.helpers import STUDIO


def resolved(engine=None, defaults=None, **node):
    data = {"nodes": {"a": {"command": "x", **node}}, "defaults": defaults}
    return Pipeline.from_dict(data).plan(engine=engine)["nodes"][0]


@pytest.mark.parametrize(
    ("node", "slots", "gpus", "features", "excluded"),
    [
        ({"cpu": "none", "ram": "none"}, [1, 1], [0, 0], [], ["rs*"]),
        ({}, [1, 2], [0, 0], [], ["rr*", "rs*"]),
        ({"cpu": "NONE", "ram": "Intensive"}, [2, 4], [0, 0], [], ["rr*", "rs*"]),
        ({"cpu": "extreme", "gpu": "normal"}, [2, 4], [1, 1], ["cuda8G"], ["rr*", "rs*"]),
        ({"gpu": "extreme"}, [1, 2], [1, 1], ["cuda16G"], ["rr*", "rs*"]),
        ({"cpu": "intensive", "resources": {"slots": 1, "exclude_hosts": []}}, [1, 1], [0, 0], [], []),
    ],
)
def test_the_studio_profile(node, slots, gpus, features, excluded):
    plan = resolved(STUDIO, **node)
    assert [plan[key] for key in ("slots", "gpus", "features", "exclude_hosts")] == [slots, gpus, features, excluded]
    assert (plan["memory_mb"], plan["min_host_memory_mb"]) == (None, 25600)


def test_the_built_in_levels_have_the_same_ranges_and_no_constraints():
    plan = resolved(cpu="intensive", gpu="intensive")
    assert [plan[key] for key in ("slots", "gpus", "features", "exclude_hosts")] == [[2, 4], [1, 1], [], []]


def test_a_gpu_level_never_falls_back_to_none(project):
    profile = project.write("p.yaml", "engine: local\nlevels: {gpu: {none: {features: cpu_only}}}")
    assert (resolved(profile, gpu="intensive")["gpus"], resolved(profile, gpu="intensive")["features"]) == ([1, 1], [])
    assert resolved(profile)["features"] == ["cpu_only"]


def test_ranges_merge_to_the_largest_minimum_and_maximum(project):
    levels = "{cpu: {normal: {slots: [1, 8], memory: 1G}}, ram: {normal: {slots: [2, 4], memory: 2G}}}"
    plan = resolved(project.write("p.yaml", f"engine: local\nlevels: {levels}"))
    assert (plan["slots"], plan["memory_mb"]) == ([2, 8], 2048)


def test_defaults_are_merged_key_by_key():
    plan = resolved(defaults={"retries": 2, "resources": {"time": "1h", "memory": "1G"}}, resources={"memory": "2G"})
    assert (plan["retries"], plan["time_s"], plan["memory_mb"]) == (2, 3600, 2048)


def test_the_flag_overrides_the_variable_which_overrides_the_default_profile(project, monkeypatch):
    pipeline = Pipeline.from_dict({"nodes": {"a": {"command": "x"}}})
    assert pipeline.plan()["engine"] == "local"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project.folder))
    project.write("dag-submitter/profile.yaml", "engine: slurm")
    assert pipeline.plan()["engine"] == "slurm"
    monkeypatch.setenv("SUBMIT_ENGINE", "local")
    assert (pipeline.plan()["engine"], pipeline.plan(engine="slurm")["engine"]) == ("local", "slurm")

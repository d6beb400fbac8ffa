"""Memory that follows the hosts, grows after a lack of it, and is told to AliceVision."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.clusters.site import at_site, site_cluster  # noqa: F401
from tests.clusters.slurm import Slurm

from .conftest import HERE, OK, STAND_IN, Meshroom

pytestmark = pytest.mark.slow

GB = 1024


def needing(megabytes):
    """A program that holds this much memory, and stays to be killed if it has not been granted it."""
    code = f"import os, signal; held = b'x' * ({megabytes} << 20); "
    code += f"int(os.environ['SUBMIT_MEMORY_MB']) > {megabytes} or signal.pause()"
    return f'echo "$@" >> ../../../told; exec {sys.executable} -c "{code}"'


def planned_memory(project, file, *flags):
    nodes = project.json("plan", file, *flags)["nodes"]
    return {node["name"].removesuffix("_1"): node["memory_mb"] for node in nodes}


@pytest.mark.parametrize(
    ("profile", "normal", "intensive"),
    [
        ({"options": {"memory_mb": 12 * GB}}, 4, 12),
        ({"options": {"memory_mb": 24 * GB}}, 4, 16),
        ({"options": {"memory_mb": 64 * GB}}, 4, 32),
        ({"options": {"memory_mb": 512 * GB}}, 8, 64),
        ({"options": {"memory_mb": 64 * GB}, "ceiling": {"memory": "20G"}}, 4, 20),
        ({"levels": {"ram": {"normal": {"memory": "2G"}, "intensive": {"memory": "6G"}}}}, 2, 6),
        ({"engine": "slurm", "options": {"check_hosts": False}}, 4, 16),
        ({"engine": "slurm", "options": {"check_hosts": False}, "queues": {"small": {"memory": "10G"}}}, 4, 10),
    ],
)
def test_memory_follows_the_hosts_unless_the_profile_has_its_own(project, shared_data, profile, normal, intensive):
    file = project.write("site.json", {"engine": "local", "options": {"memory_mb": 64 * GB}, **profile})
    memory = planned_memory(project, shared_data("meshroom") / "photo100.mg", "--engine", file)
    large = {"StructureFromMotion", "Meshing", "Texturing"}
    assert memory == {name: GB * (intensive if name in large else normal) for name in memory}


@pytest.mark.cluster
def test_the_unedited_profile_plans_a_real_scan_and_finishes_a_node_that_needs_double(
    root, slurm, open_meshroom, shared_data, monkeypatch
):
    meshroom = open_meshroom(root)
    meshroom.project.cli("init", "--profile", "--engine", "slurm")
    monkeypatch.setenv("SUBMIT_ENGINE", str(meshroom.project.folder / "profile.yaml"))
    with monkeypatch.context() as without_meshroom:
        without_meshroom.setenv("PATH", "/usr/bin:/bin")
        for flags in ([], ["--engine", "slurm"]):
            memory = planned_memory(meshroom.project, shared_data("meshroom") / "photo100.mg", *flags)
            assert [memory[name] for name in ("StructureFromMotion", "Meshing", "Texturing")] == [16 * GB] * 3
    # This type has no ram level, so it gets Slurm's 300M for each core, and the test need not fill 8G.
    meshroom.project.write("program.sh", needing("(int(open('../../../told').read().split()[0][12:]) >> 20) * 7 // 4"))
    meshroom.build(A={"type": "Frugal"}, B={"needs": ["A"]})
    meshroom.press_submit()
    meshroom.finish("succeeded")
    first, second = meshroom.runs()[0].status().nodes["A"].attempts(0)
    assert (first.reason, second.memory_mb >= 2 * first.memory_mb) == ("out_of_memory", True)
    assert meshroom.statuses() == {"A": OK, "B": OK}


def test_a_lack_of_memory_is_retried_with_more_which_is_remembered(meshroom):
    meshroom.add_to_profile(node_types={"Program": {"memory": "200M", "slots": 1}})
    meshroom.project.write("program.sh", needing(250))
    meshroom.build(A={"type": "Program"})
    meshroom.press_submit()
    meshroom.finish("succeeded")
    assert "Attempt 1 on " in meshroom.log("A")
    assert "ran out of memory with 200M" in meshroom.log("A")
    meshroom.build(A={"type": "Program", "script": "another setting"})
    meshroom.press_submit()
    meshroom.finish("succeeded", "succeeded")
    assert meshroom.project.lines("told") == [f"--maxMemory={mb << 20} --maxCores=1" for mb in (200, 400, 400)]
    meshroom.project.cli("clean", "--yes")
    meshroom.clear("A")
    assert (len(meshroom.runs()), planned_memory(meshroom.project, "shot.mg")) == (1, {"A": 400})
    meshroom.add_to_profile(node_types={"Program": {"memory": "300M"}})
    assert planned_memory(meshroom.project, "shot.mg") == {"A": 300}


def test_at_the_ceiling_it_is_tried_once_more_and_the_advice_is_for_an_artist(root, open_meshroom, monkeypatch):
    meshroom = open_meshroom(root)
    profile = {"engine": "local", "node_types": {"Program": {"memory": "200M"}}, "ceiling": {"memory": "200M"}}
    monkeypatch.setenv("SUBMIT_ENGINE", str(meshroom.project.write("site.json", profile)))
    meshroom.project.write("program.sh", needing(250))
    meshroom.build(A={"type": "Program"})
    printed = meshroom.project.cli("shot.mg", code=1).stderr + meshroom.project.cli("explain", "shot.mg").stdout
    assert (len(meshroom.project.lines("told")), meshroom.statuses()) == (2, {"A": ["ERROR"]})
    assert "[error] DagSubmitter: Press Submit to try with more memory" in meshroom.log("A")
    assert ("`node_types`" in printed, "resources.memory" in printed + meshroom.log("A")) == (True, False)


def test_a_program_that_is_killed_shows_as_killed_and_other_failures_are_not_retried(root, open_meshroom):
    meshroom = open_meshroom(root)
    meshroom.project.write("program.sh", "kill -9 $$")
    meshroom.build(A={"type": "Program"})
    meshroom.press_submit()
    meshroom.finish("failed")
    assert [attempt.exit_code for attempt in meshroom.runs()[0].status().nodes["A"].attempts(0)] == [137]


def test_node_types_take_retries_and_a_misspelt_one_is_named(meshroom):
    meshroom.add_to_profile(
        node_types={
            "Single": {"retries": 1},
            "Chunkd": {"time": "1h"},
            "Meshing": {"time": "1h"},
            "align": {"slots": 1},
        }
    )
    meshroom.build(A={"script": "[ -e tried ] || { touch tried; false; }"})
    warnings = [line for line in meshroom.press_submit().splitlines() if "node_types" in line]
    meshroom.finish("succeeded")
    assert [line.partition("site.json: ")[2] for line in warnings] == [
        "node_types.Chunkd: no node has this type, so it has no effect. Did you mean 'Chunked'?"
    ]
    assert meshroom.project.lines() == ["A.0", "A.0"]


@pytest.mark.cluster
def test_memory_stays_within_the_limits_of_the_site_and_of_its_partitions(tmp_path, monkeypatch):
    partitions = "PartitionName=capped Nodes=rs01 MaxMemPerNode=350\nPartitionName=by-core Nodes=rs01 MaxMemPerCPU=200"
    with Slurm(EXTRA_CONF=f"MaxMemPerNode=3000\n{partitions}") as slurm:
        slurm.use(monkeypatch)
        meshroom = Meshroom(STAND_IN, tmp_path / "project", monkeypatch)
        types = {"Program": {"queue": "capped", "memory": "200M"}, "Chunked": {"queue": "by-core"}}
        profile = {"engine": "slurm", "options": slurm.site().options, "node_types": types}
        monkeypatch.setenv("SUBMIT_ENGINE", str(meshroom.project.write("site.json", profile)))
        meshroom.project.write("program.sh", needing(230))
        meshroom.build(A={}, B={"type": "Program"}, C={"type": "Chunked"})
        meshroom.press_submit()
        status = meshroom.runs()[0].wait(100).check()
        assert {name: node.tasks[0].memory_mb for name, node in status.nodes.items()} == {
            "A": 3000,
            "B": 350,
            "C": 3200,
        }


@pytest.mark.cluster
def test_an_ordinary_user_at_a_strict_site(at_site, shared_data):  # noqa: F811
    project, python = at_site.init(), at_site.site.python
    scan = shutil.copy(shared_data("meshroom") / "photo100.mg", project.folder)
    meshing = next(node for node in project.json("plan", scan)["nodes"] if node["name"] == "Meshing_1")
    assert (meshing["queue"], meshing["memory_mb"], meshing["time_s"] >= 3600) == ("long", 16 * GB, True)
    for name in ("stand_in", "toys"):
        shutil.copytree(HERE / name, project.folder / name)
    project.env |= {"PYTHONPATH": f"{project.folder}/stand_in", "MESHROOM_NODES_PATH": f"{project.folder}/toys"}
    project.env["PATH"] = f"{project.folder}/stand_in/bin:{Path(python).parent}:{project.env['PATH']}"
    nodes = {"A": {"script": "#A"}, "B": {"script": "#B", "needs": ["A"]}}
    project.execute(python, shutil.copy(HERE / "build_project.py", project.folder), "shot.mg", json.dumps(nodes))
    # No listing that we read has this limit, so only the scheduler's refusal shows it.
    project.site.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxTRESPerJob=mem=3000")
    try:
        project.cli("shot.mg")
        status = project.finish()
    finally:
        project.site.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxTRESPerJob=mem=-1")
    assert [node["tasks"][0]["memory_mb"] for node in status["nodes"].values()] == [2 * GB] * 2
    assert project.lines() == ["A.0", "B.0"]

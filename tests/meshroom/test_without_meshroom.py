import ast
import json
import os
import shutil
import subprocess
import sys

import pytest

from submitter.testing import after, eventually
from submitter_plugins.meshroom import SHIM_FOLDER
from tests.helpers import STUDIO, SUBMIT


@pytest.fixture(autouse=True)
def _no_meshroom(monkeypatch):
    monkeypatch.delenv("MESHROOM_ROOT", raising=False)


def test_a_saved_project_is_planned_from_the_table(project, shared_data):
    done = project.cli("plan", shared_data("meshroom") / "photo100.mg", "--engine", STUDIO, "--json")
    nodes = {node["name"]: node for node in json.loads(done.stdout)["nodes"]}
    assert (len(nodes), sum(node["tasks"] for node in nodes.values())) == (11, 31)
    assert (nodes["DepthMap_1"]["features"], nodes["Meshing_1"]["slots"]) == (["cuda16G"], [2, 4])
    assert nodes["DepthMap_1"]["needs"] == ["PrepareDenseScene_1", "StructureFromMotion_1"]
    assert nodes["FeatureMatching_1"]["needs"] == ["CameraInit_1", "ImageMatching_1"]
    assert "levels come from a table" in done.stderr


def test_a_link_into_a_list_orders_nodes_that_nothing_else_does(project):
    node = {"nodeType": "X", "outputs": {"out": ""}, "parallelization": {"blockSize": 0, "split": 1}}
    inputs = {"A": {}, "B": {"files": ["{A.out}"]}, "C": {"files": "{B.files}"}}
    file = project.write("a.mg", {"graph": {name: {**node, "uid": name, "inputs": inputs[name]} for name in inputs}})
    assert {node["name"]: node["needs"] for node in project.json("plan", file)["nodes"]}["C"] == ["A"]


def test_the_command_of_a_chunk_and_a_profiles_node_type(project, shared_data):
    file = shutil.copy(shared_data("meshroom") / "photo100.mg", project.folder.parent / "SCAN.MG")
    assert (
        f"meshroom_compute --node DepthMap_1 {file} --extern --iteration 8\n" in project.cli(file, "--dry-run").stdout
    )
    profile = project.write("p.yaml", "{engine: slurm, node_types: {DepthMap: {gpus: 2, time: 1h}}}")
    depth = next(
        node for node in project.json("plan", file, "--engine", profile)["nodes"] if node["name"] == "DepthMap_1"
    )
    assert (depth["gpus"], depth["time_s"]) == ([2, 2], 3600)


def test_a_template_and_other_files_get_a_clear_message(project, shared_data):
    template = shared_data("meshroom") / "photogrammetry-template.mg"
    assert "template: it holds no chunk counts" in project.cli("plan", template, code=2).stderr
    assert "not a Meshroom project" in project.cli("plan", project.write("a.mg", [1]), code=2).stderr
    broken = {"graph": {"A": {"nodeType": "X", "parallelization": {"split": "many"}}}}
    assert "a.mg: A: the node's saved" in project.cli("plan", project.write("a.mg", broken), code=2).stderr


def test_the_installation_keeps_what_the_variables_hold_and_can_be_repeated():
    script = 'set -u; for _ in 1 2; do eval "$("$0" meshroom env)"; done; '
    script += "printenv MESHROOM_NODES_PATH MESHROOM_DEFAULT_SUBMITTER"
    mine = {"MESHROOM_NODES_PATH": "/my nodes", "MESHROOM_DEFAULT_SUBMITTER": "Mine"}
    for before, expected in (({}, f"{SHIM_FOLDER}\nDagSubmitter\n"), (mine, f"/my nodes:{SHIM_FOLDER}\nMine\n")):
        assert (
            subprocess.check_output(["sh", "-c", script, SUBMIT], env={"PATH": os.environ["PATH"], **before}, text=True)
            == expected
        )


def test_the_shim_is_plain_python_3_6_and_never_raises_at_import():
    trees = [ast.parse(file.read_text(), feature_version=(3, 6)) for file in SHIM_FOLDER.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module.partition(".")[0] for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert imported - (sys.stdlib_module_names - {"__future__"}) == {"meshroom"}
    done = subprocess.run(
        [sys.executable, "-BSc", "import dagSubmitter"], cwd=SHIM_FOLDER, capture_output=True, text=True
    )
    assert (done.returncode, "not available" in done.stderr) == (0, True)


@pytest.mark.parametrize(
    "code",
    [
        "sys.argv[1:] = ['shot.mg']; from submitter.cli import main; main()",
        "try:\n from submitter import Pipeline\nexcept ImportError as error:\n sys.exit(str(error))",
        "from dagSubmitter.parts.commands import *\ntry:\n call_submit([])\nexcept Refused as e:\n sys.exit(str(e))",
    ],
    ids=["command", "python", "shim"],
)
def test_windows_gets_a_plain_message(code):
    script = f"import signal, sys; del signal.SIGHUP\n{code}"
    done = subprocess.run([sys.executable, "-Bc", script], cwd=SHIM_FOLDER, capture_output=True, text=True)
    assert (done.returncode, "not on Windows" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_the_table_has_meshrooms_levels_and_names_unknown_types(project):
    expected = {
        "ImageSegmentation": ["gpu"],
        "LdrToHdrCalibration": ["cpu"],
        "PanoramaSeams": ["cpu", "ram"],
        "PanoramaCompositing": ["cpu", "ram"],
        "PanoramaMerging": ["ram"],
        "PanoramaPostProcessing": ["ram"],
        "PanoramaWarping": [],
        "StructureFromMotion": [],
        "StudioDenoise": [],
    }
    saved = {
        name: {"nodeType": name, "uid": name, "parallelization": {"blockSize": 0, "split": 1}} for name in expected
    }
    levels = {axis: {"intensive": {"features": axis}} for axis in ("cpu", "ram", "gpu")}
    profile = project.write("site.json", {"engine": "local", "levels": levels})
    done = project.cli("plan", project.write("a.mg", {"graph": saved}), "--engine", profile, "--json")
    assert {node["name"]: node["features"] for node in json.loads(done.stdout)["nodes"]} == expected
    assert "not in the table, and get the default levels: StudioDenoise." in done.stderr


def test_another_application_submits_through_submit_host(project):
    note = ["bash", "-c", f'{after("gate")}; echo "$0 $1" >> trace']
    nodes = [
        {"name": "blur", "uid": "1", "command": [*note, "{{ blur }}"], "chunks": ["7", "9"]},
        {"name": "twin", "uid": "1", "command": ["false"]},
        {"name": "cached", "uid": "2", "needs": ["twin"], "chunks": []},
        {"name": "write", "uid": "3", "needs": ["cached"], "command": [*note, "write"]},
    ]
    graph = json.dumps({"project": "comp.graph", "nodes": nodes})
    first, second = (json.loads(project.cli("host", input=graph).stdout)["run"] for _ in range(2))
    project.write("gate", "")
    assert (project.json("wait", first)["label"], second) == ("comp", None)
    assert (sorted(eventually(project.lines)[:2]), project.lines()[2:]) == (
        ["{{ blur }} 7", "{{ blur }} 9"],
        ["write "],
    )
    assert "Did you mean 'twin'?" in project.cli("host", input=graph.replace('["twin"]', '["twn"]'), code=2).stderr


def test_another_application_hears_of_changes_and_can_have_memory_adapted(project):
    node = {
        "name": "blur",
        "uid": "1",
        "type": "Blur",
        "command": ["bash", "-c", "echo $SUBMIT_MEMORY_MB >> trace; false"],
    }
    gated = {"name": "gated", "uid": "2", "ram": "none", "command": ["bash", "-c", after("gate")]}
    graph = {"project": "comp.graph", "nodes": [node, gated], "adapt_requests": True, "types": ["Blur", "Grade"]}
    graph["on_change"] = ["bash", "-c", "cat >> changes; echo >> changes"]
    profile = {"engine": "local", "options": {"memory_mb": 8192, "slots": 2}, "node_types": {"Grades": {"slots": 1}}}
    done = project.cli("host", "--engine", project.write("site.json", profile), input=json.dumps(graph))
    assert "node_types.Grades: no node has this type, so it has no effect. Did you mean 'Grade'?" in done.stderr
    run = project.latest()
    eventually(lambda: len(project.lines("changes")) == 2)
    assert json.loads(project.lines("changes")[1]) == {"run": run.id, "work": str(project.folder / ".submit")}
    # Retries that a user asks for apply to every failure, but revive no task by themselves.
    assert "Failed, and not run again until retried: blur" in run.update("blur", retries=2).summary
    assert (run.status().nodes["blur"].state, project.lines()) == ("failed", ["4096"])
    run.retry("blur")
    project.write("gate", "")
    assert (run.wait().state, project.lines()) == ("failed", ["4096"] * 4)


def test_node_types_give_retries_to_any_pipeline_and_are_checked_against_its_types(project):
    types = {"align": {"retries": 2}, "renders": {"retries": 5}, "Meshing": {"memory": "1G"}}
    nodes = {"a": {"type": "align"}, "b": {"type": "align", "retries": 0}, "c": {"type": "render"}}
    file = project.pipeline({name: {"command": "true", **keys} for name, keys in nodes.items()})
    profile = project.write("site.json", {"engine": "local", "node_types": types})
    done = project.cli("plan", file, "--engine", profile, "--json")
    assert [node["retries"] for node in json.loads(done.stdout)["nodes"]] == [2, 0, 0]
    assert (done.stderr.count("warning"), "Did you mean 'render'?" in done.stderr) == (1, True)


def test_a_null_header_and_a_node_linked_to_itself(project):
    node = {"nodeType": "X", "uid": "1", "outputs": {"out": ""}, "parallelization": {"blockSize": "0", "split": 1}}
    assert project.json("plan", project.write("a.mg", {"header": None, "graph": {"A": node}}))["nodes"][0]["tasks"] == 1
    looped = {"graph": {"A": {**node, "inputs": {"in": "{A.out}"}}}}
    assert "its own output" in project.cli("plan", project.write("a.mg", looped), code=2).stderr

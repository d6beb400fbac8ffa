"""Planning from the file alone agrees with Meshroom, for each stock template of the checkouts in MESHROOM_ROOT."""

import json
import os
import sys

import pytest

from submitter_plugins.meshroom import saved_project

from .conftest import REAL

TEMPLATES = [(root, file) for root in REAL for file in sorted(root.glob("meshroom/pipelines/*.mg"))]

SAVE_AND_DESCRIBE = """import json, sys
import meshroom; meshroom.setupEnvironment()
from meshroom.core.graph import Graph, loadGraph
graph = Graph("")
graph.load(sys.argv[1], setupProjectFile=False, publishOutputs=True)
for number, node in enumerate(graph.nodesOfType("CameraInit")):
    node.viewpoints.extend([{"viewId": i + 1, "path": f"{number}/{i}.jpg"} for i in range(50)])
graph.save("shot.mg")
print(json.dumps({
    node.name: [
        sorted(other.name for other in node.getInputNodes(recursive=False, dependenciesOnly=True)),
        [getattr(node.nodeDesc, axis).name.lower() for axis in ("cpu", "ram", "gpu")],
        len(node.chunks),
    ]
    for node in loadGraph("shot.mg").nodes
}))
"""


def test_there_are_templates():
    assert len(TEMPLATES) >= 11, "MESHROOM_ROOT must name a checkout of 2023.3.0, whose templates 2025 no longer has"


@pytest.mark.parametrize(("root", "template"), TEMPLATES, ids=[file.stem for _, file in TEMPLATES])
def test_nodes_edges_and_levels(root, template, open_meshroom):
    meshroom = open_meshroom(root)
    own = json.loads(meshroom.run(sys.executable, "-c", SAVE_AND_DESCRIBE, template).stdout.splitlines()[-1])
    levels = {"cpu": "normal", "ram": "normal", "gpu": "none"}
    assert own == {
        node["name"]: [node["needs"], [node.get(axis, usual) for axis, usual in levels.items()], node["data"]["count"]]
        for node in saved_project.describe(meshroom.file, ["meshroom_compute"])["nodes"]
    }
    asked = meshroom.project.cli("plan", "shot.mg", "--json")
    alone = meshroom.project.cli("plan", "shot.mg", "--json", env=os.environ | {"PATH": "/usr/bin:/bin"})
    assert (asked.stderr, "from a table" in alone.stderr, "not in the table" in alone.stderr) == ("", True, False)
    with_meshroom, without = (
        {node["name"]: node | {"key": "", "needs": sorted(node["needs"])} for node in json.loads(done.stdout)["nodes"]}
        for done in (asked, alone)
    )
    assert with_meshroom == {name: without[name] for name in with_meshroom}
    assert not any(without[name]["tasks"] for name in without.keys() - with_meshroom.keys())

"""Run by a Meshroom's own Python: `FILE NODES_AS_JSON` saves a project, and prints each node's status files."""

import json
import sys

import meshroom

meshroom.setupEnvironment()

import meshroom.core.graph  # noqa: E402

getattr(meshroom.core, "initNodes", lambda: None)()
graph = meshroom.core.graph.Graph("")
for name, keys in json.loads(sys.argv[2]).items():
    node = graph.addNewNode(keys.get("type", "Single"), name=name, count=keys.get("count", 1), script=keys["script"])
    for socket, other in zip(("first", "second"), keys.get("needs", ()), strict=False):
        graph.addEdge(graph.node(other).attribute("output"), node.attribute(socket))
graph.save(sys.argv[1])
graph = meshroom.core.graph.loadGraph(sys.argv[1])
print(json.dumps({node.name: [chunk.statusFile for chunk in node.chunks] for node in graph.nodes}))

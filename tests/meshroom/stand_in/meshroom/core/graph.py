import hashlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

from .. import NEXT
from . import node_types


class Chunk:
    def __init__(self, node, iteration, file):
        self.node, self.range = node, SimpleNamespace(iteration=iteration)
        self.statusFile = os.path.join(node.graph.cacheDir, node.internalFolder, file)
        self.logFile, self.returnCode = self.statusFile.removesuffix("status") + "log", None
        self.read()

    def read(self):
        file = Path(self.statusFile)
        self.word = json.loads(file.read_text())["status"] if file.exists() else "NONE"

    @property
    def status(self):
        return SimpleNamespace(status=SimpleNamespace(name=self.word))

    def write(self, word):
        self.word, file = word, Path(self.statusFile)
        file.parent.mkdir(parents=True, exist_ok=True)
        temporary = file.with_name(f"{file.name}.{os.getpid()}")
        temporary.write_text(json.dumps({"status": word, "execMode": "EXTERN", "returnCode": self.returnCode}))
        temporary.replace(file)

    def process(self, work):
        if self.word != "SUCCESS":
            self.write("RUNNING")
            try:
                work(self)
            except Exception:
                self.write("ERROR")
                raise
            self.write("SUCCESS")


class Node:
    def __init__(self, graph, name, nodeType, inputs):
        self.graph, self.name, self.nodeType, self.inputs = graph, name, nodeType, inputs
        self.nodeDesc = node_types[nodeType]() if nodeType in node_types else None

    def attribute(self, name):
        return SimpleNamespace(node=self, name=name, value=self.inputs.get(name))

    def getInputNodes(self, recursive, dependenciesOnly):
        links = (self.inputs.get(socket) for socket in ("first", "second"))
        return {self.graph.node(link[1:].partition(".")[0]) for link in links if link}

    @property
    def isParallelized(self):
        return bool(self.nodeDesc.parallelization)

    def update(self):
        parents = sorted(other._uid for other in self.getInputNodes(False, True))
        self._uid = hashlib.sha1(
            repr([self.nodeType, self.inputs["count"], self.inputs["script"], parents]).encode()
        ).hexdigest()
        self.internalFolder = f"{self.nodeType}/{self._uid}"
        self.record = Chunk(self, -1, "nodeStatus")
        self._chunksCreated = (
            not getattr(self.nodeDesc, "expands", False) or Path(self.record.statusFile + ".made").exists()
        )
        self._postprocessChunk = None
        if getattr(self.nodeDesc, "hasPostprocess", False):
            self._postprocessChunk = Chunk(self, "postprocess", "postprocess.status")
        if self.nodeDesc and self.isParallelized:
            self.chunks = [Chunk(self, i, f"{i}.status") for i in range(self.inputs["count"] * self._chunksCreated)]
        else:
            self.chunks = [Chunk(self, 0, "0.status" if NEXT else "status")]

    @property
    def isComputed(self):
        chunks = [*self.chunks, *filter(None, [self._postprocessChunk])]
        return bool(self.chunks) and all(chunk.word == "SUCCESS" for chunk in chunks)

    def updateStatusFromCache(self):
        for chunk in self.chunks:
            chunk.read()

    def submit(self):
        for chunk in (*self.chunks, *([self.record] if NEXT else [])):
            if chunk.word != "SUCCESS":
                chunk.write("SUBMITTED")


class Graph:
    def __init__(self, name):
        self.nodes = []

    def node(self, name):
        return next(node for node in self.nodes if node.name == name)

    def addNewNode(self, nodeType, name, **inputs):
        self.nodes.append(Node(self, name, nodeType, inputs))
        return self.nodes[-1]

    def addEdge(self, source, target):
        target.node.inputs[target.name] = f"{{{source.node.name}.{source.name}}}"

    def place(self, file):
        self.filepath, self.cacheDir = file, os.path.join(os.path.dirname(os.path.abspath(file)), "MeshroomCache")
        for node in self.nodes:
            node.update()

    def save(self, file):
        self.place(file)
        nodes = {
            node.name: {
                "nodeType": node.nodeType,
                "uid": node._uid,
                "inputs": node.inputs,
                "outputs": {"output": ""},
                "parallelization": {"blockSize": int(node.isParallelized), "split": len(node.chunks)},
            }
            for node in self.nodes
        }
        Path(file).write_text(json.dumps({"header": {"fileVersion": "2.0"}, "graph": nodes}))

    def to_process(self, last):
        """Nodes with a chunk to do, and edges that are reduced first and stripped of computed nodes after."""
        reached = set()

        def visit(node):
            if not node.isComputed:
                reached.add(node)
                for other in node.getInputNodes(False, True):
                    visit(other)

        def above(node):
            return {far for near in node.getInputNodes(False, True) for far in (near, *above(near))}

        for node in [self.node(last)] if last else set(self.nodes).difference(*map(above, self.nodes)):
            visit(node)
        edges = {
            (node, other)
            for node in reached
            for other in node.getInputNodes(False, True).difference(*map(above, node.getInputNodes(False, True)))
            if not other.isComputed
        }
        return [node for node in self.nodes if node in reached and (node.chunks or not node._chunksCreated)], edges


def loadGraph(file):
    graph = Graph("")
    for name, node in json.loads(Path(file).read_text())["graph"].items():
        graph.addNewNode(node["nodeType"], name, **node["inputs"])
    graph.place(file)
    return graph

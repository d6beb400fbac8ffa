"""What Meshroom passes to a submitter. The stand-in and every real Meshroom at hand must give these answers."""

import json

import pytest

SPY = """import json
from meshroom.core import submitters
from meshroom.core.submitter import BaseSubmitter

class Spy(BaseSubmitter):
    def submit(self, nodes, edges, filepath, submitLabel):
        told = [sorted(node.name for node in nodes), sorted(a.name + b.name for a, b in edges)]
        print(json.dumps([*told, [chunk.status.status.name for node in nodes for chunk in node.chunks]]))
        return True

submitters["Spy"] = Spy("Spy")
"""


@pytest.mark.slow
def test_the_traps(root, open_meshroom, monkeypatch):
    meshroom = open_meshroom(root)
    meshroom.project.write("spies/spy/__init__.py", SPY)
    monkeypatch.setenv("MESHROOM_NODES_PATH", str(meshroom.project.folder / "spies"), prepend=":")
    meshroom.build(
        A={"type": "Chunked", "count": 2},
        B={"needs": ["A"]},
        C={"needs": ["B", "A"]},
        Z={"type": "Chunked", "count": 0, "needs": ["C"]},
        D={"needs": ["Z"]},
    )
    meshroom.compute("A", "--iteration", "0")
    meshroom.compute("B")
    for before in ("NONE", "SUBMITTED"):
        told = json.loads(meshroom.run("meshroom_submit", "shot.mg", "--submitter", "Spy").stdout.splitlines()[-1])
        assert told == [["A", "C", "D"], ["DZ", "ZC"], ["SUCCESS", *[before] * 3]]

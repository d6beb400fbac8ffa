import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from submitter import Run
from submitter.testing import eventually
from tests.helpers import SUBMIT, Project

HERE = Path(__file__).parent
STAND_IN = HERE / "stand_in"
REAL = [Path(root) for root in os.environ.get("MESHROOM_ROOT", "").split(os.pathsep) if root]
"""Checkouts of Meshroom. Several can be named, as in PATH."""
LOCAL_OPTIONS = {"slots": 4, "memory_mb": 64 << 10}
OK = ["SUCCESS"]


class Meshroom:
    """One Meshroom, set up as the manual says, with a project in a folder."""

    def __init__(self, root, folder, monkeypatch):
        self.root, self.project, self.file = root, Project(folder), folder / "shot.mg"
        monkeypatch.delenv("MESHROOM_ROOT", raising=False)
        monkeypatch.setenv("PYTHONPATH", str(root))
        monkeypatch.setenv("PATH", f"{root}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}")
        monkeypatch.setenv("MESHROOM_NODES_PATH", str(HERE / "toys"))

    def run(self, *argv, **env):
        script = 'eval "$("$0" meshroom env)" && exec "$@"'
        command = ["bash", "-c", script, SUBMIT, *map(str, argv)]
        done = subprocess.run(command, cwd=self.project.folder, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def build(self, **nodes):
        """Nodes are identical only if they name the same twin."""
        nodes = {
            name: {**keys, "script": f"{keys.get('script', '')}\n# {keys.get('twin', name)}"}
            for name, keys in nodes.items()
        }
        built = self.run(sys.executable, HERE / "build_project.py", self.file, json.dumps(nodes))
        self.status_files = {
            name: list(map(Path, files)) for name, files in json.loads(built.stdout.splitlines()[-1]).items()
        }

    def press_submit(self, *flags, **env):
        return self.run("meshroom_submit", self.file.name, "--submitter", "DagSubmitter", *flags, **env).stderr

    def compute(self, node, *flags):
        self.run("meshroom_compute", self.file, "--node", node, *flags)

    def clear(self, node):
        shutil.rmtree(self.status_files[node][0].parent)

    def statuses(self):
        def read(file):
            return json.loads(file.read_text())["status"] if file.exists() else "NONE"

        return {name: list(map(read, files)) for name, files in self.status_files.items()}

    def log(self, node, chunk=0):
        """The text of the node's Log tab."""
        file = Path(str(self.status_files[node][chunk]).removesuffix("status") + "log")
        return file.read_text() if file.exists() else ""

    def clear_pending_status(self):
        for file in (file for files in self.status_files.values() for file in files):
            if (record := json.loads(file.read_text()))["status"] in ("SUBMITTED", "RUNNING"):
                file.write_text(json.dumps({**record, "status": "NONE", "execMode": "NONE"}))

    def add_to_profile(self, **keys):
        profile = Path(os.environ["SUBMIT_ENGINE"])
        profile.write_text(json.dumps(json.loads(profile.read_text()) | keys))

    def shows(self, **statuses):
        eventually(lambda: self.statuses() == statuses or print(self.statuses()), f"the colours {statuses}")

    def runs(self):
        return list(Run.all(self.project.folder))

    def open_the_gate_ahead_of(self, node):
        """While the first task stands at the gate, this node must be waiting for it."""
        eventually(self.project.lines, "the first task")
        assert self.runs()[0].status().nodes[node].state == "waiting"
        self.project.write("gate", "")

    def finish(self, *states):
        """Wait, without driving them, for all the runs to end in these states, listed from the oldest."""
        eventually(lambda: all(run.status().is_final for run in self.runs()), "the runs to end")
        assert [run.status().state for run in reversed(self.runs())] == list(states), [
            (run.explain(), [run.log(task.node, task.chunk) for task in run.status().failures()]) for run in self.runs()
        ]
        assert [run.status().notes for run in self.runs()] == [[]] * len(states)
        assert [path.read_text() for path in self.project.folder.glob(".submit/runs/*/finally.log")] == [""] * len(
            states
        )
        assert list(self.project.folder.glob(".*.mg")) == []


@pytest.fixture
def open_meshroom(tmp_path, monkeypatch):
    opened = []

    def open_one(root=STAND_IN, folder="project"):
        opened.append(Meshroom(root, tmp_path / folder, monkeypatch))
        return opened[-1]

    yield open_one
    for run in (run for meshroom in opened for run in meshroom.runs()):
        run.cancel()


@pytest.fixture(params=[STAND_IN, *REAL], ids=lambda root: root.name)
def root(request):
    return request.param


@pytest.fixture(params=["local", pytest.param("slurm", marks=pytest.mark.cluster)])
def engine(request, monkeypatch, tmp_path):
    options = request.getfixturevalue("slurm").site().options if request.param == "slurm" else LOCAL_OPTIONS
    (tmp_path / "site.json").write_text(json.dumps({"engine": request.param, "options": options}))
    monkeypatch.setenv("SUBMIT_ENGINE", str(tmp_path / "site.json"))


@pytest.fixture
def meshroom(root, engine, open_meshroom):
    return open_meshroom(root)

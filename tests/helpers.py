import json
import os
import subprocess
import sys
from pathlib import Path
from types import MappingProxyType

from submitter import Run

REPOSITORY = Path(__file__).resolve().parent.parent
SUBMIT = str(Path(sys.executable).parent / "submit")
STUDIO = str(REPOSITORY / "examples/profiles/studio.yaml")


class Project:
    """A folder with a pipeline in it, used through the command line."""

    program = (SUBMIT,)
    process_options = MappingProxyType({})

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return path

    def pipeline(self, nodes, **top):
        return self.write("pipeline.json", {"nodes": nodes, **top})

    def cli(self, *args, code=0, **options):
        argv, options = [*self.program, *map(str, args)], {**self.process_options, **options}
        done = subprocess.run(argv, cwd=self.folder, capture_output=True, text=True, timeout=840, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *args, code=0):
        return json.loads(self.cli(*args, "--json", code=code).stdout)

    def run(self, *args, code=0):
        return self.json("pipeline.json", *args, code=code)

    def start(self, *args):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen([SUBMIT, *args], cwd=self.folder, text=True, start_new_session=True, **pipes)
        self.started.append(process)
        return process

    def latest(self):
        return Run.open(self.folder)

    def lines(self, name="trace"):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def take_trace(self):
        lines = self.lines()
        (self.folder / "trace").unlink(missing_ok=True)
        return sorted(lines)

    def stop_everything(self):
        for process in self.started:
            process.kill()
            process.communicate()
        subprocess.run([SUBMIT, "cancel"], cwd=self.folder, capture_output=True) if self.started else None


def task_states(status):
    return {name: [task["state"] for task in node["tasks"]] for name, node in status["nodes"].items()}


def processes_in(folder):
    """Live processes that name the folder on their command line, or work in it."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            command = Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
            cwd = os.readlink(f"/proc/{pid}/cwd")  # A zombie has none.
        except OSError:
            continue
        if str(folder) in command or cwd.startswith(str(folder)):
            found.append(f"{pid} {command}")
    return found


def recorded_workflow(path):
    """Stand-in nodes for a WfFormat graph. Each fails unless its parents have left their marks, or if it runs twice."""
    nodes = {}
    for task in json.loads(path.read_text())["workflow"]["specification"]["tasks"]:
        checks = [f"test -d '{{{{ nodes.{parent}.out }}}}/done'" for parent in task["parents"]]
        nodes[task["id"]] = {"command": "\n".join([*checks, "mkdir {{ out }}/done"]), "needs": task["parents"]}
    return nodes

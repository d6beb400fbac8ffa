"""python -m tests.stored.runs.storing: stores runs in today's format, beside a copy of the newest pipelines.

With --again it replaces that format's folder. Never do that once the format has been released.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from submitter.interpreter import LIBRARY
from submitter.store.layout import FORMAT
from tests.clusters.slurm import Slurm
from tests.helpers import Project

HERE = Path(__file__).parent
INPUT_TIME_NS = 1_700_000_000 * 10**9


def _translate(folder, replacements):
    for path in filter(Path.is_file, folder.rglob("*")):
        text = path.read_text()
        for old, new in replacements:
            text = text.replace(old, new)
        path.write_text(text)


def _places(folder, python=sys.executable):
    return [(str(folder), "@PROJECT@"), (python, "@PYTHON@"), (LIBRARY, "@LIBRARY@")]


def unpack(stored, folder):
    """Git keeps neither empty folders nor files' times, and the repository holds no machine's paths."""
    shutil.copytree(stored, folder, ignore=shutil.ignore_patterns(".keep"))
    _translate(folder, [(mark, place) for place, mark in _places(folder)])
    os.utime(folder / "shots.txt", ns=(INPUT_TIME_NS, INPUT_TIME_NS))
    if (folder / "work").exists():
        (folder / "work").rename(folder / ".submit")
    return Project(folder)


def main():
    target = HERE / f"format-{FORMAT}"
    with tempfile.TemporaryDirectory() as scratch, Slurm() as slurm:
        # A run stores the names of its shell's variables, and this machine's are not for the repository.
        kept = {name: os.environ[name] for name in ("PATH", "HOME")}
        os.environ.clear()
        os.environ.update(slurm.env, **kept, XDG_STATE_HOME=scratch)
        project = unpack(max(HERE.glob("format-*")), folder := Path(scratch, "project"))
        for made in (".submit", "made"):
            shutil.rmtree(folder / made, ignore_errors=True)
        statuses = [
            project.json("pipeline.yaml", "--to=shot", "--slots=1"),
            project.json("pipeline.yaml", "--slots=1", code=1),
            project.json("farm.json", "--engine=profile.yaml", "--wait"),
        ]
        project.write("statuses.json", statuses)
        project.cli("farm.json", "--engine=profile.yaml", "--set=word=second", "--paused")
        project.cli("files.yaml", "--slots=1")
        work = (folder / ".submit").rename(folder / "work")
        shutil.rmtree(work / "latest")
        unwanted = work / ".gitignore", work / "reserve", folder / "trace", folder / "ended"
        for path in (*unwanted, *work.glob("runs/*/queue.*")):
            path.unlink()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        python = json.loads((work / "runs/1/plan.json").read_text())["python"]
        _translate(folder, [*_places(folder, python), (json.dumps(os.uname().nodename), '"ws01"'), (boot, "earlier")])
        for empty in [path for path in work.rglob("*") if path.is_dir() and not any(path.iterdir())]:
            (empty / ".keep").touch()
        if "--again" in sys.argv:
            shutil.rmtree(target)
        shutil.copytree(folder, target)


if __name__ == "__main__":
    main()

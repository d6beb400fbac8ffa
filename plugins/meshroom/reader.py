"""Reads a project for `submit project.mg`: through Meshroom if it is installed, and otherwise from the saved file."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from . import SHIM_FOLDER, saved_project
from .meshroom_pipeline import MeshroomPipeline
from .node_types import STOCK_TYPES
from .snapshot import join_search_paths

MESHROOM_TIMEOUT_S = 300


class _MeshroomUnavailable(Exception):
    pass


def read_project(path: Path) -> MeshroomPipeline:
    folders = [f"{root}{sub}" for root in filter(None, [os.environ.get("MESHROOM_ROOT")]) for sub in ("/bin", "")]
    search = os.pathsep.join([*folders, os.environ.get("PATH", "")])
    compute = shutil.which("meshroom_compute", path=search) or "meshroom_compute"
    saved, notes = saved_project.describe(path, [compute]), []
    try:
        described = _ask_meshroom(shutil.which("meshroom_submit", path=search), path) or saved
    except _MeshroomUnavailable as error:
        described = saved
        notes.append(f"{error}, so chunks are as saved in {path.name}, and levels come from a table by node type")
        if unknown := sorted({node["type"] for node in saved["nodes"] if node["chunks"]} - STOCK_TYPES):
            remedy = "If they need more, set it under `node_types` in the profile."
            notes.append(
                f"these types are not in the table, and get the default levels: {', '.join(unknown)}. {remedy}"
            )
    return MeshroomPipeline.from_description(described, str(path), notes)


def _ask_meshroom(program: str | None, path: Path) -> Any:
    """Run meshroom_submit with the shim set to write the graph to a file. Return None if nothing needs computing."""
    if program is None:
        raise _MeshroomUnavailable("Meshroom is not on the PATH or in MESHROOM_ROOT")
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "graph.json"
        env = {**os.environ, "SUBMIT_DESCRIBE_TO": str(answer)}
        env["MESHROOM_NODES_PATH"] = join_search_paths(env.get("MESHROOM_NODES_PATH", ""), str(SHIM_FOLDER))
        if (root := Path(program).parent.parent).joinpath("meshroom/__init__.py").exists():
            env["PYTHONPATH"] = join_search_paths(env.get("PYTHONPATH", ""), str(root))
        argv = [program, os.path.abspath(path), "--submitter", "DagSubmitter"]
        try:
            done = subprocess.run(
                argv, env=env, capture_output=True, text=True, errors="replace", timeout=MESHROOM_TIMEOUT_S
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise _MeshroomUnavailable(f"Meshroom could not be asked ({error})") from None
        if answer.exists():
            return json.loads(answer.read_text())
    if done.returncode == 0 and "Nothing to compute" in done.stderr:
        return None
    raise _MeshroomUnavailable(
        f"Meshroom could not describe the project ({(done.stderr.strip().splitlines() or ['no answer'])[-1]})"
    )

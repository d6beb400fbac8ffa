"""What a submission's tasks compute from: the project as it was, and the variables that Meshroom had."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from . import SHIM_FOLDER

_RECORDED = re.compile(
    r"(MESHROOM|ALICEVISION|REZ)_.*|.*_SUBREQUIRES|OCIO|PATH|LD_LIBRARY_PATH|PYTHONPATH|PYTHONHOME", re.DOTALL
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY$")


class Snapshot(NamedTuple):
    """It is stored in `WORK/meshroom/NAME`, beside the project's bytes."""

    project: str
    work: str
    report_lease: str
    variables: dict[str, str]
    nodes: dict[str, Any]
    """By name: a node's `data`, and the names of those that it `needs`."""

    def save(self, folder: Path, project: bytes) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # A pipeline that is submitted twice has the same snapshot, which tasks may be reading.
        if not (folder / "snapshot.json").exists():
            (folder / "project.mg").write_bytes(project)
            (folder / "snapshot.json").write_text(json.dumps(self._asdict()))

    @classmethod
    def load(cls, folder: Path) -> Snapshot:
        return cls(**json.loads((folder / "snapshot.json").read_bytes()))


def snapshot_folder(work: str, name: str) -> Path:
    return Path(work, "meshroom", name)


def remove_snapshots(work: str, keep: Collection[str]) -> None:
    for folder in Path(work).glob("meshroom/*"):
        if folder.name not in keep:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def working_copy(folder: Path, project: Path, run_id: str) -> Iterator[Path]:
    """Put a hidden copy of the frozen project beside the real one, for one task.

    Meshroom takes its cache from beside the file that it opens. `--cache` is lost when 2025 starts a node again.
    """
    copy = project.with_name(f".{project.stem[:40]}.{run_id}.{os.urandom(4).hex()}.mg")
    try:
        shutil.copyfile(folder / "project.mg", copy)
        yield copy
    finally:
        copy.unlink(missing_ok=True)


def remove_working_copies(project: Path, run_id: str) -> None:
    """Remove those that killed tasks have left."""
    for copy in project.parent.glob(f".*.{run_id}.*.mg"):
        with suppress(OSError):
            copy.unlink()


def recorded_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Choose the variables by which Meshroom finds its nodes, plugins, programs and Rez packages."""
    chosen = {name: value for name, value in env.items() if _RECORDED.fullmatch(name) and not _SECRET.search(name)}
    # The shim tells AliceVision what a task has been granted.
    chosen["MESHROOM_NODES_PATH"] = join_search_paths(env.get("MESHROOM_NODES_PATH", ""), str(SHIM_FOLDER))
    return {"MESHROOM_USE_MULTI_CHUNKS": "True", **chosen}


def with_recorded_variables(env: Mapping[str, str], recorded: Mapping[str, str]) -> dict[str, str]:
    """Return a task's environment, whichever shell has started the run."""
    merged = {**env, **recorded}
    for name in recorded.keys() & {"PATH", "LD_LIBRARY_PATH"}:
        # Only what is missing goes in front, so that the profile's `setup` keeps its effect.
        present = env.get(name, "").split(os.pathsep)
        missing = [entry for entry in recorded[name].split(os.pathsep) if entry not in present]
        merged[name] = join_search_paths(*missing, *present)
    if "PYTHONPATH" in recorded:
        merged["PYTHONPATH"] = join_search_paths(recorded["PYTHONPATH"], env.get("PYTHONPATH", ""))
    return merged


def join_search_paths(*search_paths: str) -> str:
    """Join search paths, without repeats or empty entries."""
    return os.pathsep.join(dict.fromkeys(filter(None, os.pathsep.join(search_paths).split(os.pathsep))))

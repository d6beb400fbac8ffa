"""Removes old runs and the results that nothing current uses."""

from __future__ import annotations

import logging
import os
import shutil
from dataclasses import dataclass, field

from ..errors import storage_errors
from ..store import files, lookup
from ..store.layout import RunFolder
from ..store.lookup import Header, newest_first
from ..store.reuse import find_earlier_runs
from ..store.run_state import RunState
from .run import Run, work_lease

logger = logging.getLogger(__name__)


@dataclass
class Garbage:
    runs: dict[str, str] = field(default_factory=dict)
    """Folders by id."""
    results: list[str] = field(default_factory=list)
    size_bytes: int = 0


def clean(work: str, *, keep: int, remove: bool) -> Garbage:
    """Find or remove all but the live runs, the latest `keep` runs of each pipeline, and what those use."""
    if not os.path.isdir(f"{work}/runs"):
        return Garbage()
    with storage_errors():
        if not remove:
            return _find(work, keep)
        with work_lease(work):
            garbage = _find(work, keep)
            # Results go first: a result whose folder is gone is never reused, whichever runs remain.
            for path in (*garbage.results, *reversed(garbage.runs.values())):
                os.rename(path, hidden := files.temporary_name(path))
                shutil.rmtree(hidden)
                logger.info("removed %s", path)
            for run_id in garbage.runs:
                lookup.forget(run_id)
            for name in files.list_names(f"{work}/latest"):
                if os.path.islink(link := f"{work}/latest/{name}") and not os.path.exists(link):
                    os.unlink(link)
            return garbage


def _find(work: str, keep: int) -> Garbage:
    runs = list(newest_first(work))
    current = _current(runs, keep)
    keys = {key for state in current for key in state.header.keys}
    kept = {state.folder.path for state in current} | {
        folder.path for folder in find_earlier_runs(work, keys).owners.values()
    }
    # A reused task's log is in the run that made it.
    origins = {origin.run for state in current for node in state.nodes for origin in node.reused.values()}
    garbage = Garbage({h.id: folder.path for folder, h in runs if folder.path not in kept and h.number not in origins})
    known = {key for _, header in runs for key in header.keys}
    names = files.list_names(f"{work}/results")
    garbage.results = sorted(f"{work}/results/{name}" for name in names if name.rpartition("-")[2] in known - keys)
    garbage.size_bytes = sum(map(_size, (*garbage.runs.values(), *garbage.results)))
    return garbage


def _current(runs: list[tuple[RunFolder, Header]], keep: int) -> list[RunState]:
    current = []
    counts: dict[str, int] = {}
    for folder, header in runs:
        pipeline = header.file or header.name
        counts[pipeline] = counts.get(pipeline, 0) + 1
        state = RunState.load(folder, journals=False)
        is_live = not state.closed and Run(state).status(fresh=True).is_live
        if counts[pipeline] <= keep or is_live:
            current.append(state)
    return current


def _size(folder: str) -> int:
    return sum(os.lstat(os.path.join(root, name)).st_size for root, _, names in os.walk(folder) for name in names)

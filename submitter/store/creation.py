"""Drafts a run in memory, and writes it to the work folder."""

from __future__ import annotations

import os
import random
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from ..planning.plan import Plan
from . import files
from .layout import RunFolder
from .lookup import Header, run_numbers
from .reuse import EarlierRuns, NodeReuse, Redo, decide_reuse, find_earlier_runs, inherited_json, spare_folder
from .run_state import RunState

_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz23456789"


@dataclass
class Draft:
    """A run that is not on disk yet."""

    state: RunState
    reuses: list[NodeReuse]
    earlier: EarlierRuns

    def overlapping_runs(self) -> dict[str, tuple[RunFolder, str]]:
        """Earlier runs that use a folder which this one changes, each with the name of one such node."""
        overlapping: dict[str, tuple[RunFolder, str]] = {}
        for node, reuse in zip(self.state.plan.nodes, self.reuses, strict=True):
            holders = self.earlier.holders.get(node.key, [])
            for folder in holders if reuse.changes_folder else ():
                overlapping.setdefault(folder.path, (folder, node.name))
        return overlapping


def draft_run(plan: Plan, work: str, label: str, redo: Redo) -> Draft:
    number = max(run_numbers(work), default=0) + 1
    header = Header(
        id=f"{number}-{''.join(random.SystemRandom().choices(_ID_LETTERS, k=6))}",
        number=number,
        label=label,
        name=plan.name,
        file=plan.file and os.path.relpath(plan.file, work),
        engine=plan.engine,
        created=time.time(),
        keys={},
    )
    state = RunState(RunFolder.numbered(work, number), header, plan)
    earlier = find_earlier_runs(work, {node.key for node in plan.nodes})
    reuses = decide_reuse(state, earlier, redo)
    keys = {node.key: reuse.changes_folder for node, reuse in zip(plan.nodes, reuses, strict=True)}
    state.header = replace(header, keys=keys)
    return Draft(state, reuses, earlier)


def prepare_work_folder(work: str) -> None:
    os.makedirs(f"{work}/runs", exist_ok=True)
    if os.path.basename(work) == ".submit" and not os.path.exists(f"{work}/.gitignore"):
        files.replace(f"{work}/.gitignore", "*\n")


def write_run(draft: Draft) -> RunState:
    """Write the run's folder. It appears whole or not at all."""
    state = draft.state
    staging = RunFolder(files.temporary_name(state.folder.path))
    trash = files.temporary_name(f"{state.folder.work}/trash")
    try:
        for folder in (staging.ledger, staging.journals, staging.jobs):
            os.makedirs(folder)
        files.replace(staging.header, files.encode(vars(state.header)))
        files.replace(staging.plan, files.encode(state.plan.to_json()))
        if inherited := inherited_json(state, draft.reuses):
            files.replace(staging.inherited, files.encode(inherited))
        # This is safe before the run exists, because a result whose folder is gone is never reused.
        for position, reuse in enumerate(draft.reuses):
            _prepare_out(state.out(position), reuse, f"{trash}/{position}")
        os.rename(staging.path, state.folder.path)
    finally:
        shutil.rmtree(staging.path, ignore_errors=True)
        shutil.rmtree(trash, ignore_errors=True)
    make_latest(state)
    return state


def make_latest(state: RunState) -> None:
    """Point the links in `latest/` at this run's output folders."""
    os.makedirs(f"{state.folder.work}/latest", exist_ok=True)
    for position, node in enumerate(state.plan.nodes):
        os.makedirs(out := state.out(position), exist_ok=True)
        _link_latest(state.folder.work, node.name, out)


def _prepare_out(out: str, reuse: NodeReuse, trash: str) -> None:
    if reuse.start_empty and os.path.exists(os.path.dirname(out)):
        os.makedirs(os.path.dirname(trash), exist_ok=True)
        os.rename(os.path.dirname(out), trash)
    spare = spare_folder(out)
    for name in reuse.to_set_aside:
        os.makedirs(spare, exist_ok=True)
        shutil.rmtree(f"{spare}/{name}", ignore_errors=True)
        os.rename(f"{out}/{name}", f"{spare}/{name}")
    for name in reuse.to_restore:
        os.rename(f"{spare}/{name}", f"{out}/{name}")


def _link_latest(work: str, name: str, out: str) -> None:
    name = os.fsdecode(files.to_bytes(name)).replace("/", "%2F")
    link = f"{work}/latest/{'%2E' + name[1:] if name.startswith('.') else name}"
    target = f"..{out[len(work) :]}"
    # The links are only a convenience. Some file systems have no links, and some names are too long for one.
    with suppress(OSError):
        try:
            os.symlink(target, link)
        except FileExistsError:
            if os.readlink(link) != target:
                os.symlink(target, temporary := files.temporary_name(f"{work}/latest/link"))
                os.replace(temporary, link)

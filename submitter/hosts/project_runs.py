"""Finds the runs that a command means when it names an application's project, whose work several runs can share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from ..api.pipeline import Pipeline
from ..api.run import Run
from ..errors import InputError
from ..planning.selection import split_selector
from ..store.driver import Warn
from .host_pipeline import HostPipeline


def runs_of_project(file: str, work: str | None = None) -> list[Run]:
    """List the project's runs and those that they wait for, newest first.

    A project that has none of its own may have been renamed, so it gets the runs that have its nodes' work.
    """
    everything = Run.all(os.path.dirname(os.path.abspath(file)), work=work)
    if own := list(Run.all(file, work=work)):
        wanted = {run_id for run in own for run_id in (run.id, *run.metadata.get("waits_for", {}).values())}
        return own if len(wanted) == len(own) else [run for run in everything if run.id in wanted]
    pipeline = Pipeline.load(file)
    uids = {node.uid for node in pipeline.graph.nodes if node.has_work} if isinstance(pipeline, HostPipeline) else set()
    runs = list(everything)
    sharing = [run for run in runs if uids & node_names_by_uid(run).keys()]
    old_names = {run._state.plan.file for run in sharing if not os.path.exists(run._state.plan.file or "")}
    return [run for run in runs if run in sharing or run._state.plan.file in old_names]


def node_names_by_uid(run: Run) -> dict[str, str]:
    """The names of the application's nodes that have tasks in this run, by uid."""
    totals = {node.name: node.chunks and node.chunks.total for node in run._state.plan.nodes}
    known = run.metadata.get("host_nodes", {})
    return {node["uid"]: name for name, node in known.items() if totals.get(name, 0) != 0}


def run_with_tasks(runs: Sequence[Run], text: str) -> Run:
    """Choose the newest run in which `NODE[@ITEMS]` has tasks. If none has, the latest will say what is wrong."""
    for run in runs:
        with suppress(InputError):
            if split_selector(text, run.node_names)[0] in node_names_by_uid(run).values() and run.select(text):
                return run
    return runs[0]


def runs_to_control(runs: Sequence[Run], *, with_awaited: bool = False) -> list[Run]:
    """List the project's own runs that have not ended, or else the latest.

    `with_awaited` adds the latest, and the runs that these wait for.
    """
    own = (run for run in runs if run._state.header.file == runs[0]._state.header.file)
    chosen = {run.id for run in own if not run.status().is_final}
    if with_awaited or not chosen:
        chosen.add(runs[0].id)
    for run in runs if with_awaited else ():
        if run.id in chosen:
            chosen.update(run.metadata.get("waits_for", {}).values())
    return [run for run in runs if run.id in chosen]


def retry_dependent_runs(run: Run, warn: Warn) -> None:
    """Retry the tasks of later runs that waited for this run and failed with it. Call it after a retry or a skip."""
    for other in reversed(list(Run.all(work=run._state.folder.work))):
        if waits := [name for name, awaited in other.metadata.get("waits_for", {}).items() if awaited == run.id]:
            nodes = other.status().nodes
            if failed := [name for name in waits if name in nodes and nodes[name].state == "failed"]:
                with suppress(InputError):
                    other.retry(dict.fromkeys(failed), warn=warn)
                    retry_dependent_runs(other, warn)

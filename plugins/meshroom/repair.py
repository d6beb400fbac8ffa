"""A run's `on_change` and `finally` command. It shows the run in Meshroom: each chunk's colour, and why in its log."""

from __future__ import annotations

import json
import shlex
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from submitter import Run, Status, SubmitError
from submitter.hosts import NodeReport, TaskReport, reporting

from . import status_files
from .snapshot import remove_working_copies
from .status_files import UNFINISHED

LOG_LINES = 25
_WORST_FIRST = ("ERROR", "STOPPED", "NONE", "SUCCESS")
_PRESS_SUBMIT = "Press Submit to compute it."


class _Shown(NamedTuple):
    """A chunk's status, and the note for its log."""

    status: str
    level: str = "info"
    note: str = ""


class _Reporter:
    def __init__(self, run: Run, status: Status, is_over: bool) -> None:
        self._run, self._status, self._is_over = run, status, is_over or status.is_final

    def show(self, nodes: list[NodeReport]) -> None:
        by_folder: dict[str, set[str]] = {}
        for node in nodes:
            words = by_folder.setdefault(node.data["folder"], set())
            words.update([self._show_task(node, report) for report in node.tasks])
            if node.is_shared or self._status.nodes[node.name].total is None:
                words.add("NONE" if self._is_over and not node.is_shared else "SUBMITTED")
        # Newer Meshroom also has a status for the whole node.
        for folder, words in by_folder.items():
            if words.isdisjoint(UNFINISHED):
                worst = next(word for word in _WORST_FIRST if word in words)
                status_files.set_if_unfinished(Path(folder, "nodeStatus"), worst)

    def _show_task(self, node: NodeReport, report: TaskReport) -> str:
        task = report.task
        path = status_files.status_file(node.data, task.item or "")
        record = status_files.read(path)
        was, lists_chunks = record.get("status", "NONE"), status_files.lists_chunks(node.data)
        if was == "SUCCESS" or (task.state == "succeeded" and lists_chunks):
            if task.state == "succeeded" and report.failures and was == "SUCCESS":
                status_files.add_note(path, "warning", "\n".join([*report.failures, "It was then computed."]))
            return "SUCCESS"
        if status_files.is_computed_locally(record):
            return str(was)
        shown = self._describe(node, report, path, record)
        if not lists_chunks:
            _update_status(path, record, shown.status, node, is_skipped=task.state == "skipped")
        # If the status file is gone, the artist has deleted the node's data, and a note would bring its log back.
        if shown.note and (record or shown.status == "SUBMITTED" or lists_chunks):
            status_files.add_note(path, shown.level, shown.note)
        return shown.status

    def _describe(self, node: NodeReport, report: TaskReport, path: Path, record: dict[str, object]) -> _Shown:
        task, run_id = report.task, self._run.id
        has_begun = task.state in ("running", "failed")
        if task.state == "succeeded":
            return _Shown("NONE")
        if status_files.is_stop_requested(path, run_id, task.attempts + (not has_begun)):
            return _Shown("STOPPED", "warning", f"It was stopped from Meshroom. {_PRESS_SUBMIT}")
        if task.state == "failed":
            # Meshroom's own ERROR comes with the node's output. Otherwise only the task's log can say why.
            is_explained = record.get("status") == "ERROR" and "markedBy" not in record
            output = "" if is_explained and status_files.has_own_output(path) else self._output(report)
            return _Shown(
                "ERROR", "error", "\n".join([*filter(None, [output]), *report.failures, self._remedy(node, report)])
            )
        if task.state == "skipped" and task.reason == "skipped":
            later = "Nodes that have been computed without it stay so, until you use Delete Data on them."
            return _Shown("STOPPED", "warning", f"{task.detail} in run {run_id}. {_PRESS_SUBMIT} {later}")
        if task.state == "cancelled":
            note = f"It was cancelled in run {run_id}. {_PRESS_SUBMIT}"
            return _Shown("STOPPED" if task.attempts else "NONE", "warning", note)
        if task.state in ("blocked", "skipped") or self._is_over:
            return _Shown("NONE", "warning", f"It {report.explanation} It has not been computed.")
        if self._status.state == "stalled":
            note = f"Run {run_id} has stopped, because its jobs or processes were killed. {_PRESS_SUBMIT}"
            return _Shown("ERROR", "error", note)
        if task.state == "running":
            return _Shown("RUNNING")
        waiting = f"In run {run_id}, it {report.explanation}".replace("`submit resume`", f"`submit resume {run_id}`")
        advice = [f"What it asks for is set under {_profile_entry(node)}."] * report.is_stuck
        lines = [*report.failures, waiting, *advice]
        return _Shown("SUBMITTED", "warning" if len(lines) > 1 else "info", "\n".join(lines))

    def _output(self, report: TaskReport) -> str:
        lines = self._run.log(report.task.node, report.task.chunk).splitlines()[-LOG_LINES:]
        return textwrap.indent("\n".join(line[:1000] for line in lines), "| ")

    def _remedy(self, node: NodeReport, report: TaskReport) -> str:
        task, project = report.task, shlex.quote(Path(self._status.plan.file or "").name)
        retry = f"`submit retry {project} {shlex.quote(task.node if task.item is None else task.name)}`"
        if task.reason == "out_of_memory":
            return (
                "Press Submit to try with more memory, if the farm's hosts and the profile's `ceiling` allow more. "
                "If they do not, lower the node's settings: a larger Downscale, or fewer points."
            )
        if task.reason == "timeout":
            return f"Give it more `time` under {_profile_entry(node)}, and press Submit."
        if task.reason == "refused":
            return f"Change what it asks for under {_profile_entry(node)}, and press Submit."
        if task.reason == "lost":
            return "The farm is at fault, and not the node. Press Submit to try again."
        return f"Put the cause right and press Submit. {retry} tries it again as it was submitted."


def _update_status(path: Path, record: dict[str, object], status: str, node: NodeReport, *, is_skipped: bool) -> None:
    """Change a chunk's status file, which holds `record`, to `status`, unless that would undo Meshroom's own update."""
    was = record.get("status", "NONE")
    if status == "RUNNING":
        # A compute that has started writes this itself, and may be about to write SUCCESS.
        if was == "NONE" or (was == "SUBMITTED" and "markedBy" not in record):
            status_files.mark(path, "RUNNING", {**node.data.get("record", {}), **record})
    elif status == "SUBMITTED":
        if was != "SUBMITTED":
            status_files.mark(path, "SUBMITTED", node.data.get("record", {}))
    elif is_skipped and status == "STOPPED":
        if record and not record.get("skipped"):
            status_files.mark(path, "STOPPED", {**record, "skipped": True})
    elif was in UNFINISHED:
        status_files.mark(path, status, record)


def _profile_entry(node: NodeReport) -> str:
    return f"`node_types.{node.data.get('record', {}).get('nodeType') or 'TYPE'}` in the farm's profile"


def repair(run: Run, work: str, *, is_over: bool = True) -> None:
    """Show the run's state in Meshroom's cache, except for the chunks that a later run has taken over."""
    with reporting(run, work) as (status, nodes):
        _Reporter(run, status, is_over).show(nodes)
    if is_over and status.plan.file:
        remove_working_copies(Path(status.plan.file), run.id)


def update_live_runs(work: str) -> None:
    for run in Run.all(work=work, unfinished=True):
        # It may be a colleague's, in a folder that this user cannot write to.
        with suppress(OSError, SubmitError):
            if is_from_meshroom(run):
                repair(run, work, is_over=False)


def is_from_meshroom(run: Run) -> bool:
    return any("status_files" in node["data"] for node in run.metadata.get("host_nodes", {}).values())


def main() -> None:
    report = json.load(sys.stdin)
    repair(Run.open(report["run"], work=report["work"]), report["work"], is_over="state" in report)

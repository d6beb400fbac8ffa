"""Builds the tables that commands print, as rows of text."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..names import some_of
from ..spec.units import format_memory, format_time
from ..views.forecast import NOT_RUN_BEFORE
from ..views.state_styles import format_counts, format_remaining

if TYPE_CHECKING:
    from ..store.status import NodeStatus, Status, SummaryJson, TaskStatus
    from ..views.usage import BundleUsage, Usage

MAX_CELL_LENGTH = 40
MAX_STUCK_SHOWN = 5


class Title(NamedTuple):
    name: str
    details: str
    state: str = ""
    times: str = ""


class Table(NamedTuple):
    title: Title | None
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def without_empty_columns(self) -> Table:
        used = [column for column in range(len(self.headings)) if any(row[column] for row in self.rows)]
        headings, *rows = ([row[column] for column in used] for row in (self.headings, *self.rows))
        return Table(self.title, headings, rows)

    def __str__(self) -> str:
        cells = [self.headings, *self.rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [self.title] if self.title else []
        return "\n".join("  ".join(line).rstrip() for line in (*lines, *(map(str.ljust, row, widths) for row in cells)))


def status_title(status: Status) -> Title:
    elapsed = format_time(round(status.elapsed_s) if status.is_live else status.elapsed_s)
    times = ", ".join(filter(None, [f"{elapsed} elapsed", format_remaining(status)]))
    return Title(status.label, f"run {status.run} on {status.engine}", status.shown_state, times)


def node_row(node: NodeStatus) -> list[str]:
    is_told_by_state = len(node.counts) <= 1 or node.counts.keys() == {"succeeded", "cancelled"}
    notes = [] if is_told_by_state else [format_counts(node.counts, without="succeeded")]
    notes += [f"{node.reused:,} reused"] if node.reused else []
    duration = format_time(max(0.0, (node.span[1] or time.time()) - node.span[0])) if node.span else ""
    # Without a report from a task, the percentage would only repeat the count.
    percent = f"{int(node.percent or 0)}%" if node.counts["running"] and node.running.sampled else ""
    return [node.name, node.state, node.progress, percent, duration, ", ".join(notes)]


def status_table(status: Status) -> Table:
    rows = [node_row(node) for node in status.nodes.values()]
    return Table(status_title(status), ("NODE", "STATE", "DONE", "PROGRESS", "TIME", "TASKS"), rows)


def describe_stuck(task: TaskStatus) -> str:
    return f"{task.name} on {task.host} may be stuck. {task.attention}"


def attention_lines(status: Status) -> list[str]:
    """Name the tasks that look stuck, each with its host and the reason."""
    stuck = [(node, chunk) for node in status.nodes.values() for chunk in node.attention]
    lines = [describe_stuck(node.task(chunk)) for node, chunk in stuck[:MAX_STUCK_SHOWN]]
    if (more := len(stuck) - MAX_STUCK_SHOWN) > 0:
        lines.append(f"{more:,} more may be stuck. `submit status {status.run} --json` has each task's `attention`.")
    return lines


def _format_range(ends: Sequence[int]) -> str:
    return "" if not ends[1] else str(ends[0]) if ends[0] == ends[1] else f"{ends[0]}-{ends[1]}"


def _task_count(node: dict[str, Any]) -> int:
    return int(node["to_run"] + node["reused"] + node.get("skipped", 0))


def _plan_row(node: dict[str, Any]) -> list[str]:
    hosts = [*node["features"], *(f"not {pattern}" for pattern in node["exclude_hosts"])]
    hosts += [f">= {format_memory(node['min_host_memory_mb'])}"] if node["min_host_memory_mb"] else []
    hosts += [f"queue {node['queue']}"] if node["queue"] else []
    hosts += [f"{node['hosts']} hosts"] if node["hosts"] > 1 else []
    hosts += [f"{node['mpi']:,} ranks"] if "mpi" in node else []
    after = [
        *node["needs"],
        *(f"{name} ({'group' if name == node.get('group') else 'each'})" for name in node["needs_each"]),
    ]
    job_time = f"{format_time(node['job_time_s'])} a job" if node.get("job_time_s") else ""
    has_no_packs = node["pack"] == 1 or node.get("bundled")
    return [
        node["name"],
        "at run time" if node["to_run"] is None else f"{_task_count(node):,}",
        "" if node["to_run"] is None else f"{node['to_run']:,}",
        f"{node['reused']:,}" if node["reused"] else "",
        f"batch {node['batch']}" if "batch" in node else "" if has_no_packs else str(node["pack"]),
        ", ".join(["bundle"] * node.get("bundled", 0) + [f"own ({node.get('own_job')})"] * bool(node.get("own_job"))),
        _format_range(node["slots"]),
        _format_range(node["gpus"]),
        format_memory(node["memory_mb"]) if node["memory_mb"] else "",
        format_time(node["time_s"]) if node["time_s"] else job_time,
        ", ".join(hosts),
        ", ".join(node["licenses"]),
        some_of(after),
        "" if node["why"] == NOT_RUN_BEFORE else node["why"] or ("skipped" if "skipped" in node else ""),
    ]


def _bundle_limits(kind: dict[str, Any]) -> str:
    size = (
        f"{kind['gpus']} GPU{'s' * (kind['gpus'] > 1)}"
        if kind["gpus"]
        else f"{kind['slots']} slot{'s' * (kind['slots'] > 1)}"
    )
    return f"up to {kind['max_jobs']} bundle{'s' * (kind['max_jobs'] > 1)} of {size} for {format_time(kind['time_s'])}"


def plan_table(plan: dict[str, Any]) -> Table:
    nodes = plan["nodes"]
    known = [_task_count(node) for node in nodes if node["to_run"] is not None]
    tasks = f"{sum(known):,}{'+' * (len(known) < len(nodes))}"
    facts = [
        f"{len(nodes):,} node{'s' * (len(nodes) != 1)}",
        f"{tasks} task{'s' * (tasks != '1')}",
        f"on {plan['engine']}",
    ]
    title = Title(plan["name"], ", ".join([*facts, *map(_bundle_limits, plan.get("bundles", ()))]))
    headings = (
        "NODE",
        "TASKS",
        "TO RUN",
        "REUSED",
        "PACK",
        "JOB",
        "SLOTS",
        "GPUS",
        "MEMORY",
        "TIME",
        "HOSTS",
        "LICENSES",
        "AFTER",
        "WHY",
    )
    return Table(title, headings, [_plan_row(node) for node in nodes])


def runs_table(runs: list[SummaryJson]) -> Table:
    rows = []
    for run in runs:
        created = time.strftime("%Y-%m-%d %H:%M", time.localtime(run["created"]))
        rows.append(
            [run["run"], run["label"], run["engine"], run["shown_state"], created, format_counts(run["counts"])]
        )
    return Table(None, ("RUN", "LABEL", "ENGINE", "STATE", "CREATED", "TASKS"), rows)


def results_table(rows: list[dict[str, Any]], printable: Callable[[str], str]) -> Table:
    def cell(value: Any) -> str:
        if value is None or isinstance(value, float):
            return "" if value is None else f"{value:.6g}"
        text = printable(" ".join((value if isinstance(value, str) else json.dumps(value)).split()))
        return text if len(text) <= MAX_CELL_LENGTH else f"{text[: MAX_CELL_LENGTH - 3]}..."

    headings = [cell(name).upper() if index < 2 else cell(name) for row in rows[:1] for index, name in enumerate(row)]
    return Table(None, headings, [list(map(cell, row.values())) for row in rows])


def _usage_row(used: Usage, advice: str) -> list[str]:
    def of_limit(amount: float | None, limit: int | None, show: Callable[[float], str]) -> str:
        return "" if amount is None else show(amount) + (f" of {show(limit)}" if limit else "")

    return [
        used.node,
        f"{used.tasks:,}",
        of_limit(used.median_s, None, format_time),
        of_limit(used.longest_s, used.time_limit_s, format_time),
        of_limit(used.queued_s, None, format_time),
        "" if used.cpu_efficiency is None else f"{used.cpu_efficiency:.0%} of {used.slot_range}",
        of_limit(used.peak_mb, used.memory_mb, format_memory),
        advice,
    ]


def usage_table(status: Status, usages: list[Usage]) -> Table:
    from ..views.usage import format_fits

    headings = ("NODE", "TASKS", "MEDIAN", "LONGEST", "QUEUED", "CPU USE", "PEAK MEMORY", "WOULD HAVE FITTED")
    return Table(status_title(status), headings, [_usage_row(used, format_fits(used.fits)) for used in usages])


def bundle_table(bundles: list[BundleUsage]) -> Table:
    rows = [
        [b.job, b.host, str(b.slots), format_time(b.elapsed_s), f"{b.attempts:,}", f"{b.used:.0%}"] for b in bundles
    ]
    return Table(None, ("BUNDLE", "HOST", "SLOTS", "TIME", "ATTEMPTS", "USED"), rows)

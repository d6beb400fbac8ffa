"""Tables for people. Users' text is wrapped in `Text`, so it is never read as markup."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..runs.status import NodeStatus, Status
from ..spelling import some_of
from ..units import format_memory, format_time
from ..views.usage import Usage, advice
from .output import tally

_STYLES = {
    "succeeded": "green",
    "running": "cyan",
    "failed": "bold red",
    "stalled": "bold yellow",
    "blocked": "yellow",
    "cancelled": "yellow",
    "paused": "magenta",
    "waiting": "dim",
}
MOST_RICH_ROWS = 300
"""Past this, rich's layout takes longer than the planning did."""


def _state(state: str) -> Text:
    return Text(state, style=_STYLES.get(state, ""))


def _table(headings: Sequence[str], rows: Sequence[Sequence[RenderableType]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _print(title: Text | None, headings: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> None:
    used = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    headings, rows = [headings[column] for column in used], [[row[column] for column in used] for row in rows]
    console = Console()
    if title:
        console.print(title, soft_wrap=True)
    if console.is_terminal and len(rows) <= MOST_RICH_ROWS:
        console.print(_table(headings, rows))
        return
    cells = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells), flush=True)


def _title(status: Status) -> Text:
    return Text.assemble((status.label, "bold"), f"  run {status.run} on {status.engine}  ", _state(status.state))


def _node_row(node: NodeStatus) -> list[str | Text]:
    notes = [tally(node.counts, without="succeeded")] if len(node.counts) > 1 else []
    notes += [f"{node.reused:,} reused"] if node.reused else []
    duration = format_time(max(0.0, (node.span[1] or time.time()) - node.span[0])) if node.span else ""
    return [node.name, _state(node.state), node.progress, duration, ", ".join(notes)]


def print_status(status: Status) -> None:
    _print(_title(status), ("NODE", "STATE", "DONE", "TIME", "TASKS"), [_node_row(n) for n in status.nodes.values()])


def progress_view(status: Status, height: int) -> RenderableType:
    """As many nodes as fit, the busiest first to be kept."""
    nodes = list(status.nodes.values())
    rank = {"running": 0, "failed": 1, "queued": 2, "waiting": 3}
    shown = {node.name for node in sorted(nodes, key=lambda node: rank.get(node.state, 4))[: max(1, height - 4)]}
    rows: list[list[RenderableType]] = []
    for node in nodes:
        if node.name in shown:
            name, state, *rest = _node_row(node)
            bar = ProgressBar(node.total or 1, node.counts["succeeded"], width=16, complete_style="cyan")
            rows.append([name, state, bar, *rest])
    return Group(
        _title(status), _table(("NODE", "STATE", "", "DONE", "TIME", ""), rows), Text(tally(status.counts), "dim")
    )


def _span(ends: Sequence[int]) -> str:
    return "" if not ends[1] else str(ends[0]) if ends[0] == ends[1] else f"{ends[0]}-{ends[1]}"


def _plan_row(node: dict[str, Any]) -> list[str]:
    hosts = [*node["features"], *(f"not {pattern}" for pattern in node["exclude_hosts"])]
    hosts += [f">= {format_memory(node['min_host_memory_mb'])}"] if node["min_host_memory_mb"] else []
    hosts += [f"queue {node['queue']}"] if node["queue"] else []
    hosts += [f"{node['hosts']} hosts"] if node["hosts"] > 1 else []
    after = [*node["needs"], *(f"{name} (each)" for name in node["needs_each"])]
    return [
        node["name"],
        "at run time" if node["tasks"] is None else f"{node['tasks']:,}",
        "" if node["pack"] == 1 else str(node["pack"]),
        _span(node["slots"]),
        _span(node["gpus"]),
        format_memory(node["memory_mb"]) if node["memory_mb"] else "",
        format_time(node["time_s"]) if node["time_s"] else "",
        ", ".join(hosts),
        ", ".join(node["licenses"]),
        some_of(after),
    ]


def print_plan(plan: dict[str, Any]) -> None:
    nodes = plan["nodes"]
    tasks = f"{sum(node['tasks'] or 0 for node in nodes):,}{'+' * any(node['tasks'] is None for node in nodes)}"
    title = Text.assemble((plan["name"], "bold"), f"  {len(nodes):,} nodes, {tasks} tasks, on {plan['engine']}")
    headings = ("NODE", "TASKS", "PACK", "SLOTS", "GPUS", "MEMORY", "TIME", "HOSTS", "LICENSES", "AFTER")
    _print(title, headings, [_plan_row(node) for node in nodes])


def print_runs(runs: list[dict[str, Any]]) -> None:
    if not runs:
        Console(stderr=True).print("There are no runs here.")
        return
    rows = [
        [
            run["run"],
            run["label"],
            run["engine"],
            _state(run["state"]),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(run["created"])),
            tally(Counter(run["counts"])),
        ]
        for run in runs
    ]
    _print(None, ("RUN", "LABEL", "ENGINE", "STATE", "CREATED", "TASKS"), rows)


def _usage_row(used: Usage) -> list[str]:
    def against(amount: float | None, limit: int | None, show: Callable[[float], str]) -> str:
        return "" if amount is None else show(amount) + (f" of {show(limit)}" if limit else "")

    return [
        used.node,
        f"{used.tasks:,}",
        against(used.median_s, None, format_time),
        against(used.longest_s, used.time_limit_s, format_time),
        against(used.queued_s, None, format_time),
        "" if used.cpu_efficiency is None else f"{used.cpu_efficiency:.0%} of {used.slots}",
        against(used.peak_mb, used.memory_mb, format_memory),
        advice(used.fits),
    ]


def print_usage(status: Status, usages: list[Usage]) -> None:
    headings = ("NODE", "TASKS", "MEDIAN", "LONGEST", "QUEUED", "CPU USE", "PEAK MEMORY", "WOULD HAVE FITTED")
    _print(_title(status), headings, [_usage_row(used) for used in usages])

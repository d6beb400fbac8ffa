"""Draws tables in colour with rich. Users' text is wrapped in `Text`, so it is never read as markup."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table as Grid
from rich.text import Text

from ..store.status import Status
from ..views.state_styles import STATE_STYLES, format_counts
from .tables import Table, Title, attention_lines, node_row, status_title

_COLOURS: dict[str, str] = {state: style.terminal for state, style in STATE_STYLES.items()}


def draw(table: Table) -> None:
    console = Console()
    if table.title:
        console.print(_title(table.title), soft_wrap=True)
    console.print(_grid(table.headings, table.rows))


@contextmanager
def live_progress(printable: Callable[[str], str]) -> Iterator[Callable[[Status], None]]:
    console = Console(stderr=True)
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:

        def show(status: Status) -> None:
            notes = [printable(note) for note in (*attention_lines(status), *status.notes)]
            live.update(_progress(status, notes, console.height), refresh=True)

        yield show


def _title(title: Title) -> Text:
    state = (title.state, _COLOURS.get(title.state, ""))
    return Text.assemble((title.name, "bold"), f"  {title.details}  ", state, title.times and f"  {title.times}")


def _grid(headings: Sequence[str], rows: Sequence[Sequence[RenderableType]]) -> Grid:
    def styled(heading: str, cell: RenderableType) -> RenderableType:
        return Text(cell, _COLOURS[cell] if heading == "STATE" else "") if isinstance(cell, str) else cell

    grid = Grid(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*map(styled, headings, row))
    return grid


def _progress(status: Status, notes: Sequence[str], height: int) -> RenderableType:
    """Build the live table. If the terminal is too short for all nodes, the most active ones are shown."""
    nodes = list(status.nodes.values())
    ranked = sorted(nodes, key=lambda node: STATE_STYLES[node.state].live_rank)
    shown = {node.name for node in ranked[: max(1, height - 4 - len(notes))]}
    rows: list[list[RenderableType]] = []
    for node in nodes:
        if node.name in shown:
            name, state, *rest = node_row(node)
            bar = ProgressBar(100, node.percent or 0, width=16, complete_style="cyan")
            rows.append([name, state, bar, *rest])
    grid = _grid(("NODE", "STATE", "", "DONE", "", "TIME", ""), rows)
    return Group(_title(status_title(status)), grid, Text(format_counts(status.counts), "dim"), *map(Text, notes))

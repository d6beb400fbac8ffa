"""Renders the HTML and SVG templates. Every value that goes into a template is escaped."""

from __future__ import annotations

import base64
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..spec.units import format_memory, format_time
from ..store.readiness import TaskState
from . import graph
from .state_styles import STATE_STYLES, TASK_STATES, format_counts
from .usage import bundle_usage, format_fits

MAX_NODES_DRAWN = 1500
MAX_PLOTS, MAX_PLOT_BYTES, MAX_ENTRIES_SEARCHED = 6, 1 << 20, 200
_IMAGE_TYPES = {".svg": "image/svg+xml", ".png": "image/png"}


def is_within(path: Path, folder: str) -> bool:
    """Check that a path is in the folder once links are followed. A task can leave a link to anywhere."""
    return path.resolve().is_relative_to(Path(folder).resolve())


def _plots(out: str, work: str) -> list[tuple[str, str]]:
    """List the images at the top of a node's folder, as names and data URLs. In an <img>, SVG scripts never run."""
    found = []
    with suppress(OSError):
        for path in islice(Path(out).iterdir(), MAX_ENTRIES_SEARCHED):
            kind = _IMAGE_TYPES.get(path.suffix.lower())
            if kind and path.is_file() and is_within(path, work) and path.stat().st_size <= MAX_PLOT_BYTES:
                found.append((path.name, f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"))
            if len(found) == MAX_PLOTS:
                break
    return sorted(found)


def _shares(counts: Mapping[TaskState, int]) -> Iterator[tuple[str, float, float]]:
    """Yield each state with its start and width in a progress bar, in percent. One failure in 100,000 still shows."""
    weights = {state: max(counts[state], sum(counts.values()) / 50) for state in TASK_STATES if counts.get(state)}
    start = 0.0
    for state, weight in weights.items():
        width = 100 * weight / sum(weights.values())
        yield state, round(start, 2), round(width, 2)
        start += width


def _strip(states: list[TaskState], cells: int = 250) -> Iterator[tuple[str, int, int]]:
    """Yield the state, first chunk and length of each stretch of a node's strip of chunks."""
    size, first = -(-len(states) // cells), 0
    by_cell = (set(states[start : start + size]) for start in range(0, len(states), size))
    for state, same in groupby(min(cell, key=lambda state: STATE_STYLES[state].strip_rank) for cell in by_cell):
        length = min(size * len(list(same)), len(states) - first)
        yield state, first, length
        first += length


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("submitter_templates", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=lambda seconds: "" if seconds is None else format_time(max(0, seconds)),
        memory=lambda megabytes: "" if megabytes is None else format_memory(megabytes),
        percent=lambda share: "" if share is None else f"{share:.0%}",
        date_time=lambda moment: time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) if moment else "",
        number="{:,}".format,
        fits=format_fits,
        counts=format_counts,
        shares=_shares,
        strip=_strip,
    )
    environment.globals.update(STATES=STATE_STYLES, MAX_NODES_DRAWN=MAX_NODES_DRAWN, layout=graph, plots=_plots)
    environment.globals.update(bundle_usage=bundle_usage)
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)

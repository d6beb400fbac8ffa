"""HTML and SVG. Everything that goes into a template is escaped."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..spec.units import format_memory, format_time
from ..store.status import STATE_ORDER
from . import drawing
from .task_files import plots
from .usage import advice

SIGNS = {
    "succeeded": "✓",
    "running": "▶",
    "queued": "◔",
    "waiting": "○",
    "paused": "‖",
    "failed": "✕",
    "blocked": "⊘",
    "cancelled": "■",
    "stalled": "!",
}
"""So that no state is told by colour alone."""
MAX_NODES_DRAWN = 1500
_MAX_ALARMING_FIRST = ("failed", "running", "cancelled", "blocked", "queued", "paused", "waiting", "succeeded")


def asset(name: str) -> str:
    return files("submitter_templates").joinpath(name).read_text(encoding="utf-8")


def _shares(counts: Counter[str] | dict[str, int]) -> Iterator[tuple[str, float, float]]:
    """Each state's start and width in a bar of 100. One failure in 100,000 still shows."""
    weights = {state: max(counts[state], sum(counts.values()) / 50) for state in STATE_ORDER if counts.get(state)}
    start = 0.0
    for state, weight in weights.items():
        width = 100 * weight / sum(weights.values())
        yield state, round(start, 2), round(width, 2)
        start += width


def _strip(states: list[str], cells: int = 250) -> Iterator[tuple[str, int, int]]:
    """Runs of chunks in order: state, first chunk and length. A cell of many chunks shows the most alarming."""
    size, first = -(-len(states) // cells), 0
    worst = (min(set(states[i : i + size]), key=_MAX_ALARMING_FIRST.index) for i in range(0, len(states), size))
    for state, same in groupby(worst):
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
        moment=lambda moment: time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) if moment else "",
        number="{:,}".format,
        advice=advice,
        shares=_shares,
        strip=_strip,
    )
    environment.globals.update(
        SIGNS=SIGNS,
        STATE_ORDER=STATE_ORDER,
        MAX_NODES_DRAWN=MAX_NODES_DRAWN,
        layout=drawing,
        asset=asset,
        plots=plots,
    )
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)

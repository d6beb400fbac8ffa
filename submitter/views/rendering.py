"""Renders the HTML and SVG templates. Every value that goes into a template is escaped."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ..spec.units import format_memory, format_time
from ..store.readiness import TaskState
from . import failures, graph, grid, images
from .state_styles import STATE_STYLES, TASK_STATES, format_counts, format_remaining
from .thumbnails import Embedder
from .usage import bundle_usage, format_fits

MAX_NODES_DRAWN = 1500
_IN_BACKTICKS = re.compile(r"`([^`\n]+)`")


def _prose(text: object) -> Markup:
    """Escape one of our messages, and show what it has in backticks as code."""
    pieces = _IN_BACKTICKS.split(str(text))
    return Markup().join(Markup("<code>%s</code>") % piece if at % 2 else piece for at, piece in enumerate(pieces))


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
        remaining=format_remaining,
        shares=_shares,
        strip=_strip,
        prose=_prose,
        outcome=failures.outcome,
        value=lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
    )
    environment.globals.update(STATES=STATE_STYLES, MAX_NODES_DRAWN=MAX_NODES_DRAWN, layout=graph)
    environment.globals.update(
        bundle_usage=bundle_usage, causes=failures, grids=grid, pictures=images, Embedder=Embedder
    )
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)

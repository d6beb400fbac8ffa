"""Reads the item lists of `chunks: {"from": FILE}`."""

from __future__ import annotations

import os

from ..errors import InputError
from ..planning.program import render
from ..spec.text import read_items
from .outlook import NodeOutlook
from .run_state import RunState


def due(state: RunState, outlooks: list[NodeOutlook]) -> list[int]:
    """The nodes whose lists can be read now."""
    return [
        position
        for position, node in enumerate(state.nodes)
        if node.chunks is None and node.planned.source and node.error is None and outlooks[position].needs_met
    ]


def source_path(state: RunState, position: int) -> str:
    source = state.plan.nodes[position].source or ()
    return os.path.join(state.plan.cwd, render(source, state.paths(state.whole_needs(position))))


def read_source(state: RunState, position: int) -> list[str] | str:
    """The items, or the reason why there are none."""
    try:
        return read_items(source_path(state, position))
    except InputError as error:
        where = f"{error.file}, {error.place}" if error.place else error.file
        return f"its item list cannot be read: {where}: {error.cause}"

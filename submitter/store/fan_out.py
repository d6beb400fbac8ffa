"""Reads the item lists of `chunks: {"from": FILE}`."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..errors import InputError
from ..planning.program import render
from ..spec.text import read_items
from .ledger import ItemListsRead
from .readiness import dependencies
from .run_state import RunState


def item_list_path(state: RunState, position: int) -> str:
    node = state.nodes[position]
    folders = state.out_placeholders(dependencies(node).on_nodes)
    return os.path.join(state.plan.cwd, render(node.planned.source or (), folders))


def read_item_lists(state: RunState, positions: Iterable[int]) -> ItemListsRead:
    lists: dict[int, list[str] | str] = {}
    for position in positions:
        try:
            lists[position] = read_items(item_list_path(state, position))
        except InputError as error:
            where = f"{error.file}, {error.place}" if error.place else error.file
            lists[position] = f"its item list cannot be read: {where}: {error.cause}"
    return ItemListsRead(lists)

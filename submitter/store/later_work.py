"""Finds the tasks of a host application's run that the application has since submitted again."""

from __future__ import annotations

from contextlib import suppress
from itertools import takewhile

from ..errors import StorageError
from .lookup import newest_first
from .node_state import NodeState
from .run_state import RunState


class LaterWork:
    """What the later runs in the work folder have. Work is known by its uid, whatever its node or file is called."""

    def __init__(self, state: RunState) -> None:
        self._host_nodes = state.plan.metadata["host_nodes"]
        self._by_uid: dict[str, list[tuple[str, set[str] | None]]] = {}
        """Each later run's id and items. None stands for every task of the node."""
        for folder, header in takewhile(lambda r: r[1].number > state.header.number, newest_first(state.folder.work)):
            with suppress(StorageError):
                plan = RunState.load(folder, journals=False).plan
                for node in plan.nodes:
                    known = plan.metadata.get("host_nodes", {}).get(node.name)
                    if known and (node.chunks is None or node.chunks.total):
                        items = set(node.chunks.items) if node.chunks and node.chunks.items else None
                        self._by_uid.setdefault(known["uid"], []).append((header.id, items))

    def run_with(self, node: NodeState, chunk: int | None = None) -> str | None:
        """The id of the newest later run that has this task or, without `chunk`, any task of this node."""
        uid, own = self._host_nodes.get(node.planned.name, {}).get("uid"), node.chunks and node.chunks.items
        for run_id, items in self._by_uid.get(uid, ()):
            if items is None or chunk is None or not own or own[chunk] in items:
                return run_id
        return None

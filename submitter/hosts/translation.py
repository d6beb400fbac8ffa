"""A host's nodes, as a pipeline file would hold them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..interpreter import module_command
from .graph import WHOLE, HostNode
from .live_runs import Flight

_LIGHT = {"cpu": "none", "ram": "none"}


def literal(words: Sequence[str]) -> list[str]:
    """Words in which nothing is taken for a placeholder."""
    return [word.replace("{", "{{ '{' }}") if "{{" in word else word for word in words]


def pipeline_nodes(todo: list[HostNode], flights: dict[str, list[Flight]], work: str, python: str) -> dict[str, Any]:
    """A prerequisite that a live run has is awaited by a node of its own."""
    listing = {node.chunks_from for node in todo}
    nodes = {node.name: _pipeline_node(node, node.name in listing) for node in todo}
    for node in _awaited(todo):
        for flight in flights.get(node.uid, ()):
            name = f"{node.name} (in run {flight.run})"
            arguments = [work, flight.run, flight.node, *sorted(flight.chunks or ())]
            command = literal([*module_command(python, "submitter.hosts.live_runs"), *arguments])
            for other in nodes.values():
                other["needs"] += [name] if node.name in other["needs"] else []
            nodes[name] = {"command": command, "needs": [], **_LIGHT}
    return nodes


def _awaited(nodes: list[HostNode]) -> list[HostNode]:
    """The nodes that new work depends on, directly or through nodes with nothing to do."""
    by_name = {node.name: node for node in nodes}
    found: dict[str, HostNode] = {}
    names = [name for node in nodes if node.has_work for name in node.needs]
    for name in names:
        if name not in found:
            found[name] = by_name[name]
            names += by_name[name].needs
    return list(found.values())


def _pipeline_node(node: HostNode, lists_chunks: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "command": literal(node.command) or ["true"],
        "needs": list(node.needs),
        "type": node.type,
    }
    if not node.has_work:
        return {**entry, "chunks": 0, **_LIGHT}
    entry.update(cpu=node.cpu, ram=node.ram, gpu=node.gpu, resources={"licenses": node.licenses or None})
    if lists_chunks:
        entry.update(env={"SUBMIT_ITEMS": "{{ out }}/items"}, setup='touch "$SUBMIT_ITEMS"')
    if node.chunks_from or node.chunks != [WHOLE]:
        entry["command"].append("{{ chunk.item }}")
        entry["chunks"] = {"from": f"{{{{ nodes.{node.chunks_from}.out }}}}/items"} if node.chunks_from else node.chunks
    return entry

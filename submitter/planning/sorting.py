"""Sorts the graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..errors import InputError
from ..names import suggest
from ..spec.documents import Document


def sort_nodes(prerequisites: Mapping[str, Iterable[str]], targets: Sequence[str], document: Document) -> list[str]:
    """Topological, and otherwise as written. With targets, only those and what they need."""
    written = {name: position for position, name in enumerate(prerequisites)}
    # Most files are written in order, and importing networkx would take longer than all the rest of planning.
    if not targets and all(written[other] < written[name] for name in written for other in prerequisites[name]):
        return list(written)
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(prerequisites)
    graph.add_edges_from((other, name) for name, others in prerequisites.items() for other in others)
    try:
        order = list(nx.lexicographical_topological_sort(graph, key=written.__getitem__))
    except nx.NetworkXUnfeasible:
        cycle = [edge[0] for edge in nx.find_cycle(graph)]
        cause = f"the nodes form a cycle: {' -> '.join([*cycle, cycle[0]])}"
        raise document.error(["nodes", cycle[0]], cause, "Remove one of these dependencies.") from None
    wanted = set(targets)
    for target in targets:
        if target not in graph:
            raise InputError(f"unknown node {target!r}", suggest(target, written), file=document.name, place="--to")
        wanted |= nx.ancestors(graph, target)
    return [name for name in order if not targets or name in wanted]

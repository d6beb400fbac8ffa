"""Reads a `.mg` file without Meshroom. The file holds no levels, so they come from a table."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from submitter import InputError
from submitter.hosts import read_data

from .node_types import levels_of
from .status_files import status_of

if TYPE_CHECKING:
    import networkx as nx

MAX_NODES, MAX_CHUNKS = 2_000, 1_000_000
_LINK = re.compile(r"\{([^.{}]+)\.([^{}]+)\}")
_SAVE_IT = "Open it in Meshroom, add your images, and save it as a project."


def describe(path: Path, compute: list[str]) -> dict[str, Any]:
    """Return the project as a graph for `submit host`. `compute` is the command that runs meshroom_compute."""
    data = read_data(path)
    nodes = _nodes_of(data, path)
    header = data["header"] if isinstance(data.get("header"), dict) else {}
    is_before_2025 = str(header.get("fileVersion", "1")).startswith(("0", "1"))
    project, needs, described = Path(os.path.abspath(path)), _prerequisites(nodes, path), {}
    for name, node in nodes.items():
        with _reading(name, path):
            levels = levels_of(node["nodeType"], is_before_2025=is_before_2025)
            described[name] = _describe_node(name, node, needs[name], project, compute) | levels
    wanted = _wanted(described)
    return {
        "project": str(project),
        "env": dict(os.environ),
        "nodes": [node if name in wanted else {**node, "chunks": []} for name, node in described.items()],
    }


def _nodes_of(data: Any, path: Path) -> dict[str, Any]:
    nodes = data.get("graph", data) if isinstance(data, dict) else None
    if (
        not isinstance(nodes, dict)
        or not nodes
        or not all(isinstance(node, dict) and "nodeType" in node for node in nodes.values())
    ):
        raise InputError("this is not a Meshroom project with nodes in it", _SAVE_IT, file=path)
    if not any(node.get("parallelization") for node in nodes.values()):
        raise InputError("this is a template: it holds no chunk counts", _SAVE_IT, file=path)
    chunks = 0
    for name, node in nodes.items():
        with _reading(name, path):
            chunks += _chunk_count(node)
    if len(nodes) > MAX_NODES or chunks > MAX_CHUNKS:
        cause = f"it is over the limit of {MAX_NODES:,} nodes or {MAX_CHUNKS:,} chunks"
        raise InputError(cause, "Split the project.", file=path)
    return nodes


@contextmanager
def _reading(name: str, path: Path) -> Iterator[None]:
    """Report malformed data as an InputError that names the node."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"the node's saved uid, chunk count or links cannot be read ({error})"
        raise InputError(cause, "Open the project in Meshroom, and save it again.", file=path, place=name) from None


def _chunk_count(node: dict[str, Any]) -> int:
    if (count := int(node["parallelization"]["split"])) < 0:
        raise ValueError(f"{count} chunks")
    return count


def _describe_node(
    name: str, node: dict[str, Any], needs: list[str], project: Path, compute: list[str]
) -> dict[str, Any]:
    uid = node.get("uid") or (node.get("uids") or {}).get("0")
    count, is_split = _chunk_count(node), int(node["parallelization"]["blockSize"]) > 0
    if count and not uid:
        raise ValueError(f"{count} chunks and no uid")
    if name in needs:
        raise ValueError("it is linked to its own output")
    folder = project.parent / "MeshroomCache" / node["nodeType"] / str(uid)
    files = {str(index): folder / f"{index}.status" for index in range(count)} if is_split else {"": folder / "status"}
    chunks = [chunk for chunk, file in files.items() if count and status_of(file) != "SUCCESS"]
    status_files = {chunk: str(files[chunk]) for chunk in chunks}
    computed = [str(file) for chunk, file in files.items() if count and chunk not in status_files]
    return {
        "name": name,
        "uid": uid or name,
        "type": node["nodeType"],
        "needs": needs,
        "command": [*compute, "--node", name, str(project), "--extern", *(["--iteration"] if is_split else [])],
        "chunks": chunks,
        "data": {"folder": str(folder), "status_files": status_files, "computed": computed, "count": count},
    }


def _inputs(node: dict[str, Any]) -> Any:
    return node.get("inputs", node.get("attributes", {}))


def _links(value: Any, nodes: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the node and top-level attribute that each `{Node.attribute}` in a value links to."""
    if isinstance(value, (dict, list)):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _links(entry, nodes)
    elif isinstance(value, str) and (match := _LINK.fullmatch(value)) and match[1] in nodes:
        yield match[1], re.split(r"[.\[]", match[2])[0]


def _link_graph(nodes: dict[str, Any], path: Path) -> nx.DiGraph[Any]:
    """Build a graph that leads from each node to the attributes it links to, and from an input on to its own links."""
    import networkx as nx

    graph: nx.DiGraph[Any] = nx.DiGraph()
    for name, node in nodes.items():
        graph.add_node(name)
        with _reading(name, path):
            for link in set(_links(_inputs(node), nodes)):
                other, attribute = nodes[link[0]], link[1]
                is_output = attribute in other.get("outputs", {attribute})
                graph.add_node(link, is_output=is_output)
                graph.add_edge(name, link)
                if not is_output:
                    value = _inputs(other).get(attribute)
                    onward = ((link, target) for target in _links(value, nodes))
                    graph.add_edges_from(onward, is_element=not isinstance(value, str))
    return graph


def _prerequisites(nodes: dict[str, Any], path: Path) -> dict[str, list[str]]:
    """Return the nodes that each depends on. Only a chain of links that ends at an output is a dependency."""
    import networkx as nx

    def reached(graph: nx.DiGraph[Any], name: str) -> set[str]:
        return {link[0] for link in nx.descendants(graph, name) if links.nodes[link]["is_output"]}

    links = _link_graph(nodes, path)
    whole_links = nx.subgraph_view(links, filter_edge=lambda one, other: not links[one][other].get("is_element"))
    needs = nx.from_dict_of_lists({name: reached(whole_links, name) for name in nodes}, nx.DiGraph)
    # Meshroom does not follow a link on into a list's elements. We do where nothing else gives the order.
    return {name: sorted({*needs[name], *(reached(links, name) - nx.descendants(needs, name))}) for name in nodes}


def _wanted(nodes: dict[str, dict[str, Any]]) -> set[str]:
    """Choose the nodes to compute as Meshroom does: go up from the last nodes, and stop at any that is computed."""
    import networkx as nx

    needs: nx.DiGraph[str] = nx.DiGraph()
    needs.add_nodes_from(nodes)
    needs.add_edges_from((name, other) for name, node in nodes.items() for other in node["needs"])
    uncomputed = needs.subgraph(name for name, node in nodes.items() if node["chunks"] or not node["data"]["count"])
    last = [name for name in uncomputed if needs.in_degree(name) == 0]
    return {name for layer in nx.bfs_layers(uncomputed, last) for name in layer}

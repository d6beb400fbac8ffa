"""Reads a `.mg` file without Meshroom. The file holds no levels, so they come from a table."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from submitter import InputError
from submitter.hosts import read_data

from .status_files import status_of

LEVELS = {
    "StructureFromMotion": {"cpu": "intensive", "ram": "intensive"},
    "DepthMap": {"gpu": "intensive"},
    "DepthMapFilter": {"gpu": "normal"},
    "Meshing": {"cpu": "intensive", "ram": "intensive"},
    "Texturing": {"cpu": "intensive", "ram": "intensive"},
}
"""Other node types have the default levels."""
MAX_NODES, MAX_CHUNKS = 2_000, 1_000_000
_LINK = re.compile(r"\{([^.{}]+)\.([^{}]+)\}")
_SAVE_IT = "Open it in Meshroom, add your images, and save it as a project."


def describe(path: Path, compute: list[str]) -> dict[str, Any]:
    """Return the project as a graph for `submit host`. `compute` is the command that runs meshroom_compute."""
    data = read_data(path)
    nodes = _nodes_of(data, path)
    header = data["header"] if isinstance(data.get("header"), dict) else {}
    # Before 2025 this node was not intensive.
    is_old = str(header.get("fileVersion", "1")).startswith(("0", "1"))
    levels = {name: entry for name, entry in LEVELS.items() if not (is_old and name == "StructureFromMotion")}
    project, described = Path(os.path.abspath(path)), {}
    for name, node in nodes.items():
        with _reading(name, path):
            described[name] = _describe_node(name, nodes, project, compute) | levels.get(node["nodeType"], {})
    wanted = _wanted(described)
    return {
        "project": str(project),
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


def _describe_node(name: str, nodes: dict[str, Any], project: Path, compute: list[str]) -> dict[str, Any]:
    node = nodes[name]
    uid = node.get("uid") or (node.get("uids") or {}).get("0")
    count, is_split = _chunk_count(node), int(node["parallelization"]["blockSize"]) > 0
    if count and not uid:
        raise ValueError(f"{count} chunks and no uid")
    if name in (needs := sorted(_prerequisites(nodes, _inputs(node)))):
        raise ValueError("it is linked to its own output")
    folder = project.parent / "MeshroomCache" / node["nodeType"] / str(uid)
    files = {str(index): folder / f"{index}.status" for index in range(count)} if is_split else {"": folder / "status"}
    chunks = [chunk for chunk, file in files.items() if count and status_of(file) != "SUCCESS"]
    return {
        "name": name,
        "uid": uid or name,
        "type": node["nodeType"],
        "needs": needs,
        "command": [*compute, "--node", name, str(project), "--extern", *(["--iteration"] if is_split else [])],
        "chunks": chunks,
        "data": {"folder": str(folder), "status_files": {chunk: str(files[chunk]) for chunk in chunks}, "count": count},
    }


def _inputs(node: dict[str, Any]) -> Any:
    return node.get("inputs", node.get("attributes", {}))


def _links(value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, (dict, list)):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _links(entry)
    elif isinstance(value, str) and (match := _LINK.fullmatch(value)):
        yield match[1], match[2]


def _prerequisites(nodes: dict[str, Any], inputs: Any) -> set[str]:
    """Only a chain of links that ends at an output is a dependency."""
    found, followed, links = set(), set(), list(_links(inputs))
    for name, attribute in links:
        root = re.split(r"[.\[]", attribute)[0]
        if name not in nodes or (name, root) in followed:
            continue
        followed.add((name, root))
        if root in nodes[name].get("outputs", {root}):
            found.add(name)
        else:
            links += _links(_inputs(nodes[name]).get(root))
    return found


def _wanted(nodes: dict[str, dict[str, Any]]) -> set[str]:
    """As in Meshroom: from the last nodes upwards, and not past one that is computed."""
    needed = {name for node in nodes.values() for name in node["needs"]}
    names, wanted = [name for name in nodes if name not in needed], set()
    for name in names:
        if name not in wanted and (nodes[name]["chunks"] or not nodes[name]["data"]["count"]):
            wanted.add(name)
            names += nodes[name]["needs"]
    return wanted

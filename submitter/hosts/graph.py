"""The graph that a host application submits. docs/hosts.md describes each key."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TextIO

from pydantic import Field

from ..errors import InputError
from ..names import suggest
from ..spec.documents import Document, read_document
from ..spec.fields import Level, Model, Name, Text, Texts, Words
from ..spec.validation import validate

WHOLE = ""
"""The chunk name for the single task of a node that is not split."""


class HostNode(Model):
    name: Name
    uid: Text
    """Identifies the work. Nodes with the same uid, in this or an earlier submission, run only once."""
    type: Name | None = None
    needs: Texts = Field(default_factory=list)
    cpu: Level = "normal"
    ram: Level = "normal"
    gpu: Level = "none"
    memory_level: Level | None = None
    """With `adapt_requests`: the ram level whose memory it gets, where its own is known to be too low."""
    licenses: Words = Field(default_factory=list)
    command: Texts = Field(default_factory=list)
    """The command's arguments, with no placeholders. The chunk is appended as the last one."""
    chunks: Texts = Field(default_factory=lambda: [WHOLE])
    """The chunks still to do. A node with none runs nothing, but its dependents still wait for its prerequisites."""
    is_partial: bool = False
    """Whether it has other chunks, which are done. Its dependents then go on even if a user skips all of `chunks`."""
    chunks_from: Name | None = None
    """Instead of `chunks`: a node that writes them, one per line, into the file named by SUBMIT_ITEMS."""
    data: dict[str, Any] = Field(default_factory=dict)
    """Any data of the application's own. It is stored with the run."""

    @property
    def has_work(self) -> bool:
        return bool(self.chunks or self.chunks_from)


class HostGraph(Model):
    project: Text
    """The project's file. Tasks run in its folder, and state goes in `.submit` there."""
    nodes: list[HostNode]
    env: dict[str, Text] = Field(default_factory=dict)
    final_command: Texts = Field(default_factory=list, alias="finally")
    on_change: Texts = Field(default_factory=list)
    """A command that runs after a submission, a failed attempt or a user's control, to show it in the application."""
    adapt_requests: bool = False
    """Size memory and time to the site, retry a lack of them and lost hosts, and remember each node's memory."""
    types: Texts = Field(default_factory=list)
    """All of the application's node types, to tell a misspelt one in the profile's `node_types`."""


def read_json(file: TextIO) -> Any:
    try:
        return json.load(file)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}", "Send the graph as UTF-8 JSON.", file=file.name) from None


def read_data(path: Path) -> Any:
    """Read an application's JSON or YAML project file, with the same parser and error messages as a pipeline file."""
    return read_document(path).data


def read_graph(data: Any, name: str = "the host's graph") -> HostGraph:
    """Validate the graph, and merge nodes that have the same uid."""
    document = Document(data, name)
    graph = validate(HostGraph, data, document)
    by_uid: dict[str, HostNode] = {}
    for node in graph.nodes:
        if node.uid not in by_uid or (node.has_work and not by_uid[node.uid].has_work):
            by_uid[node.uid] = node
    names = {node.name: by_uid[node.uid].name for node in graph.nodes}
    needs: dict[str, list[str]] = {node.name: [] for node in by_uid.values()}
    for index, node in enumerate(graph.nodes):
        if names[node.name] != by_uid[node.uid].name:
            raise document.error(["nodes", index], f"the name {node.name!r} is given twice", "Rename one of the nodes.")
        for other in (*node.needs, *filter(None, [node.chunks_from])):
            if other not in names:
                raise document.error(["nodes", index, "needs"], f"unknown node {other!r}", suggest(other, names))
            needs[names[node.name]] += [names[other]] if names[other] != names[node.name] else []
    merged = []
    for node in by_uid.values():
        links = {"needs": sorted(set(needs[node.name])), "chunks_from": names.get(node.chunks_from or "")}
        merged.append(node.model_copy(update=links))
    return graph.model_copy(update={"nodes": merged})

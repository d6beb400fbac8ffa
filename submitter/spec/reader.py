"""Turns a document into a valid pipeline, with its parameters set and its defaults and edges applied."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..collector import collector_paused
from ..names import suggest
from .documents import Document
from .fields import as_name
from .model import Node, PipelineFile, Work
from .placeholders import fill_settings, set_params
from .validation import check_version, validate
from .values import MAX_KEYS, Place

MAX_NODES = MAX_KEYS
MAX_EXPANDED_SIZE = 256 << 20
_PARAM_USE = re.compile(r"params\.([^{}]{1,200})\}\}")


@dataclass(frozen=True)
class ValidPipeline:
    document: Document
    name: str | None
    params: dict[str, Any]
    nodes: dict[str, Node]
    final_command: str | list[str] | None
    metadata: dict[str, Any]


@collector_paused()
def read_pipeline(document: Document, overrides: Mapping[str, Any]) -> ValidPipeline:
    """Validate a document as a pipeline. `overrides` are the parameter values from `--set`."""
    if not isinstance(document.data, dict):
        raise document.error((), "this is not a pipeline", "A pipeline is a mapping with the key 'nodes'.")
    check_version(document)
    data = {key: value for key, value in document.data.items() if value is not None}
    params = set_params(document, data.get("params", {}), overrides)
    if isinstance(written := data.get("nodes"), (list, dict)):
        _check_limits(document, params, len(written))
        data["nodes"] = {}
    if "defaults" in data:
        data["defaults"] = fill_settings(document, data["defaults"], params, ["defaults"])
    file = validate(PipelineFile, data, document)
    nodes = _complete_nodes(document, file, _read_nodes(document, document.data["nodes"], params))
    return ValidPipeline(document, file.name, params, nodes, file.final_command, file.metadata)


def _read_nodes(document: Document, written: list[Any] | dict[str, Any], params: Mapping[str, Any]) -> dict[str, Node]:
    """Validate the nodes one at a time, because pydantic would collect the errors of all before reporting one."""
    nodes = {}
    for place, given_name, entry in _entries(document, written):
        name = document.convert(place, as_name, given_name)
        if name in nodes:
            raise document.error(place, f"the name {name!r} is given twice", "Rename one of the nodes.")
        place = ("nodes", name)
        nodes[name] = validate(Node, fill_settings(document, entry, params, place), document, place)
    return nodes


def _entries(document: Document, written: list[Any] | dict[str, Any]) -> Iterator[tuple[Place, Any, Any]]:
    """Yield each node's place, name and keys, whether the nodes are a mapping or a list."""
    if isinstance(written, dict):
        yield from ((("nodes", name), name, entry) for name, entry in written.items())
        return
    for index, entry in enumerate(written):
        if not isinstance(entry, dict) or "name" not in entry:
            raise document.error(["nodes", index], "a node in a list needs a name", "Add the key 'name'.")
        yield ("nodes", index, "name"), entry["name"], {key: value for key, value in entry.items() if key != "name"}


def _complete_nodes(document: Document, file: PipelineFile, written: Mapping[str, Node]) -> dict[str, Node]:
    """Apply the defaults and edges to the nodes, and check the results."""

    def check_known(name: str, place: Place) -> None:
        if name not in written:
            raise document.error(place, f"unknown node {name!r}", suggest(name, written))

    from_edges: dict[str, list[str]] = {}
    for index, edge in enumerate(file.edges):
        check_known(edge.prerequisite, ["edges", index, "from"])
        check_known(edge.dependent, ["edges", index, "to"])
        from_edges.setdefault(edge.dependent, []).append(edge.prerequisite)
    nodes = {}
    for name, own in written.items():
        node = own.with_defaults(file.defaults) if file.defaults else own
        for key, others in (("needs", node.needs), ("needs_each", node.needs_each)):
            for other in others:
                check_known(other, ("nodes", name, key) if key in own.model_fields_set else ("defaults", key))
        _check_work(document, own, node, ["nodes", name])
        if name in from_edges:
            per_chunk = set(node.needs_each)
            extra = [other for other in from_edges[name] if other not in per_chunk]
            node = node.model_copy(update={"needs": [*node.needs, *extra]})
        nodes[name] = node
    return nodes


def _check_work(document: Document, own: Work, merged: Work, place: Place) -> None:
    """Check what a node or role runs. `own` holds its keys as written, and `merged` includes the defaults."""
    roles = getattr(merged, "roles", {})
    if (given := bool(merged.command) + bool(merged.stage) + bool(roles)) != 1:
        kinds = "'command', 'stage' and 'roles'" if isinstance(merged, Node) else "'command' and 'stage'"
        cause = "it has more than one kind of work" if given else "it needs a command or a stage"
        raise document.error(place, cause, f"Give exactly one of {kinds}.")
    if own.args and merged.stage is None:
        raise document.error([*place, "args"], "only a stage takes args", "Put them in the command.")
    if own.resources and own.resources.hosts and not roles:
        raise document.error([*place, "resources", "hosts"], "only a node with roles spans hosts", "Remove it.")
    if roles and all(role.service for role in roles.values()):
        remedy = "Services stop when the other roles finish, so add a role that is not a service."
        raise document.error([*place, "roles"], "every role is a service", remedy)
    for name, role in roles.items():
        _check_work(document, role, role, [*place, "roles", name])


def _check_limits(document: Document, params: Mapping[str, Any], node_count: int) -> None:
    """Refuse a pipeline with too many nodes, or one that is too large with its defaults and parameters filled in."""
    if not node_count:
        raise document.error(["nodes"], "there are no nodes", "Give at least one.")
    if node_count > MAX_NODES:
        cause = f"{node_count:,} nodes are over the limit of {MAX_NODES:,}"
        raise document.error(["nodes"], cause, "Use chunks in place of similar nodes.")
    sizes = {name: len(json.dumps(value, ensure_ascii=False)) for name, value in params.items()}

    def size(value: Any) -> int:
        text = json.dumps(value, ensure_ascii=False)
        return len(text) + sum(sizes.get(use[1].strip(), 0) for use in _PARAM_USE.finditer(text))

    total = node_count * size(document.data.get("defaults"))
    if params:
        total += size([value for key, value in document.data.items() if key not in ("params", "defaults")])
    if total > MAX_EXPANDED_SIZE:
        cause = f"with its defaults and parameters written out, it is over the limit of {MAX_EXPANDED_SIZE >> 20} MB"
        raise document.error((), cause, "Keep large values in files, and pass their names.")

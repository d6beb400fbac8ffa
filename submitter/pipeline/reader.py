"""From a document to a valid pipeline, with its parameters set and its defaults and edges applied."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..spelling import suggest
from .documents import Document, Place, plain_value
from .fields import as_list, as_name
from .model import VERSION, Node, PipelineFile, Work
from .placeholders import fill_params, whole_param
from .validation import validate

MOST_NODES = 1_000_000
SETTINGS = (
    "cpu",
    "ram",
    "gpu",
    "resources",
    "chunks",
    "pack",
    "retries",
    "reuse",
    "max_parallel",
    "priority",
    "options",
)
"""Node keys that are fixed at planning. They may hold parameters, but no other placeholder."""


@dataclass(frozen=True)
class ValidPipeline:
    document: Document
    name: str | None
    params: dict[str, Any]
    nodes: dict[str, Node]
    final_command: str | list[str] | None
    metadata: dict[str, Any]


def read_pipeline(document: Document, overrides: Mapping[str, Any]) -> ValidPipeline:
    if not isinstance(document.data, dict):
        raise document.error((), "this is not a pipeline", "A pipeline is a mapping with the key 'nodes'.")
    data = {key: value for key, value in document.data.items() if value is not None}
    if isinstance(version := data.get("version"), int) and version > VERSION:
        cause = f"version {version} is newer than this dag-submitter reads ({VERSION})"
        raise document.error(["version"], cause, "Upgrade dag-submitter.")
    params = _params(document, data.get("params", {}), overrides)
    if isinstance(data.get("nodes"), list):
        data["nodes"] = _nodes_by_name(document, data["nodes"])
    if isinstance(nodes := data.get("nodes"), dict):
        if not 0 < len(nodes) <= MOST_NODES:
            raise document.error(["nodes"], f"there are {len(nodes):,} nodes", f"Give 1 to {MOST_NODES:,}.")
        data["nodes"] = {name: _fill_node(document, node, params, ["nodes", name]) for name, node in nodes.items()}
    if "defaults" in data:
        data["defaults"] = _fill_node(document, data["defaults"], params, ["defaults"])
    file = validate(PipelineFile, data, document)
    return ValidPipeline(
        document, file.name, params, _complete_nodes(document, file), file.final_command, file.metadata
    )


def _params(document: Document, declared: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(declared, dict):
        raise document.error(["params"], "expected a mapping of names to values", "Write it as name: value.")
    params = dict(declared)
    for name, value in overrides.items():
        if name not in declared:
            cause = f"cannot set the unknown parameter {name!r}"
            raise InputError(cause, suggest(name, declared), file=document.name, place="params")
        params[name] = _like(declared[name], value, name) if isinstance(value, str) else value
    return params


def _like(default: Any, text: str, name: str) -> Any:
    """Read a value from the command line as the same kind of thing as its default."""
    if isinstance(default, str) or text in ("", "null", "~"):
        return text
    if not isinstance(default, (list, dict)):
        return plain_value(text)
    try:
        value = json.loads(text, parse_float=plain_value)
    except ValueError:
        value = None
    if type(value) is not type(default):
        example = '["a", "b"]' if isinstance(default, list) else '{"a": 1}'
        raise InputError(f"{text!r} is not of the default's kind", f"Write JSON: '{example}'.", place=f"--set {name}")
    return value


def _nodes_by_name(document: Document, entries: list[Any]) -> dict[str, Any]:
    nodes = {}
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict) or "name" not in entry:
            raise document.error(["nodes", index], "a node in a list needs a name", "Add the key 'name'.")
        try:
            name = as_name(entry["name"])
        except ValueError as error:
            raise document.error(["nodes", index, "name"], *cause_and_remedy(error)) from None
        if name in nodes:
            raise document.error(["nodes", index], f"the name {name!r} is given twice", "Rename one of the nodes.")
        nodes[name] = {key: value for key, value in entry.items() if key != "name"}
    return nodes


def cause_and_remedy(error: ValueError) -> tuple[str, str]:
    cause, _, remedy = str(error).rpartition(". ")
    return cause, remedy


def _fill_node(document: Document, node: Any, params: Mapping[str, Any], place: Place) -> Any:
    if not isinstance(node, dict):
        return {} if node is None else node
    if isinstance(roles := node.get("roles"), dict):
        filled = {name: _fill_node(document, role, params, [*place, "roles", name]) for name, role in roles.items()}
        node = {**node, "roles": filled}
    return {
        key: _fill(document, value, params, [*place, key]) if key in SETTINGS or key == "count" else value
        for key, value in node.items()
        if value is not None
    }


def _fill(document: Document, value: Any, params: Mapping[str, Any], place: Place) -> Any:
    # Items are data, and `from` is filled in at run time.
    in_chunks = len(place) > 1 and place[-2] == "chunks"
    is_items = (in_chunks and place[-1] == "items") or (place[-1] == "chunks" and isinstance(value, list))
    if (in_chunks and place[-1] == "from") or (is_items and whole_param(value) is None):
        if is_items:
            return [_fill(document, v, params, [*place, 0]) if whole_param(v) else v for v in as_list(value)]
        return value
    if isinstance(value, dict):
        return {key: _fill(document, entry, params, [*place, key]) for key, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return [_fill(document, entry, params, [*place, index]) for index, entry in enumerate(value)]
    try:
        return fill_params(value, params) if isinstance(value, str) and "{{" in value else value
    except ValueError as error:
        raise document.error(place, *cause_and_remedy(error)) from None


def _complete_nodes(document: Document, file: PipelineFile) -> dict[str, Node]:
    def check_known(name: str, place: Place) -> None:
        if name not in file.nodes:
            raise document.error(place, f"unknown node {name!r}", suggest(name, file.nodes))

    from_edges: dict[str, list[str]] = {}
    for index, edge in enumerate(file.edges):
        check_known(edge.prerequisite, ["edges", index, "from"])
        check_known(edge.dependent, ["edges", index, "to"])
        from_edges.setdefault(edge.dependent, []).append(edge.prerequisite)
    nodes = {}
    for name, own in file.nodes.items():
        node = own.over(file.defaults) if file.defaults else own
        for key in ("needs", "needs_each"):
            for other in getattr(node, key):
                check_known(other, ["nodes", name, key] if getattr(own, key) else ["defaults", key])
        _check_work(document, own, node, ["nodes", name])
        if name in from_edges:
            extra = [other for other in from_edges[name] if other not in node.needs_each]
            node = node.model_copy(update={"needs": [*node.needs, *extra]})
        nodes[name] = node
    return nodes


def _check_work(document: Document, own: Work, whole: Work, place: Place) -> None:
    roles = whole.roles if isinstance(whole, Node) else {}
    kinds = "'command', 'stage' and 'roles'" if isinstance(whole, Node) else "'command' and 'stage'"
    if (given := sum(map(bool, (whole.command, whole.stage, roles)))) != 1:
        cause = "it has more than one kind of work" if given else "it needs a command or a stage"
        raise document.error(place, cause, f"Give exactly one of {kinds}.")
    if own.args and whole.stage is None:
        raise document.error([*place, "args"], "only a stage takes args", "Put them in the command.")
    if own.resources and own.resources.hosts and not roles:
        raise document.error([*place, "resources", "hosts"], "only a node with roles spans hosts", "Remove it.")
    if roles and all(role.service for role in roles.values()):
        raise document.error(
            [*place, "roles"], "every role is a service", "Services stop when the others finish, so add one."
        )
    for name, role in roles.items():
        _check_work(document, role, role, [*place, "roles", name])

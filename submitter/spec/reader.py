"""From a document to a valid pipeline, with its parameters set and its defaults and edges applied."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..collector import collector_paused
from ..names import suggest
from . import limits
from .documents import Document, Place
from .fields import as_name
from .model import Node, PipelineFile, Work
from .params import fill_settings, set_params
from .validation import cause_and_remedy, refuse_newer, validate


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
    if not isinstance(document.data, dict):
        raise document.error((), "this is not a pipeline", "A pipeline is a mapping with the key 'nodes'.")
    refuse_newer(document)
    data = {key: value for key, value in document.data.items() if value is not None}
    params = set_params(document, data.get("params", {}), overrides)
    if isinstance(written := data.get("nodes"), (list, dict)):
        limits.check_node_count(document, len(written))
        limits.check_written_out(document, params, len(written))
        data["nodes"] = {}
    if "defaults" in data:
        data["defaults"] = fill_settings(document, data["defaults"], params, ["defaults"])
    file = validate(PipelineFile, data, document)
    nodes = _complete_nodes(document, file, _read_nodes(document, document.data["nodes"], params))
    limits.check_chunk_count(document, nodes)
    return ValidPipeline(document, file.name, params, nodes, file.final_command, file.metadata)


def _read_nodes(document: Document, written: list[Any] | dict[str, Any], params: Mapping[str, Any]) -> dict[str, Node]:
    """One at a time, because pydantic would gather the faults of them all before it reported the first."""
    nodes = {}
    for place, given_name, entry in _entries(document, written):
        try:
            name = as_name(given_name)
        except ValueError as error:
            raise document.error(place, *cause_and_remedy(error)) from None
        if name in nodes:
            raise document.error(place, f"the name {name!r} is given twice", "Rename one of the nodes.")
        place = ("nodes", name)
        nodes[name] = validate(Node, fill_settings(document, entry, params, place), document, place)
    return nodes


def _entries(document: Document, written: list[Any] | dict[str, Any]) -> Iterator[tuple[Place, Any, Any]]:
    """Each node's place, name and keys."""
    if isinstance(written, dict):
        yield from ((("nodes", name), name, entry) for name, entry in written.items())
        return
    for index, entry in enumerate(written):
        if not isinstance(entry, dict) or "name" not in entry:
            raise document.error(["nodes", index], "a node in a list needs a name", "Add the key 'name'.")
        yield ("nodes", index, "name"), entry["name"], {key: value for key, value in entry.items() if key != "name"}


def _complete_nodes(document: Document, file: PipelineFile, written: Mapping[str, Node]) -> dict[str, Node]:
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
        node = own.over(file.defaults) if file.defaults else own
        for key, others in (("needs", node.needs), ("needs_each", node.needs_each)):
            for other in others:
                check_known(other, ("nodes", name, key) if key in own.model_fields_set else ("defaults", key))
        _check_work(document, own, node, ["nodes", name])
        if name in from_edges:
            partners = set(node.needs_each)
            extra = [other for other in from_edges[name] if other not in partners]
            node = node.model_copy(update={"needs": [*node.needs, *extra]})
        nodes[name] = node
    return nodes


def _check_work(document: Document, own: Work, whole: Work, place: Place) -> None:
    roles = getattr(whole, "roles", {})
    if (given := bool(whole.command) + bool(whole.stage) + bool(roles)) != 1:
        kinds = "'command', 'stage' and 'roles'" if isinstance(whole, Node) else "'command' and 'stage'"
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

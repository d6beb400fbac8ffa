"""Turns a document into a valid pipeline, with its parameters, defaults, edges and includes applied."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..collector import collector_paused
from ..errors import InputError
from ..names import suggest
from .documents import Document, read_document
from .fields import as_name
from .model import Node, PipelineFile, Work
from .placeholders import Placeholder, fill_settings, fill_values, scan, set_params
from .validation import check_version, validate
from .values import MAX_KEYS, PerItem, Place, ScopedText

MAX_NODES = MAX_KEYS
MAX_INCLUDES, MAX_INCLUDE_DEPTH = 10_000, 32
MAX_EXPANDED_SIZE = 256 << 20
_LINKING_KEYS = ("needs", "needs_each", "chunks")
_EXCLUSIVE_KEYS = {"batch": ("function", "roles", "checkpoint"), "mpi": ("function", "roles"), "checkpoint": ("roles",)}
_PARAM_USE = re.compile(r"params\.([^{}]{1,200})\}\}")


class Scope(NamedTuple):
    """One pipeline file among those that include each other."""

    document: Document
    prefix: str = ""
    """What is put before the names of its nodes and parameters, such as `qc/`."""
    folder: str = ""
    """Where its paths start, from the main pipeline's folder."""
    files: tuple[str, ...] = ()
    """The files that lead to it, ending with its own."""


@dataclass
class ValidPipeline:
    document: Document
    folder: str
    name: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    final_command: str | list[str] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    scopes: dict[str, Scope] = field(default_factory=dict)
    """By included node: the file that it is from."""
    includes: dict[str, list[str]] = field(default_factory=dict)
    """By name of an `include`: the nodes that it stands for."""
    warnings: list[str] = field(default_factory=list)

    def locate(self, place: Place) -> tuple[Scope, Place]:
        """Find the file that a place is in, and the place as that file has it."""
        if self.scopes and len(place) > 1 and place[0] == "nodes" and (scope := self.scopes.get(str(place[1]))):
            return scope, ["nodes", str(place[1]).removeprefix(scope.prefix), *place[2:]]
        return Scope(self.document), place


@collector_paused()
def read_pipeline(document: Document, overrides: Mapping[str, Any], folder: str = ".") -> ValidPipeline:
    """Validate a document as a pipeline in `folder`. `overrides` are the parameter values from `--set`."""
    pipeline = ValidPipeline(document, folder)
    file = _add_file(pipeline, Scope(document, files=(document.name,)), overrides)
    pipeline.name, pipeline.final_command, pipeline.metadata = file.name, file.final_command, file.metadata
    return pipeline


def _add_file(pipeline: ValidPipeline, scope: Scope, overrides: Mapping[str, Any]) -> PipelineFile:
    """Add the parameters and nodes of one file, and of those that it includes."""
    document, prefix = scope.document, scope.prefix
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
    if file.defaults and file.defaults.include is not None:
        raise document.error(["defaults", "include"], "an include cannot be a default", "Put it in a node.")
    pipeline.params.update({prefix + name: value for name, value in params.items()})
    written = _read_nodes(document, document.data["nodes"], params)
    for name, node in written.items():
        if prefix + name in pipeline.nodes or prefix + name in pipeline.includes:
            raise document.error(["nodes", name], f"the name {prefix + name!r} is given twice", "Rename one of them.")
        if node.include is None:
            pipeline.nodes[prefix + name] = node
            pipeline.scopes.update({prefix + name: scope} if prefix else {})
        else:
            _include(pipeline, scope, name, node, params)
    _complete_nodes(pipeline, scope, file, written)
    return file


def _include(pipeline: ValidPipeline, scope: Scope, name: str, node: Node, params: Mapping[str, Any]) -> None:
    document, place = scope.document, ["nodes", name]
    for key in sorted(node.model_fields_set - {"include", "params", "needs", "when"}):
        remedy = "An include takes only `params`, `needs` and `when`. Set the rest in its file, or pass a parameter."
        raise document.error([*place, key], f"an include cannot have {key!r}", remedy)
    if not isinstance(node.when, bool):
        raise document.error([*place, "when"], "an include cannot ask a command", "Give true, false or a parameter.")
    relative = os.path.normpath(os.path.join(scope.folder, os.path.expanduser(node.include or ".")))
    path = os.path.normpath(os.path.join(pipeline.folder, relative))
    shown = os.path.relpath(path) if path.startswith(f"{os.getcwd()}/") else path
    if not os.path.isfile(path):
        remedy = "Correct the path, which starts from this file's folder."
        raise document.error([*place, "include"], f"there is no file {shown}", remedy)
    if os.path.realpath(path) in map(os.path.realpath, scope.files):
        cause = f"the includes form a cycle: {' -> '.join([*scope.files, shown])}"
        raise document.error([*place, "include"], cause, "Remove one of them.")
    if (
        len(pipeline.includes) >= MAX_INCLUDES
        or len(scope.files) > MAX_INCLUDE_DEPTH
        or len(pipeline.nodes) > MAX_NODES
    ):
        cause = f"it is past the limits of {MAX_INCLUDES:,} includes, {MAX_INCLUDE_DEPTH} deep, and {MAX_NODES:,} nodes"
        raise document.error([*place, "include"], cause, "Use chunks in place of similar includes.")
    inner = Scope(
        read_document(Path(shown)), f"{scope.prefix}{name}/", os.path.dirname(relative), (*scope.files, shown)
    )
    given = {key: _passed_on(scope, value, params, [*place, "params", key]) for key, value in node.params.items()}
    first, pipeline.includes[scope.prefix + name] = len(pipeline.nodes), []
    try:
        file = _add_file(pipeline, inner, given)
    except InputError as error:
        if error.place.startswith("--set") or error.cause.startswith("cannot set the unknown parameter"):
            raise document.error([*place, "params"], f"{error.cause} for {shown}", error.remedy) from None
        raise
    pipeline.includes[scope.prefix + name] = list(pipeline.nodes)[first:]
    if file.final_command:
        pipeline.warnings.append(f"the `finally` command of {shown} does not run, because that file is included")


def _passed_on(scope: Scope, value: Any, params: Mapping[str, Any], place: Place) -> Any:
    """Fill in a value for an included pipeline's parameter. Text that names a node's folder is filled in later."""
    parts = scope.document.convert(place, lambda: list(scan(value))) if isinstance(value, str) else ()
    names = [part.name for part in parts if isinstance(part, Placeholder)]
    if all(n.startswith("params.") and not isinstance(params.get(n[len("params.") :]), ScopedText) for n in names):
        return fill_values(scope.document, value, params, place)
    text = ScopedText(value)
    text.scope = scope.prefix
    return text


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


def _complete_nodes(pipeline: ValidPipeline, scope: Scope, file: PipelineFile, written: Mapping[str, Node]) -> None:
    """Apply one file's defaults and edges to its nodes, check the results, and give them their full names."""
    document, prefix = scope.document, scope.prefix

    def known(name: str, place: Place, *, by_chunk: bool = False) -> str:
        if prefix + name not in pipeline.nodes and (by_chunk or prefix + name not in pipeline.includes):
            if inside := pipeline.includes.get(prefix + name):
                remedy = f"Name one of its nodes, such as {inside[-1].removeprefix(prefix)!r}."
                raise document.error(place, f"{name!r} is an include, and has no chunks", remedy)
            others = (other.removeprefix(prefix) for other in (*pipeline.nodes, *pipeline.includes))
            raise document.error(place, f"unknown node {name!r}", suggest(name, others))
        return prefix + name

    from_edges: dict[str, list[str]] = {}
    for index, edge in enumerate(file.edges):
        prerequisite = known(edge.prerequisite, ["edges", index, "from"])
        from_edges.setdefault(known(edge.dependent, ["edges", index, "to"]), []).append(prerequisite)
    for name, own in written.items():
        node = own.with_defaults(file.defaults) if file.defaults and own.include is None else own
        at = {key: ["nodes", name, key] if key in own.model_fields_set else ["defaults", key] for key in _LINKING_KEYS}
        changes: dict[str, Any] = {
            "needs": [known(other, at["needs"]) for other in node.needs],
            "needs_each": [known(other, at["needs_each"], by_chunk=True) for other in node.needs_each],
        }
        if node.chunks and (linked := node.chunks.linked_node) is not None:
            form = "group" if node.chunks.each is None else "each"
            changes["chunks"] = node.chunks.model_copy(
                update={form: known(linked, [*at["chunks"], form], by_chunk=True)}
            )
        node = node.model_copy(update=changes) if prefix else node
        if edges := from_edges.get(prefix + name):
            per_chunk = set(node.linked_nodes)
            node = node.model_copy(update={"needs": [*node.needs, *(o for o in edges if o not in per_chunk)]})
        if node.include is None:
            _check_work(document, own, node, ["nodes", name])
            _check_combinations(document, own, node, ["nodes", name])
            pipeline.nodes[prefix + name] = node
        for inner in pipeline.includes.get(prefix + name, ()):
            member = pipeline.nodes[inner]
            update = {"needs": [*member.needs, *node.needs], "when": node.when and member.when}
            pipeline.nodes[inner] = member.model_copy(update=update)


def _check_work(document: Document, own: Work, merged: Work, place: Place) -> None:
    """Check what a node or role runs. `own` holds its keys as written, and `merged` includes the defaults."""
    roles, function = getattr(merged, "roles", {}), getattr(merged, "function", None)
    if (given := bool(merged.command) + bool(merged.stage) + bool(roles) + bool(function)) != 1:
        is_node = isinstance(merged, Node)
        kinds = "'command', 'stage', 'function', 'roles' and 'include'" if is_node else "'command' and 'stage'"
        cause = "it has more than one kind of work" if given else "it needs a command or a stage"
        raise document.error(place, cause, f"Give exactly one of {kinds}.")
    if own.args and merged.stage is None and not function:
        raise document.error([*place, "args"], "only a stage or a function takes args", "Put them in the command.")
    if own.resources and own.resources.hosts and not roles:
        remedy = "Remove it. For MPI, write `mpi: {ranks: N, hosts: H}`."
        raise document.error([*place, "resources", "hosts"], "only a node with roles spans hosts", remedy)
    if roles and all(role.service for role in roles.values()):
        remedy = "Services stop when the other roles finish, so add a role that is not a service."
        raise document.error([*place, "roles"], "every role is a service", remedy)
    for name, role in roles.items():
        _check_work(document, role, role, [*place, "roles", name])


def _check_combinations(document: Document, own: Node, node: Node, place: Place) -> None:
    if own.params:
        raise document.error([*place, "params"], "only an include takes params", "Put them at the top of the file.")
    for key, others in _EXCLUSIVE_KEYS.items():
        for other in (other for other in others if getattr(node, other)) if getattr(node, key) else ():
            raise document.error([*place, key], f"a node cannot have both {key!r} and {other!r}", "Remove one.")
    for work in (node, *node.roles.values()) if node.roles or node.mpi else ():
        for key, value in work.resources.specified().items() if work.resources else ():
            if isinstance(value, PerItem) and (work is not node or key not in ("time", "queue")):
                cause = f"{key!r} cannot depend on the item in a node with roles or mpi"
                raise document.error([*place, "resources"], cause, "Only the node's `time` and `queue` can.")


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

"""Builds the plan: puts the nodes in order, has each one built, and applies what holds for the whole pipeline."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..interpreter import added_python_path
from ..names import some_of, suggest
from ..ranges import format_ranges
from ..registry import engine_class
from ..spec.fields import LEVELS
from ..spec.profile import BundleSettings, Ceiling, CommonOptions, Profile
from ..spec.reader import ValidPipeline
from ..spec.text import MAX_CHUNKS
from ..spec.validation import validate, validate_options
from .bundles import choose_kinds, largest
from .compiler import Compiler
from .file_rules import with_common_outputs
from .inputs import KnownFiles
from .node_builder import NodeBuilder, resources_for
from .node_compiler import compile_node, refuse_task_placeholders
from .notify import Channel, Notify
from .plan import Plan, PlannedNode
from .program import Template, nodes_named, placeholders_in
from .queues import FOLLOW_UP_NODE_OPTIONS, Limits, QueueRules
from .resources import Resources
from .selection import select, split_selector

if TYPE_CHECKING:
    from ..engine.base import Presets


def engine_options(profile: Profile) -> dict[str, Any]:
    """Validate the profile's options for its engine, and read the templates that they name."""
    engine = engine_class(profile.file.engine)
    given = dict(profile.file.options or {})
    if _is_for_cluster(profile):
        common = {key: given.pop(key) for key in CommonOptions.model_fields if key in given}
        given |= validate(CommonOptions, common, profile.document, ["options"]).model_dump(exclude_none=True)
    options = validate_options(engine.Options, given, profile.document, ["options"])
    for_engine = {key: value for key, value in given.get("follow_up", {}).items() if key in FOLLOW_UP_NODE_OPTIONS}
    validate_options(engine.NodeOptions, for_engine, profile.document, ["options", "follow_up"])
    if options.get("templates"):
        from .job_templates import read_overrides

        options["templates"] = read_overrides(options["templates"], engine.template_package, profile.document)
    return options


def queue_rules(profile: Profile) -> QueueRules:
    """Validate the profile's queues for its engine, and return them with its other limits."""
    node_options, file = engine_class(profile.file.engine).NodeOptions, profile.file
    queues = {}
    for name, entry in (file.queues or {}).items():
        options = validate_options(node_options, entry.options, profile.document, ["queues", name, "options"])
        amounts = (entry.time, entry.slots, entry.memory, entry.gpus, entry.min_gpus)
        queues[name] = Limits(*amounts, entry.features, options)
    qos = {name: Limits(entry.time, entry.slots, entry.memory) for name, entry in (file.qos_limits or {}).items()}
    return QueueRules(queues, qos, file.default_time)


def _notify(profile: Profile, engine: object, warnings: list[str]) -> Notify:
    if not (settings := profile.file.notify):
        return Notify()
    addresses: dict[Channel, str] = {"webhook": settings.webhook} if settings.webhook else {}
    if settings.mail is not None and getattr(getattr(engine, "capabilities", None), "mails", False):
        addresses["mail"] = settings.mail
    elif settings.mail is not None:
        warnings.append(f"the {profile.file.engine} engine sends no mail. `notify.webhook` works on every engine.")
    return Notify(settings.events, list(addresses), addresses) if addresses and settings.events else Notify()


def make_plan(
    pipeline: ValidPipeline,
    profile: Profile,
    known: KnownFiles,
    *,
    file: str | None,
    cwd: str,
    work: str,
    relative_cwd: str,
    targets: Sequence[str] = (),
    other_types: Collection[str] = (),
) -> Plan:
    """Plan a pipeline for a profile. With `targets`, only those nodes and their prerequisites are included.

    `relative_cwd` leads from `work` to `cwd`. It is part of every key, as pipelines can share a work folder.
    `other_types` are the node types that a host application has, whether or not this pipeline uses them.
    """
    options = engine_options(profile)
    engine = engine_class(profile.file.engine)(options)
    preset = engine.presets({})
    compiled = {name: compile_node(pipeline, name, node) for name, node in pipeline.nodes.items()}
    prerequisites = {name: (*entry.needs, *entry.needs_each) for name, entry in compiled.items()}
    wanted = [
        (name, items)
        for target, items in (split_selector(text, [*pipeline.nodes, *pipeline.includes]) for text in targets)
        for name in pipeline.includes.get(target, [target])
    ]
    order, selected = _sort_nodes(prerequisites, [name for name, _ in wanted], pipeline)
    _check_chunk_count(pipeline, order)
    builder = NodeBuilder(pipeline, profile, options, known, cwd, work, relative_cwd)
    for name in selected:
        builder.add(name, compiled[name])
    final_argv = _compile_finally(pipeline, builder.positions)
    if any(items is not None for _, items in wanted):
        nodes = with_common_outputs(_with_wanted_chunks(builder.nodes, wanted), cwd)
    else:
        nodes = with_common_outputs(_with_deletions(builder.nodes, prerequisites, final_argv), cwd)
    ceiling, plain = profile.file.ceiling or Ceiling(), resources_for(profile.file.levels, "none", "none", "none")
    notify = _notify(profile, engine, builder.warnings)
    plan = Plan(
        name=pipeline.name or (Path(file).stem if file else "pipeline"),
        file=file,
        cwd=cwd,
        engine=profile.file.engine,
        options=options,
        python=options.get("python") or sys.executable,
        nodes=_with_presets(nodes, engine.presets),
        follow_up=replace(plain, queue=plain.queue or preset.queue, time_s=plain.time_s or preset.time_s),
        ceiling_memory_mb=ceiling.memory,
        ceiling_time_s=ceiling.time,
        final_argv=final_argv,
        levels={
            "cpu": {level: resources_for(profile.file.levels, level, "none", "none").slots[1] for level in LEVELS},
            "ram": {level: resources_for(profile.file.levels, "none", level, "none").memory_mb for level in LEVELS},
        },
        metadata=pipeline.metadata,
        secret_variables=engine.secret_variables,
        params=pipeline.params,
        input_files=builder.inputs.files(),
        queue_rules=queue_rules(profile),
        python_path=None if options.get("python") else added_python_path(),
        pickles={digest: data for name in selected for digest, data in compiled[name].compiler.pickles.items()},
        includes=pipeline.includes,
        warnings=[*pipeline.warnings, *builder.warnings, *_misspelt_types(pipeline, profile, other_types)],
        notify=notify,
    )
    if not _is_for_cluster(profile):
        return plan  # On one machine, the whole run is what a bundle is on a cluster.
    if profile.file.bundle:
        return _with_bundles(plan, profile.file.bundle)
    if any(node.bundle and "bundle" in node.model_fields_set for node in pipeline.nodes.values()):
        remedy = "Turn them on with --bundle, `bundle` in the profile, or `submit(bundle=True)`."
        return replace(plan, warnings=[*plan.warnings, f"a node's `bundle: true` only allows bundles. {remedy}"])
    return plan


def _misspelt_types(pipeline: ValidPipeline, profile: Profile, other_types: Collection[str]) -> Iterator[str]:
    """Warn of keys in `node_types` that look meant for these nodes. Others may be for another pipeline."""
    if not (given := profile.file.node_types):
        return
    from difflib import get_close_matches

    known = {node.type for node in pipeline.nodes.values() if node.type}.union(other_types)
    without_entry = sorted(known - given.keys())
    for name in (name for name in given if name not in known):
        is_near = get_close_matches(name.lower(), [other.lower() for other in without_entry], n=1, cutoff=0.8)
        # Applications write their types in CamelCase.
        if is_near or (other_types and name[0].isupper()):
            place = f"{profile.document.name}: node_types.{name}"
            yield f"{place}: no node has this type, so it has no effect. {suggest(name, without_entry)}"


def _with_bundles(plan: Plan, settings: BundleSettings) -> Plan:
    """Add the kinds of bundle, each within the limits of the profile's queue that suits it best."""
    limits = Resources((1, settings.slots), memory_mb=settings.memory, time_s=settings.time)
    plan = replace(plan, bundles=choose_kinds(plan.nodes, limits, settings.gpus, settings.max_jobs))
    kinds = []
    for index, kind in enumerate(plan.bundles):
        routes = plan.routes(plan.bundle_node(index), kind.smallest)
        kinds.append(largest(kind.on_route(route, plan.queue_rules) for route in routes))
    plan = replace(plan, bundles=kinds)
    if all(plan.bundle_for(node) is None for node in plan.requests()):
        return replace(plan, warnings=[*plan.warnings, "no task fits a bundle, so none is used"])
    return plan


def _is_for_cluster(profile: Profile) -> bool:
    return "follow_up" in engine_class(profile.file.engine).Options.__dataclass_fields__


def _with_wanted_chunks(nodes: list[PlannedNode], targets: Sequence[tuple[str, str | None]]) -> list[PlannedNode]:
    """Mark the chunks that `--to NODE@ITEMS` needs. A node that is needed as a whole gets no mark."""
    wanted: dict[str, set[int] | None] = {node.name: set() for node in nodes}

    def add(name: str, chunks: Iterable[int] | None) -> None:
        before = wanted[name]
        wanted[name] = None if before is None or chunks is None else before.union(chunks)

    by_name = {node.name: node for node in nodes}
    for name, items in targets:
        add(name, None if items is None else select(name, by_name[name].chunks, items, "--to"))
    for node in reversed(nodes):
        chunks, own = node.chunks, wanted[node.name]
        for other in node.needs:
            add(nodes[other].name, None)
        for name in (nodes[other].name for other in node.needs_each):
            is_known = own is not None and by_name[name].chunks
            add(name, {p for chunk in own or () for p in chunks.partners(name, chunk)} if chunks and is_known else None)
    return [node if (own := wanted[node.name]) is None else replace(node, wanted=format_ranges(own)) for node in nodes]


def _with_presets(nodes: list[PlannedNode], presets: Callable[[Mapping[str, Any]], Presets]) -> list[PlannedNode]:
    """Give each node the queue, QOS and time that a directive or one of the user's variables chooses for it."""
    common = presets({})

    def with_presets(node: PlannedNode) -> PlannedNode:
        preset = presets(node.options) if node.options else common
        if not (preset.queue or preset.qos or preset.time_s):
            return node
        resources = replace(node.resources, queue=node.resources.queue or preset.queue)
        qos = {"qos": preset.qos} if preset.qos and not node.options.get("qos") else {}
        return replace(node, resources=resources, options={**node.options, **qos}, preset_time_s=preset.time_s)

    return list(map(with_presets, nodes))


def _with_deletions(
    nodes: list[PlannedNode], prerequisites: Mapping[str, Iterable[str]], final_argv: list[Template] | None
) -> list[PlannedNode]:
    """Let a temporary node's files be deleted, unless it has no dependent, or `--to` or `finally` needs them later."""
    if not any(node.temporary for node in nodes):
        return nodes
    planned = {node.name for node in nodes}
    deletable = {other for name in planned for other in prerequisites[name]}
    deletable -= {other for name in prerequisites.keys() - planned for other in prerequisites[name]}
    deletable -= set(nodes_named(placeholders_in(final_argv or ())))
    return [replace(node, deletes_files=node.temporary and node.name in deletable) for node in nodes]


def _sort_nodes(
    prerequisites: Mapping[str, Iterable[str]], targets: Sequence[str], pipeline: ValidPipeline
) -> tuple[list[str], list[str]]:
    """Sort the nodes topologically, and otherwise as written. Return all of them, and those that `targets` need."""
    written = {name: position for position, name in enumerate(prerequisites)}
    # Most files are already in order. Using networkx for them would add 20 to 30% to the CPU time of `submit plan`,
    # for three nodes as for 10,000.
    if not targets and all(written[other] < written[name] for name in written for other in prerequisites[name]):
        return list(written), list(written)
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(prerequisites)
    graph.add_edges_from((other, name) for name, others in prerequisites.items() for other in others)
    try:
        order = list(nx.lexicographical_topological_sort(graph, key=written.__getitem__))
    except nx.NetworkXUnfeasible:
        cycle = [edge[0] for edge in nx.find_cycle(graph)]
        cause = f"the nodes form a cycle: {' -> '.join([*cycle, cycle[0]])}"
        scope, place = pipeline.locate(["nodes", cycle[0]])
        raise scope.document.error(place, cause, "Remove one of these dependencies.") from None
    wanted = set(targets)
    for target in targets:
        if target not in graph:
            raise InputError(
                f"unknown node {target!r}", suggest(target, written), file=pipeline.document.name, place="--to"
            )
        wanted |= nx.ancestors(graph, target)
    return order, [name for name in order if not targets or name in wanted]


def _check_chunk_count(pipeline: ValidPipeline, order: list[str]) -> None:
    """Refuse too many chunks before any is listed. A list that is read at run time counts as one chunk."""
    counts: dict[str, int] = {}
    for name in order:
        node = pipeline.nodes[name]
        inherited = counts[node.needs_each[0]] if node.needs_each else 1
        factor = counts[node.chunks.each] if node.chunks and node.chunks.each else 1
        counts[name] = factor * node.chunks.total if node.chunks else inherited
    if (total := sum(counts.values())) > MAX_CHUNKS:
        cause = f"{total:,} chunks in all are over the limit of {MAX_CHUNKS:,}"
        raise pipeline.document.error(["nodes"], cause, "Use larger blocks, or split the pipeline.")


def _compile_finally(pipeline: ValidPipeline, planned: dict[str, int]) -> list[Template] | None:
    if pipeline.final_command is None:
        return None
    compiler = Compiler(pipeline, ["finally"])
    argv = compiler.command(pipeline.final_command, [])
    refuse_task_placeholders(compiler, [])
    for name in set(compiler.used_nodes) - set(planned):
        raise compiler.error([], f"it uses the node {name!r}, which --to leaves out", f"Add --to {name}.")
    return argv


def shortcomings(plan: Plan) -> list[str]:
    """Return a warning for each thing that the plan asks for and its engine cannot do, or that looks unmeant."""
    engine = engine_class(plan.engine)(plan.options)
    nodes: dict[str, list[str]] = {}
    for node in plan.nodes:
        try:
            for shortcoming in engine.shortcomings(node):
                nodes.setdefault(shortcoming, []).append(node.name)
        except InputError as error:
            raise InputError(error.cause, error.remedy, file=plan.file or "", place=f"nodes.{node.name}") from None
    unexpanded = {
        name: None
        for node in plan.nodes
        for name, value in node.program.env.items()
        if not name.endswith("PATH") and re.match(rf"(~|\$(?!\{{?{name}\b)\{{?\w+\}}?)/", str(value and value[0]))
    }
    return [
        *plan.warnings,
        *(f"the {plan.engine} engine {what}: {some_of(names)}" for what, names in nodes.items()),
    ] + [
        f"`env` gives {name} its `~` or `$` as text. To have it expanded, write `export {name}=...` in `setup`."
        for name in unexpanded
    ]

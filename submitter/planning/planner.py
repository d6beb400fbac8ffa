"""Builds the plan: puts the nodes in order, and works out the chunks, resources and key of each."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import InputError
from ..interpreter import added_python_path
from ..names import some_of, suggest
from ..registry import engine_class, node_option_names
from ..spec.documents import Document
from ..spec.fields import LEVELS, ResourceRequest
from ..spec.model import ChunkRule, Node
from ..spec.profile import Ceiling, CommonOptions, Levels, Profile, built_in_levels
from ..spec.reader import ValidPipeline
from ..spec.text import MAX_CHUNKS
from ..spec.validation import validate, validate_options
from .compiler import Compiler
from .file_rules import check_publish, with_common_outputs
from .inputs import InputLister, KnownFiles, Stamp
from .paths import matcher
from .plan import InputFile, Plan, PlannedNode, ancestors, digest
from .program import Chunks, Program, Template, chunk_values, nodes_named
from .queues import FOLLOW_UP_NODE_OPTIONS, Limits, QueueRules
from .resources import Resources
from .role_shares import with_role_resources

if TYPE_CHECKING:
    from ..engine.base import Presets

_PLAN_FIELDS = {"memory": "memory_mb", "time": "time_s", "min_host_memory": "min_host_memory_mb"}


class _Compiled(NamedTuple):
    compiler: Compiler
    program: Program
    source: Template | None
    needs: list[str]
    needs_each: list[str]


def engine_options(profile: Profile) -> dict[str, Any]:
    """Validate the profile's options for its engine, and read the templates that they name."""
    engine = engine_class(profile.file.engine)
    given = dict(profile.file.options or {})
    if "follow_up" in engine.Options.__dataclass_fields__:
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
) -> Plan:
    """Plan a pipeline for a profile. With `targets`, only those nodes and their prerequisites are included.

    `relative_cwd` leads from `work` to `cwd`. It is part of every key, as pipelines can share a work folder.
    """
    options = engine_options(profile)
    engine = engine_class(profile.file.engine)(options)
    preset = engine.presets({})
    compiled = {name: _compile(pipeline, name, node) for name, node in pipeline.nodes.items()}
    prerequisites = {name: (*entry.needs, *entry.needs_each) for name, entry in compiled.items()}
    order, selected = _sort_nodes(prerequisites, targets, pipeline.document)
    _check_chunk_count(pipeline, order)
    builder = _NodeBuilder(pipeline, profile, known, cwd, work, relative_cwd)
    for name in selected:
        builder.add(name, compiled[name])
    final_argv = _compile_finally(pipeline, builder.positions)
    nodes = with_common_outputs(_with_deletions(builder.nodes, prerequisites, final_argv), cwd)
    ceiling, plain = profile.file.ceiling or Ceiling(), resources_for(profile.file.levels, "none", "none", "none")
    return Plan(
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
        params={name: pipeline.params[name] for node in nodes for name in node.params},
        input_files=builder.input_files(),
        queue_rules=queue_rules(profile),
        python_path=None if options.get("python") else added_python_path(),
    )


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
    deletable -= set(nodes_named(part[0] for word in final_argv or () for part in word if not isinstance(part, str)))
    return [replace(node, deletes_files=node.temporary and node.name in deletable) for node in nodes]


def resources_for(levels: Levels | None, cpu: str, ram: str, gpu: str, own: ResourceRequest | None = None) -> Resources:
    """Return the resources for three levels. A node's `own` resources override them."""
    overrides = own.specified() if own else {}
    merged = (levels or built_in_levels()).merged(cpu, ram, gpu) | overrides
    merged.pop("hosts", None)
    fields: dict[str, Any] = {
        _PLAN_FIELDS.get(key, key): tuple(sorted(set(value))) if isinstance(value, list) else value
        for key, value in merged.items()
    }
    return Resources(**fields, outright=tuple(overrides))


def _sort_nodes(
    prerequisites: Mapping[str, Iterable[str]], targets: Sequence[str], document: Document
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
        raise document.error(["nodes", cycle[0]], cause, "Remove one of these dependencies.") from None
    wanted = set(targets)
    for target in targets:
        if target not in graph:
            raise InputError(f"unknown node {target!r}", suggest(target, written), file=document.name, place="--to")
        wanted |= nx.ancestors(graph, target)
    return order, [name for name in order if not targets or name in wanted]


def _check_chunk_count(pipeline: ValidPipeline, order: list[str]) -> None:
    """Refuse too many chunks before any is listed. A list that is read at run time counts as one chunk."""
    counts: dict[str, int] = {}
    for name in order:
        node = pipeline.nodes[name]
        inherited = counts[node.needs_each[0]] if node.needs_each else 1
        counts[name] = node.chunks.total if node.chunks else inherited
    if (total := sum(counts.values())) > MAX_CHUNKS:
        cause = f"{total:,} chunks in all are over the limit of {MAX_CHUNKS:,}"
        raise pipeline.document.error(["nodes"], cause, "Use larger blocks, or split the pipeline.")


def _compile(pipeline: ValidPipeline, name: str, node: Node) -> _Compiled:
    compiler = Compiler(pipeline, ["nodes", name])
    source = None
    if node.chunks and node.chunks.source is not None:
        source = compiler.template(node.chunks.source, ["chunks", "from"])
        _check_placeholders(compiler, ["chunks", "from"])
    program = compiler.program(node)
    needs = dict.fromkeys([*node.needs, *(other for other in compiler.used_nodes if other not in node.needs_each)])
    return _Compiled(compiler, program, source, list(needs), list(dict.fromkeys(node.needs_each)))


def _check_placeholders(compiler: Compiler, place: list[str]) -> None:
    """Refuse placeholders that only a task has values for."""
    for name in compiler.placeholders:
        if not name.startswith("nodes."):
            raise compiler.error(place, f"{{{{ {name} }}}} has no value here", "Use parameters and {{ nodes.X.out }}.")


def _compile_finally(pipeline: ValidPipeline, planned: dict[str, int]) -> list[Template] | None:
    if pipeline.final_command is None:
        return None
    compiler = Compiler(pipeline, ["finally"])
    argv = compiler.command(pipeline.final_command, [])
    _check_placeholders(compiler, [])
    for name in set(compiler.used_nodes) - set(planned):
        raise compiler.error([], f"it uses the node {name!r}, which --to leaves out", f"Add --to {name}.")
    return argv


class _NodeBuilder:
    """Builds the planned nodes. Each must be added after its prerequisites."""

    def __init__(
        self, pipeline: ValidPipeline, profile: Profile, known: KnownFiles, cwd: str, work: str, relative_cwd: str
    ) -> None:
        self._pipeline, self._profile, self._known = pipeline, profile, known
        self._cwd, self._work = cwd, work
        self._lister = InputLister(cwd, work, known)
        self._relative_cwd = relative_cwd
        self._resolved: dict[Any, Resources] = {}
        self.nodes: list[PlannedNode] = []
        self.positions: dict[str, int] = {}

    def add(self, name: str, compiled: _Compiled) -> None:
        node, compiler, program = self._pipeline.nodes[name], compiled.compiler, compiled.program
        needs = [self.positions[other] for other in compiled.needs]
        needs_each = [self.positions[other] for other in compiled.needs_each]
        chunks = self._chunks(node.chunks, [self.nodes[position] for position in needs_each], compiler)
        if chunks and chunks.items is None and "chunk.item" in compiler.placeholders:
            cause = "it uses {{ chunk.item }}, but has no items"
            raise compiler.error([], cause, "Give chunks items, frames or from.")
        inputs, shared_inputs, input_stamps = self._inputs(name, compiled, chunks, [*needs, *needs_each])
        definition = [name, self._relative_cwd, program.argv, program.env, program.stage_args, compiler.stage_version]
        definition += [role[:4] for role in program.roles]
        prerequisite_keys = [sorted(self.nodes[position].key for position in group) for group in (needs, needs_each)]
        self.positions[name] = len(self.nodes)
        planned = PlannedNode(
            name=name,
            key=digest([definition, shared_inputs, prerequisite_keys]),
            program=program,
            needs=needs,
            needs_each=needs_each,
            chunks=chunks,
            resources=self._resources(node),
            source=compiled.source,
            has_own_chunks=node.chunks is not None or not needs_each,
            input_stamps=input_stamps,
            pack=node.pack if isinstance(node.pack, int) else 0,
            retries=node.retries,
            reuse=node.reuse,
            max_parallel=node.max_parallel,
            priority=node.priority,
            options=self._options(name, node.options) if node.options else {},
            inputs=inputs,
            params=sorted(compiler.params),
            temporary=node.temporary,
        )
        if node.publish:
            check_publish(planned, compiler, list(node.publish), self._cwd, self._work)
        if node.roles:
            requests = [self._resources(entry.as_node(node)) for entry in node.roles.values()]
            planned = with_role_resources(planned, requests, (node.resources and node.resources.hosts) or 1)
        self.nodes.append(planned)

    def _chunks(self, rule: ChunkRule | None, partners: list[PlannedNode], compiler: Compiler) -> Chunks | None:
        """Return a node's chunks, or None if they are read at run time. `partners` are its `needs_each` nodes."""
        if rule is None:
            chunks = partners[0].chunks if partners else Chunks(1)
        elif rule.source is not None:
            chunks = None
        elif rule.size is not None or rule.count is not None:
            chunks = Chunks(rule.total, rule.size, rule.block or 1)
        else:
            chunks = Chunks.of_items(rule.items or rule.frames or [])
        for partner in partners:
            if chunks and partner.chunks and partner.chunks.total != chunks.total:
                cause = f"this node has {chunks.total} chunks, but {partner.name!r} has {partner.chunks.total}"
                raise compiler.error(["needs_each"], cause, "Make the counts equal, or use 'needs'.")
        return chunks

    def _resources(self, node: Node) -> Resources:
        own = node.resources
        if for_type := self._profile.file.node_types.get(node.type or ""):
            own = for_type.model_copy(update=own.specified() if own else {})
        request = (node.cpu, node.ram, node.gpu, own and repr(own.specified()))
        if request not in self._resolved:
            self._resolved[request] = resources_for(self._profile.file.levels, node.cpu, node.ram, node.gpu, own)
        return self._resolved[request]

    def _options(self, name: str, options: dict[str, Any]) -> dict[str, Any]:
        # A pipeline runs unchanged at any site, so options that only other engines know are left out.
        engine = engine_class(self._profile.file.engine)
        other_engines = node_option_names() - engine.NodeOptions.__dataclass_fields__.keys()
        own = {key: value for key, value in options.items() if key not in other_engines}
        return validate_options(engine.NodeOptions, own, self._pipeline.document, ["nodes", name, "options"])

    def _inputs(
        self, name: str, compiled: _Compiled, chunks: Chunks | None, prerequisites: list[int]
    ) -> tuple[list[Template], list[Stamp], list[str]]:
        """Return the inputs, the stamps of those that all chunks share, and a digest of each chunk's own."""
        node = self._pipeline.nodes[name]
        if not node.inputs:
            return [], [], []
        compiler = Compiler(self._pipeline, ["nodes", name])
        templates = [template for template in compiler.paths(node.inputs, ["inputs"], node) if any(template)]
        compiled.compiler.params |= compiler.params
        own = [template for template in templates if not all(isinstance(part, str) for part in template)]
        is_made_upstream = self._made_upstream(compiled.program, prerequisites)

        def stamps(template: Template, values: Mapping[str, str]) -> list[Stamp]:
            files = self._lister.of(template, values)
            return [(file.path, file.size, file.first_mtime_ns) for file in files if not is_made_upstream(file.path)]

        try:
            shared = [stamp for template in templates if template not in own for stamp in stamps(template, {})]
            if own and chunks is None:
                raise KeyError(min(compiler.placeholders))
            values = (chunk_values(chunks, index) for index in range(chunks.total)) if own and chunks else ()
            return templates, shared, [digest([stamps(template, chunk) for template in own]) for chunk in values]
        except KeyError as error:
            cause = f"{{{{ {error.args[0]} }}}} is not known before the run starts"
            remedy = "Inputs are made outside the pipeline. Use 'needs' for the rest."
        except OSError as error:
            cause = f"cannot read the input {error.filename!r}: {error.strerror}"
            remedy = "Correct the path, which starts from the pipeline file's folder."
        raise compiler.error(["inputs"], cause, remedy)

    def _made_upstream(self, program: Program, prerequisites: list[int]) -> Callable[[str], bool]:
        """Make a test for the files in an input folder that are outputs of this node, or of one that it needs."""

        @cache
        def declared() -> re.Pattern[str]:
            programs = [program, *(self.nodes[other].program for other in ancestors(self.nodes, prerequisites))]
            return matcher((output for other in programs for output in other.outputs), self._cwd)

        return lambda path: self._known.was_created_by_a_task(path) and bool(declared().match(self._absolute(path)))

    def input_files(self) -> dict[str, list[InputFile]]:
        """The files of all inputs, with those marked that the run itself may write."""
        if not self._lister.files:
            return {}
        targets = [output for node in self.nodes for output in node.program.outputs]
        targets += [destination for node in self.nodes for destination, _ in node.program.publish]
        declared = matcher(targets, self._cwd)

        def marked(file: InputFile) -> InputFile:
            is_written = self._known.appeared_during_a_run(file.path) or declared.match(self._absolute(file.path))
            return file._replace(is_written=True) if is_written else file

        return {name: list(map(marked, files)) for name, files in self._lister.files.items()}

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, path))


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
    return [f"the {plan.engine} engine {what}: {some_of(names)}" for what, names in nodes.items()] + [
        f"`env` gives {name} its `~` or `$` as text. To have it expanded, write `export {name}=...` in `setup`."
        for name in unexpanded
    ]

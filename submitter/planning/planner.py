"""Builds the plan."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..names import some_of
from ..registry import engine_class, node_option_names
from ..spec.fields import LEVELS
from ..spec.model import ChunkRule, Node
from ..spec.profile import Ceiling, Profile
from ..spec.reader import ValidPipeline
from ..spec.validation import validate_options
from .compiler import Compiler
from .inputs import InputStamps, Stamp
from .levels import resolve
from .plan import Plan, PlannedNode, Resources, digest
from .program import Chunks, Program, Template, chunk_values, render
from .role_shares import combined, share_per_host
from .sorting import sort_nodes


class _Compiled(NamedTuple):
    compiler: Compiler
    program: Program
    source: Template | None
    needs: list[str]
    needs_each: list[str]


def engine_options(profile: Profile) -> dict[str, Any]:
    engine = engine_class(profile.file.engine)
    options = validate_options(engine.Options, profile.file.options or {}, profile.document, ["options"])
    if options.get("templates"):
        from .job_templates import read_overrides

        options["templates"] = read_overrides(options["templates"], engine.template_package, profile.document)
    return options


def make_plan(
    pipeline: ValidPipeline, profile: Profile, *, file: str | None, cwd: str, work: str, targets: Sequence[str] = ()
) -> Plan:
    options = engine_options(profile)
    compiled = {name: _compile(pipeline, name, node) for name, node in pipeline.nodes.items()}
    prerequisites = {name: (*entry.needs, *entry.needs_each) for name, entry in compiled.items()}
    builder = _NodeBuilder(pipeline, profile, cwd, work)
    for name in sort_nodes(prerequisites, targets, pipeline.document):
        builder.add(name, compiled[name])
    ceiling = profile.file.ceiling or Ceiling()
    return Plan(
        name=pipeline.name or (Path(file).stem if file else "pipeline"),
        file=file,
        cwd=cwd,
        engine=profile.file.engine,
        options=options,
        python=options.get("python") or sys.executable,
        nodes=builder.nodes,
        follow_up=resolve(profile.file.levels, "none", "none", "none"),
        ceiling_memory_mb=ceiling.memory,
        ceiling_time_s=ceiling.time,
        final_argv=_compile_finally(pipeline, builder.positions),
        levels={
            "cpu": {level: resolve(profile.file.levels, level, "none", "none").slots[1] for level in LEVELS},
            "ram": {level: resolve(profile.file.levels, "none", level, "none").memory_mb for level in LEVELS},
        },
        metadata=pipeline.metadata,
        secret_variables=engine_class(profile.file.engine).secret_variables,
    )


def _compile(pipeline: ValidPipeline, name: str, node: Node) -> _Compiled:
    compiler = Compiler(pipeline, ["nodes", name])
    source = None
    if node.chunks and node.chunks.source is not None:
        source = compiler.template(node.chunks.source, ["chunks", "from"])
        _allow_only_folders(compiler, ["chunks", "from"])
    program = compiler.program(node)
    needs = dict.fromkeys([*node.needs, *(other for other in compiler.used_nodes if other not in node.needs_each)])
    return _Compiled(compiler, program, source, list(needs), list(dict.fromkeys(node.needs_each)))


def _allow_only_folders(compiler: Compiler, place: list[str]) -> None:
    for name in compiler.placeholders:
        if not name.startswith("nodes."):
            raise compiler.error(place, f"{{{{ {name} }}}} has no value here", "Use parameters and {{ nodes.X.out }}.")


def _compile_finally(pipeline: ValidPipeline, planned: dict[str, int]) -> list[Template] | None:
    if pipeline.final_command is None:
        return None
    compiler = Compiler(pipeline, ["finally"])
    argv = compiler.command(pipeline.final_command, [])
    _allow_only_folders(compiler, [])
    for name in set(compiler.used_nodes) - set(planned):
        raise compiler.error([], f"it uses the node {name!r}, which --to leaves out", f"Add --to {name}.")
    return argv


class _NodeBuilder:
    def __init__(self, pipeline: ValidPipeline, profile: Profile, cwd: str, work: str) -> None:
        self._pipeline, self._profile = pipeline, profile
        self._stamps = InputStamps(cwd, work)
        # Pipelines in different folders can share a work folder; a project can move with its own.
        self._home = os.path.relpath(cwd, work)
        self._resolved: dict[Any, Resources] = {}
        self.nodes: list[PlannedNode] = []
        self.positions: dict[str, int] = {}

    def add(self, name: str, compiled: _Compiled) -> None:
        node = self._pipeline.nodes[name]
        needs = [self.positions[other] for other in compiled.needs]
        needs_each = [self.positions[other] for other in compiled.needs_each]
        chunks = self._chunks(node.chunks, [self.nodes[position] for position in needs_each], compiled.compiler)
        if chunks and chunks.items is None and "chunk.item" in compiled.compiler.placeholders:
            raise compiled.compiler.error(
                [], "it uses {{ chunk.item }}, but has no items", "Give chunks items, frames or from."
            )
        shared_inputs, input_stamps = self._inputs(name, node, chunks)
        program = compiled.program
        definition = [name, self._home, program.argv, program.env, program.stage_args, compiled.compiler.stage_version]
        definition += [role[:4] for role in program.roles]
        prerequisite_keys = [sorted(self.nodes[position].key for position in group) for group in (needs, needs_each)]
        self.positions[name] = len(self.nodes)
        self.nodes.append(
            PlannedNode(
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
            )
        )
        if node.roles:
            self.nodes[-1] = self._with_roles(self.nodes[-1], node)

    def _with_roles(self, planned: PlannedNode, node: Node) -> PlannedNode:
        each = [self._resources(entry.under(node)) for entry in node.roles.values()]
        roles = [
            role._replace(slots=asked.slots[0], gpus=asked.gpus[0], memory_mb=asked.memory_mb or 0)
            for role, asked in zip(planned.program.roles, each, strict=True)
        ]
        hosts = (node.resources and node.resources.hosts) or 1
        planned = replace(planned, program=planned.program._replace(roles=roles), resources=combined(each, hosts))
        return share_per_host(planned, hosts)

    def _chunks(self, rule: ChunkRule | None, partners: list[PlannedNode], compiler: Compiler) -> Chunks | None:
        if rule is None:
            chunks = partners[0].chunks if partners else Chunks(1)
        elif rule.source is not None:
            chunks = None
        elif rule.size is not None and rule.block is not None:
            chunks = Chunks(-(-rule.size // rule.block), rule.size, rule.block)
        elif rule.count is not None:
            chunks = Chunks(rule.count)
        else:
            chunks = Chunks.of_items(rule.items or rule.frames or [])
        for partner in partners:
            if chunks and partner.chunks and partner.chunks.total != chunks.total:
                cause = f"this node has {chunks.total} chunks, but {partner.name!r} has {partner.chunks.total}"
                raise compiler.error("needs_each", cause, "Make the counts equal, or use 'needs'.")
        return chunks

    def _resources(self, node: Node) -> Resources:
        own = node.resources
        if typed := self._profile.file.node_types.get(node.type or ""):
            own = typed.model_copy(update=own.given() if own else {})
        request = (node.cpu, node.ram, node.gpu, own and repr(own.given()))
        if request not in self._resolved:
            self._resolved[request] = resolve(self._profile.file.levels, node.cpu, node.ram, node.gpu, own)
        return self._resolved[request]

    def _options(self, name: str, options: dict[str, Any]) -> dict[str, Any]:
        # A pipeline runs unchanged at any site, so options that only other engines know are left out.
        engine = engine_class(self._profile.file.engine)
        foreign = node_option_names() - engine.NodeOptions.__dataclass_fields__.keys()
        own = {key: value for key, value in options.items() if key not in foreign}
        return validate_options(engine.NodeOptions, own, self._pipeline.document, ["nodes", name, "options"])

    def _inputs(self, name: str, node: Node, chunks: Chunks | None) -> tuple[list[Stamp], list[str]]:
        """Stamps of the inputs that all chunks share, and a digest for each chunk of its own."""
        if not node.inputs:
            return [], []
        compiler = Compiler(self._pipeline, ["nodes", name])
        templates = [template for text in node.inputs for template in compiler.words(text, "inputs")]
        own = [template for template in templates if not all(isinstance(part, str) for part in template)]
        try:
            paths = [render(template, {}) for template in templates if template not in own]
            shared = [stamp for path in paths if path for stamp in self._stamps.of(path)]
            if own and chunks is None:
                raise KeyError(min(compiler.placeholders))
            values = (chunk_values(chunks, index) for index in range(chunks.total)) if own and chunks else ()
            return shared, [digest([self._stamps.of(render(path, chunk)) for path in own]) for chunk in values]
        except KeyError as error:
            cause = f"{{{{ {error.args[0]} }}}} is not known at planning"
            raise compiler.error(
                "inputs", cause, "Inputs are made outside the pipeline. Use 'needs' for the rest."
            ) from None
        except OSError as error:
            remedy = "Correct the path, which starts from the pipeline file's folder."
            raise compiler.error(
                "inputs", f"cannot read the input {error.filename!r}: {error.strerror}", remedy
            ) from None


def shortcomings(plan: Plan) -> list[str]:
    """What the plan asks of its engine that the engine cannot do."""
    engine = engine_class(plan.engine)(plan.options)
    nodes: dict[str, list[str]] = {}
    for node in plan.nodes:
        try:
            for shortcoming in engine.shortcomings(node):
                nodes.setdefault(shortcoming, []).append(node.name)
        except InputError as error:
            raise InputError(error.cause, error.remedy, file=plan.file or "", place=f"nodes.{node.name}") from None
    return [f"the {plan.engine} engine {what}: {some_of(names)}" for what, names in nodes.items()]

"""Builds one planned node at a time: its links, chunks, resources, inputs and key."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ..errors import InputError
from ..registry import engine_class, node_option_names
from ..spec.chunk_rules import ChunkRule, Frames
from ..spec.fields import ResourceRequest, as_list, as_text
from ..spec.model import Node
from ..spec.placeholders import map_strings
from ..spec.profile import Levels, Profile, built_in_levels
from ..spec.reader import ValidPipeline
from ..spec.units import format_time
from ..spec.validation import validate_options
from ..spec.values import PerItem, Place
from . import paths
from .chunks import FROM_FOLDER, Chunks, chunk_values
from .compiler import BATCH_PLACEHOLDERS, Compiler, as_written
from .file_rules import check_publish
from .inputs import InputLister, KnownFiles, Stamp, written_paths
from .items import ItemRule, describe_value, first_leaving_folder, make_chunks
from .plan import PlannedNode, ancestors, digest
from .program import OUTS, OUTS_FILE, PARTNER, Batch, Checkpoint, Program, Template, placeholders_in
from .resources import Resources, plan_fields
from .role_shares import with_mpi_resources, with_role_resources

DEFAULT_CHECKPOINT_BEFORE_S = 120
MAX_CHECKED_ARGUMENTS = 1000
_OF_ONE_CHUNK = ("chunk.item", "chunk.index", "chunk.start", "chunk.stop", "chunk.out", "item.frame")


class Compiled(NamedTuple):
    compiler: Compiler
    program: Program
    source: Template | None
    """The file of `from` or `table`."""
    source_nodes: list[str]
    """The nodes that only the name of a table's file mentions."""
    needs: list[str]
    needs_each: list[str]
    needs_together: list[list[str]]


def compile_node(pipeline: ValidPipeline, name: str, node: Node) -> Compiled:
    compiler, rule, source, source_nodes = Compiler(pipeline, ["nodes", name]), node.chunks, None, []
    if rule and (rule.source is not None or isinstance(rule.table, str)):
        reader = compiler if rule.source is not None else Compiler(pipeline, ["nodes", name])
        key = ["chunks", "table" if rule.source is None else "from"]
        source = reader.template(str(rule.table if rule.source is None else rule.source), key)
        refuse_task_placeholders(reader, key)
        compiler.params |= reader.params
        source_nodes = reader.used_nodes
    program, linked = compiler.program(node), node.linked_nodes
    # A node whose one chunk is named is linked by chunk, if only through other nodes.
    linked += [name.removeprefix(PARTNER) for name in program.uses if name.startswith(PARTNER)]
    source_nodes = [other for other in source_nodes if other not in compiler.used_nodes]
    named = [*node.needs, *(other for other in compiler.used_nodes if other not in linked), *source_nodes]
    groups = [pipeline.includes.get(other, [other]) for other in named]
    needs = list(dict.fromkeys(other for group in groups for other in group))
    together = groups if any(group[1:] for group in groups) else []
    return Compiled(compiler, program, source, source_nodes, needs, list(dict.fromkeys(linked)), together)


def refuse_task_placeholders(compiler: Compiler, place: Place) -> None:
    """Refuse placeholders that only a task has values for."""
    for name in compiler.placeholders:
        if not name.startswith("nodes."):
            raise compiler.error(
                place, f"{as_written(name)} has no value here", "Use parameters and {{ nodes.X.out }}."
            )


def resources_for(levels: Levels | None, cpu: str, ram: str, gpu: str, own: ResourceRequest | None = None) -> Resources:
    """Return the resources for three levels. A node's `own` resources override them, unless they vary by item."""
    overrides = {key: value for key, value in own.specified().items() if not isinstance(value, PerItem)} if own else {}
    merged = (levels or built_in_levels()).merged(cpu, ram, gpu) | overrides
    merged.pop("hosts", None)
    return Resources(**plan_fields(merged), outright=tuple(overrides))


@contextmanager
def _errors_at(compiler: Compiler, key: Place) -> Iterator[None]:
    """Give an error that names no file the place of this key."""
    try:
        yield
    except InputError as error:
        if error.file:
            raise
        raise compiler.error(key, ": ".join(filter(None, [error.place, error.cause])), error.remedy) from None


class NodeBuilder:
    """Builds the planned nodes. Each must be added after its prerequisites."""

    def __init__(
        self,
        pipeline: ValidPipeline,
        profile: Profile,
        engine_options: Mapping[str, Any],
        known: KnownFiles,
        cwd: str,
        work: str,
        relative_cwd: str,
    ) -> None:
        self._pipeline, self._profile, self._engine_options = pipeline, profile, engine_options
        self._cwd, self._work, self._relative_cwd = cwd, work, relative_cwd
        self._resolved: dict[Any, Resources] = {}
        self.nodes: list[PlannedNode] = []
        self.positions: dict[str, int] = {}
        self.inputs = InputLister(cwd, work, known, self.nodes)
        self.warnings: list[str] = []

    def add(self, name: str, compiled: Compiled) -> None:
        node, compiler = self._pipeline.nodes[name], compiled.compiler
        inputs = self._input_templates(name, compiler) if node.inputs else []
        planned = PlannedNode(
            name=name,
            key="",
            program=compiled.program,
            needs=[self.positions[other] for other in compiled.needs],
            needs_each=[self.positions[other] for other in compiled.needs_each],
            chunks=None,
            resources=self._resources(node),
            has_own_chunks=node.chunks is not None or not node.needs_each,
            # A task that is about to be restarted must not hold up others in its job.
            pack=1 if node.checkpoint else node.pack if isinstance(node.pack, int) else 0,
            retries=node.retries,
            reuse=node.reuse,
            max_parallel=node.max_parallel,
            priority=node.priority,
            options=self._options(compiler, node.options) if node.options else {},
            inputs=inputs,
            temporary=node.temporary,
            needs_together=[[self.positions[other] for other in group] for group in compiled.needs_together],
            is_group=bool(node.chunks and node.chunks.group),
            in_preview_order=node.order == "preview",
            allow_failures=node.allow_failures,
            is_skipped=node.when is False,
        )
        with _errors_at(compiler, ["chunks"]):
            changes = self._chunks(node, planned, compiled)
        # Nothing else has seen it yet, and `replace` would add a third to the time for 10,000 nodes.
        vars(planned).update(changes, params=sorted(compiler.params))
        self._check_placeholders(node, planned, compiler)
        with _errors_at(compiler, ["inputs"]):
            shared_inputs, input_stamps = self.inputs.stamps(planned, planned.chunks) if inputs else ([], [])
        vars(planned).update(key=self._key(node, planned, compiler, shared_inputs), input_stamps=input_stamps)
        if node.publish:
            check_publish(planned, compiler, list(node.publish), self._cwd, self._work)
        self.positions[name] = len(self.nodes)
        self.nodes.append(self._with_processes(node, planned, compiler))

    def _key(self, node: Node, planned: PlannedNode, compiler: Compiler, shared_inputs: list[Stamp]) -> str:
        program = planned.program
        definition = [planned.name, self._relative_cwd, program.argv, program.env, program.stage_args]
        definition += [compiler.stage_version, *([*role[:3], role[3][:_ROLE_KEY_FIELDS]] for role in program.roles)]
        # These are left out where they are not given, so that the keys of earlier releases stay the same.
        later = {
            "folder": program.folder,
            "when": program.when or planned.is_skipped,
            "mpi": node.mpi and node.mpi.ranks,
            "call": program.call and program.call["key"],
        }
        definition += [{key: value} for key, value in later.items() if value]
        needs = [position for position in planned.needs if position not in planned.table_needs]
        prerequisite_keys = [
            sorted(self.nodes[position].key for position in group) for group in (needs, planned.needs_each)
        ]
        return digest([definition, shared_inputs, prerequisite_keys])

    def _chunks(self, node: Node, planned: PlannedNode, compiled: Compiled) -> dict[str, Any]:
        """Return the fields of the planned node that say what its chunks are, or how the run finds out."""
        given, partners = node.chunks, [self.nodes[position] for position in planned.needs_each]
        rule = self._item_rule(node, planned, compiled.compiler)
        if given and given.source is not None:
            if rule:
                make_chunks(rule, None, self._chunks_of, Chunks.of_items([""]))  # refuses the use of fields
            return {"source": compiled.source}
        plain = _plain_chunks(given) if given or not partners else partners[0].chunks
        makers = self._table_makers(planned, compiled) if compiled.source is not None else None
        if rule is None:
            chunks = plain and (plain._replace(links=None, resources=None) if plain.links or plain.resources else plain)
        elif makers is not None:
            return {"source": compiled.source, "rule": rule, "table_needs": makers}
        elif any(self.nodes[self.positions[other]].chunks is None for other in _linked_by(rule)):
            if plain and not rule.each:
                raise InputError("its chunks are fixed, but those that it is made from are not", "Use `each`.")
            return {"rule": rule}
        else:
            table = None if compiled.source is None else self._table_path(compiled)
            chunks = make_chunks(rule, table, self._chunks_of, plain)
        for partner in (self.nodes[self.positions[other]] for other in node.needs_each):
            self._check_pairs(planned.name, chunks, partner, compiled.compiler)
        return {"chunks": chunks}

    def _chunks_of(self, name: str) -> Chunks:
        chunks = self.nodes[self.positions[name]].chunks
        assert chunks
        return chunks

    def _check_pairs(self, name: str, chunks: Chunks | None, partner: PlannedNode, compiler: Compiler) -> None:
        if not chunks or not (theirs := partner.chunks) or (chunks.links or {}).get(partner.name) is not None:
            return
        if theirs.total != chunks.total:
            cause = f"this node has {chunks.total} chunks, but {partner.name!r} has {theirs.total}"
            raise compiler.error(["needs_each"], cause, "Make the counts equal, or use 'needs' or `each`.")
        if chunks.items and theirs.items and chunks.items is not theirs.items:
            pairs = (pair for pair in zip(chunks.items, theirs.items, strict=True) if pair[0] != pair[1])
            if pair := next(pairs, None):
                self.warnings.append(
                    f"`needs_each` pairs chunks by position, so {name}@{pair[0]} waits for {partner.name}@{pair[1]}. "
                    f"To pair them by item, write `chunks: {{each: {partner.name}}}`."
                )

    def _table_path(self, compiled: Compiled) -> str:
        return paths.table_file(compiled.source or (), {}, os.path.join(self._cwd, compiled.program.folder))

    def _table_makers(self, planned: PlannedNode, compiled: Compiled) -> list[int] | None:
        """The prerequisites that are needed only for the table. None if no task writes it, so it is read now."""
        if placeholders_in([compiled.source or ()]):
            return [self.positions[other] for other in compiled.source_nodes]
        path, upstream = self._table_path(compiled), ancestors(self.nodes, planned.needs)
        makers = [other for other in upstream if written_paths([self.nodes[other]], self._cwd).match(path)]
        used = compiled.compiler.used_nodes
        return [other for other in makers if self.nodes[other].name not in used] if makers else None

    def _item_rule(self, node: Node, planned: PlannedNode, compiler: Compiler) -> ItemRule | None:
        """Describe what the node does with fields. None if it neither makes nor uses any."""
        given, program = node.chunks or _NO_RULE, planned.program
        per_item = (
            {k: v.written for k, v in vars(node.resources).items() if isinstance(v, PerItem)} if node.resources else {}
        )
        is_copy = node.chunks is None and bool(node.needs_each)
        copies_rule = is_copy and self.nodes[planned.needs_each[0]].rule is not None
        through = [self.nodes[other].name for other in planned.needs_each[len(node.linked_nodes) :]]
        used = [*compiler.placeholders, *placeholders_in(planned.inputs)]
        if not (given.has_fields or per_item or copies_rule or through or any("item." in name for name in used)):
            return None
        settings = Compiler(self._pipeline, ["nodes", planned.name])
        resources = map_strings(settings.argument, per_item, ["resources"])
        frames: Template | None = [given.frame_ranges.text] if isinstance(given.frame_ranges, Frames) else None
        of_resources = set(settings.placeholders)
        if isinstance(given.frame_ranges, PerItem):
            frames = settings.template(
                ",".join(map(as_text, as_list(given.frame_ranges.written))), ["chunks", "frames"]
            )
        for name in (name for name in settings.placeholders if not name.startswith("item.")):
            key = "resources" if name in of_resources else "chunks"
            raise compiler.error([key], f"{as_written(name)} has no value here", "Use parameters and {{ item.FIELD }}.")
        names = (name.removeprefix(FROM_FOLDER) for name in (*used, *settings.placeholders))
        return ItemRule(
            rows=given.table if isinstance(given.table, dict) else None,
            key=given.key or (),
            each=node.needs_each[0] if is_copy else given.each,
            group=given.group,
            by=given.by or (),
            matrix=given.matrix or {},
            frames=frames,
            through={other: self._way_to(other, node, compiler) for other in through},
            fields=sorted({name.removeprefix("item.") for name in names if name.startswith("item.")}),
            confined=_confined(program, compiler),
            resources=resources,
        )

    def _way_to(self, target: str, node: Node, compiler: Compiler) -> list[str]:
        """Find the chunk-by-chunk links that lead from a node to one that it does not link to itself."""
        ways = {name: [name] for name in node.linked_nodes}
        for other in (other for other in reversed(self.nodes) if other.name in ways):
            for name in (self.nodes[position].name for position in other.needs_each):
                ways.setdefault(name, [*ways[other.name], name])
        if target not in ways:
            cause = f"it uses {as_written(PARTNER + target)}, but waits for no single chunk of {target!r}"
            remedy = f"Write `chunks: {{each: {target}}}`, or use {as_written(OUTS + target)} for all of its folders."
            raise compiler.error([], cause, remedy)
        return ways[target]

    def _check_placeholders(self, node: Node, planned: PlannedNode, compiler: Compiler) -> None:
        """Refuse placeholders that can have no value in this node, and warn of values that look unmeant."""
        chunks, used = planned.chunks, {*compiler.placeholders, *placeholders_in(planned.inputs)}
        if chunks and chunks.items is None and not used.isdisjoint(("chunk.item", f"{FROM_FOLDER}chunk.item")):
            raise compiler.error([], "it uses {{ chunk.item }}, but has no items", "Give chunks items, frames or from.")
        if not chunks and not planned.rule and (own := placeholders_in(planned.inputs)):
            raise _not_known_yet(compiler, own[0])
        if compiler.missing_module and not self._engine_options.get("python") and not self._engine_options.get("setup"):
            remedy = "Put its file beside the pipeline, or install it."
            raise compiler.error(["function"], f"there is no module {compiler.missing_module!r}", remedy)
        for name in sorted(used):
            self._check_placeholder(name, node, planned, compiler)
        for name in compiler.in_paths if chunks and chunks.fields else ():
            if chunks and (chunk := first_leaving_folder(chunks, name)) is not None:
                self.warnings.append(
                    f"in {planned.name}, {describe_value(chunks, name, chunk)} leads a path out of its folder"
                )
        if node.stage and chunks and planned.program.fields:
            for chunk in range(min(chunks.total, MAX_CHECKED_ARGUMENTS)):
                compiler.check_stage_args(node.stage, planned.program.stage_args, chunk_values(chunks, chunk))

    def _check_placeholder(self, name: str, node: Node, planned: PlannedNode, compiler: Compiler) -> None:
        if name in BATCH_PLACEHOLDERS and (not node.batch or name in placeholders_in(planned.program.when)):
            raise compiler.error(
                [], f"{as_written(name)} has a value only in the command of a batch", "Add `batch: N`."
            )
        if not name.startswith((PARTNER, OUTS, OUTS_FILE)):
            return
        other = self.nodes[position := self.positions[name.partition(":")[2]]]
        if "chunk.out" not in other.program.uses:
            remedy = f"Have {other.name} write to {{{{ chunk.out }}}}, or use {{{{ nodes.{other.name}.out }}}}."
            raise compiler.error([], f"it uses {as_written(name)}, but {other.name!r} has no chunk folders", remedy)
        if name.startswith(PARTNER) and node.chunks and node.chunks.group == other.name:
            cause = f"it uses {as_written(name)}, but a group waits for several chunks"
            raise compiler.error([], cause, f"Use {as_written(OUTS + other.name)}.")
        is_on_command_line = name.startswith(OUTS) and not isinstance(node.command, str) and not node.function
        count = other.chunks.total if other.chunks and position not in planned.needs_each else 0
        if is_on_command_line and count * (len(self._work) + 80) > os.sysconf("SC_ARG_MAX"):
            cause = f"the {count:,} folders of {other.name!r} do not fit on a command line"
            raise compiler.error([], cause, f"Use {as_written(OUTS_FILE + other.name)}.")

    def _with_processes(self, node: Node, planned: PlannedNode, compiler: Compiler) -> PlannedNode:
        """Apply the keys that change how the node's processes are started: roles, mpi, batch and checkpoint."""
        if node.roles:
            requests = [self._resources(entry.as_node(node)) for entry in node.roles.values()]
            return with_role_resources(planned, requests, (node.resources and node.resources.hosts) or 1)
        if node.mpi:
            launcher = [word for text in self._engine_options.get("mpi_launcher", ()) for word in shlex.split(text)]
            planned = with_mpi_resources(planned, node.mpi.ranks, node.mpi.hosts, launcher)
        if node.batch:
            planned = replace(planned, program=planned.program._replace(batch=_batch(node.batch, compiler)))
        if rule := node.checkpoint:
            shortest_s = min(filter(None, (one.resources.time_s for one in planned.variants())), default=None)
            if rule.before and shortest_s and rule.before >= shortest_s:
                cause = f"{format_time(rule.before)} before a limit of {format_time(shortest_s)} leaves no time to work"
                raise compiler.error(["checkpoint", "before"], cause, "Lower it, or raise `resources.time`.")
            before_s = rule.before or min(DEFAULT_CHECKPOINT_BEFORE_S, -(-shortest_s // 2) if shortest_s else 1 << 30)
            checkpoint = Checkpoint(rule.signal, before_s, rule.max)
            planned = replace(planned, program=planned.program._replace(checkpoint=checkpoint))
        return planned

    def _resources(self, node: Node) -> Resources:
        own = node.resources
        if for_type := self._profile.file.node_types.get(node.type or ""):
            own = for_type.model_copy(update=own.specified() if own else {})
        request = (node.cpu, node.ram, node.gpu, own and repr(own.specified()))
        if request not in self._resolved:
            self._resolved[request] = resources_for(self._profile.file.levels, node.cpu, node.ram, node.gpu, own)
        return self._resolved[request]

    def _options(self, compiler: Compiler, options: dict[str, Any]) -> dict[str, Any]:
        # A pipeline runs unchanged at any site, so options that only other engines know are left out.
        engine = engine_class(self._profile.file.engine)
        other_engines = node_option_names() - engine.NodeOptions.__dataclass_fields__.keys()
        own = {key: value for key, value in options.items() if key not in other_engines}
        return validate_options(engine.NodeOptions, own, compiler.scope.document, [*compiler.place, "options"])

    def _input_templates(self, name: str, of_node: Compiler) -> list[Template]:
        node, compiler = self._pipeline.nodes[name], Compiler(self._pipeline, ["nodes", name])
        templates = [template for template in compiler.paths(node.inputs, ["inputs"], node) if any(template)]
        of_node.params |= compiler.params
        of_node.in_paths = compiler.in_paths | of_node.in_paths
        for used in sorted(compiler.placeholders):
            if used == "chunk.out" or not used.startswith(("chunk.", "item.")):
                raise _not_known_yet(compiler, used)
        return templates


_NO_RULE = ChunkRule.model_construct()
_ROLE_KEY_FIELDS = Program._fields.index("shortcut") + 1
"""A role's program is in the key with the fields that it had in the first release."""


def _not_known_yet(compiler: Compiler, name: str) -> InputError:
    remedy = "Inputs are made outside the pipeline. Use 'needs' for the rest."
    return compiler.error(["inputs"], f"{as_written(name)} is not known before the run starts", remedy)


def _plain_chunks(rule: ChunkRule | None) -> Chunks | None:
    """The chunks of a rule that gives no fields."""
    if rule is None or rule.has_fields:
        return None if rule else Chunks(1)
    return Chunks(rule.total, rule.size, rule.block or 1) if rule.items is None else Chunks.of_items(rule.items)


def _linked_by(rule: ItemRule) -> list[str]:
    return [*filter(None, [rule.each, rule.group]), *(name for way in rule.through.values() for name in way)]


def _confined(program: Program, compiler: Compiler) -> dict[str, bool]:
    """The item placeholders in paths that a task writes. An output that starts with a field may be anywhere."""
    confined = {name: False for name, is_in_folder in compiler.in_paths.items() if is_in_folder}
    written = [output[1:] for output in program.outputs] + [path for pair in program.publish for path in pair]
    confined |= dict.fromkeys(placeholders_in(written), False)
    confined |= dict.fromkeys(placeholders_in(target[:1] for target, _ in program.publish), True)
    names = {name.removeprefix(FROM_FOLDER): starts for name, starts in confined.items()}
    return {name: starts for name, starts in names.items() if name.startswith(("item.", "chunk.item"))}


def _batch(size: int, compiler: Compiler) -> Batch:
    for name in (name for name in _OF_ONE_CHUNK if name in compiler.work_uses):
        cause = f"one process takes several chunks, so its command cannot use {as_written(name)}"
        remedy = "Use {{ batch.first }} and {{ batch.last }}, or {{ batch.items }}, and declare each chunk's `outputs`."
        raise compiler.error(["batch"], cause, remedy)
    if "chunk.out" in compiler.placeholders:
        raise compiler.error(["batch"], "the chunks of a batch have no folders of their own", "Use {{ out }}.")
    used = (name.replace(OUTS_FILE, OUTS, 1) if name.startswith(OUTS_FILE) else name for name in compiler.work_uses)
    return Batch(size, sorted(name for name in used if name.startswith(("item.", PARTNER, OUTS))))

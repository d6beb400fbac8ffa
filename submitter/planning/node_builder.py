"""Builds one planned node at a time: its links, chunks, resources, inputs and key."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..registry import engine_class, node_option_names
from ..spec.fields import ResourceRequest
from ..spec.model import Node
from ..spec.profile import Levels, Profile, built_in_levels
from ..spec.reader import ValidPipeline
from ..spec.units import format_time
from ..spec.validation import validate_options
from ..spec.values import PerItem, Place
from .chunks import FROM_FOLDER
from .compiler import BATCH_PLACEHOLDERS, Compiler, as_written
from .file_rules import check_publish
from .inputs import InputLister, KnownFiles, Stamp, entry_name, is_shared
from .items import describe_value, first_leaving_folder
from .node_chunks import ChunkFinder
from .node_compiler import Compiled, NodeCompiler
from .plan import PlannedNode, digest
from .program import OUTS, OUTS_FILE, PARTNER, Batch, Checkpoint, Program, Template, is_per_chunk, placeholders_in
from .resources import Resources, plan_fields
from .role_shares import with_mpi_resources, with_role_resources

DEFAULT_CHECKPOINT_BEFORE_S = 120
_OF_ONE_CHUNK = ("chunk.item", "chunk.index", "chunk.start", "chunk.stop", "chunk.out", "item.frame")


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
        self._leaving_out: set[int] = set()
        """The nodes of which the run may go on without some chunks."""
        self._chunk_finder = ChunkFinder(pipeline, cwd, self.nodes, self.positions, self.warnings)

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
            retries=self._retries(node),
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
            bundle=node.bundle,
            progress=node.progress,
        )
        with _errors_at(compiler, ["chunks"]):
            changes = self._chunk_finder.find(node, planned, compiled)
        # Nothing else has seen it yet, and `replace` would add a third to the time for 10,000 nodes.
        vars(planned).update(changes, params=sorted(compiler.params))
        self._check_placeholders(node, planned, compiler)
        if planned.may_leave_out or not self._leaving_out.isdisjoint(planned.needs_each):
            self._leaving_out.add(len(self.nodes))
        if self._leaving_out:
            self._check_gathered_folders(planned, compiler)
        if compiler.stage_calls:
            vars(planned).update(self._stage_inputs(planned, compiler), ranked_by=compiler.stage_calls[0].ranked_by)
        with _errors_at(compiler, ["inputs"]):
            shared_inputs, input_stamps = (
                self.inputs.stamps(planned, planned.chunks) if planned.has_inputs else ([], [])
            )
        vars(planned).update(key=self._key(node, planned, compiler, shared_inputs), input_stamps=input_stamps)
        if node.publish:
            check_publish(planned, compiler, list(node.publish), self._cwd, self._work)
        self.positions[name] = len(self.nodes)
        self.nodes.append(self._with_processes(node, planned, compiler))

    def _stage_inputs(self, planned: PlannedNode, compiler: NodeCompiler) -> dict[str, Any]:
        """Return the node's inputs with the files that its stages' arguments name, unless those are listed already."""
        chunks, cwd, inputs = planned.chunks, self._cwd, list(planned.inputs)
        must_exist = not (planned.needs or planned.needs_each)  # A prerequisite may write them.
        listed = {os.path.realpath(os.path.join(cwd, entry_name(path, {}))) for path in filter(is_shared, inputs)}
        by_chunk: dict[int, dict[str, None]] = {}
        for call in compiler.stage_calls:
            for name in call.given_data_args() if must_exist and not planned.inputs else ():
                self.warnings.append(f"{planned.name} will not notice edits to its {name}: list that under `inputs`")
            for path in call.shared_files(chunks, cwd, must_exist=must_exist):
                if (real := os.path.realpath(os.path.join(cwd, path))) not in listed:
                    listed.add(real)
                    inputs.append([path])
            for chunk, own in enumerate(call.files_by_chunk(chunks, cwd, must_exist=must_exist)):
                by_chunk.setdefault(chunk, {}).update(dict.fromkeys(own))
        return {"inputs": inputs, "chunk_inputs": list(map(list, by_chunk.values())) if any(by_chunk.values()) else ()}

    def _key(self, node: Node, planned: PlannedNode, compiler: NodeCompiler, shared_inputs: list[Stamp]) -> str:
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

    def _check_placeholders(self, node: Node, planned: PlannedNode, compiler: NodeCompiler) -> None:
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
        for call in compiler.stage_calls:
            call.check(chunks)

    def _check_placeholder(self, name: str, node: Node, planned: PlannedNode, compiler: Compiler) -> None:
        if name in BATCH_PLACEHOLDERS and (not node.batch or name in placeholders_in(planned.program.when)):
            remedy = "`when` is asked for each chunk, so use {{ chunk.item }}." if node.batch else "Add `batch: N`."
            raise compiler.error([], f"{as_written(name)} has a value only in the command of a batch", remedy)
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

    def _check_gathered_folders(self, planned: PlannedNode, compiler: Compiler) -> None:
        """Refuse to read a folder in which a failed or skipped chunk may have left files that nothing tells apart."""
        gathered = self._leaving_out.intersection(planned.gathered)
        for other in (self.nodes[position] for position in sorted(gathered)):
            program, name = other.program, f"nodes.{other.name}.out"
            declared = [*program.outputs, *(source for _, source in program.publish)]
            is_shared = "out" in program.uses and (other.chunks is None or other.chunks.total > 1)
            if (
                name in planned.program.uses
                and is_shared
                and "chunk.out" not in program.uses
                and not any(map(is_per_chunk, declared))
            ):
                cause = f"it reads {as_written(name)}, where a chunk that is skipped or has failed may have left files"
                remedy = f"Have {other.name} write to {{{{ chunk.out }}}}, or declare each of its chunks' `outputs`."
                raise compiler.error([], cause, remedy)

    def _with_processes(self, node: Node, planned: PlannedNode, compiler: NodeCompiler) -> PlannedNode:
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

    def _retries(self, node: Node) -> int:
        for_type = self._profile.file.node_types.get(node.type or "")
        if for_type is None or "retries" in node.model_fields_set:
            return node.retries
        return for_type.retries or 0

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


_ROLE_KEY_FIELDS = Program._fields.index("shortcut") + 1
"""A role's program is in the key with the fields that it had in the first release."""


def _not_known_yet(compiler: Compiler, name: str) -> InputError:
    remedy = "Inputs are made outside the pipeline. Use 'needs' for the rest."
    return compiler.error(["inputs"], f"{as_written(name)} is not known before the run starts", remedy)


def _batch(size: int, compiler: NodeCompiler) -> Batch:
    for name in (name for name in _OF_ONE_CHUNK if name in compiler.work_uses):
        cause = f"one process takes several chunks, so its command cannot use {as_written(name)}"
        remedy = "Use {{ batch.first }} and {{ batch.last }}, or {{ batch.items }}, and declare each chunk's `outputs`."
        raise compiler.error(["batch"], cause, remedy)
    if "chunk.out" in compiler.placeholders:
        raise compiler.error(["batch"], "the chunks of a batch have no folders of their own", "Use {{ out }}.")
    used = (name.replace(OUTS_FILE, OUTS, 1) if name.startswith(OUTS_FILE) else name for name in compiler.work_uses)
    return Batch(size, sorted(name for name in used if name.startswith(("item.", PARTNER, OUTS))))

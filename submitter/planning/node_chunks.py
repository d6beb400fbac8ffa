"""Finds a node's chunks at submission, or else the rule from which the run makes them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..spec.chunk_rules import ChunkRule, Frames
from ..spec.fields import as_list, as_text
from ..spec.model import Node
from ..spec.placeholders import map_strings
from ..spec.reader import ValidPipeline
from ..spec.values import PerItem
from . import paths
from .chunks import FROM_FOLDER, Chunks, link_to
from .compiler import Compiler, as_written
from .inputs import written_paths
from .items import ItemRule, make_chunks
from .node_compiler import Compiled
from .plan import PlannedNode, ancestors
from .program import OUTS, PARTNER, Program, Template, placeholders_in

_NO_RULE = ChunkRule.model_construct()


class ChunkFinder:
    """`nodes` and `positions` grow as nodes are planned, and hold every prerequisite of the node in question."""

    def __init__(
        self,
        pipeline: ValidPipeline,
        cwd: str,
        nodes: list[PlannedNode],
        positions: Mapping[str, int],
        warnings: list[str],
    ) -> None:
        self._pipeline, self._cwd = pipeline, cwd
        self._nodes, self._positions, self._warnings = nodes, positions, warnings

    def find(self, node: Node, planned: PlannedNode, compiled: Compiled) -> dict[str, Any]:
        """Return the fields of the planned node that say what its chunks are, or how the run finds out."""
        given, partners = node.chunks, [self._nodes[position] for position in planned.needs_each]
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
        elif any(self._nodes[self._positions[other]].chunks is None for other in _linked_by(rule)):
            if plain and not rule.each:
                raise InputError("its chunks are fixed, but those that it is made from are not", "Use `each`.")
            return {"rule": rule}
        else:
            table = None if compiled.source is None else self._table_path(compiled)
            chunks = make_chunks(rule, table, self._chunks_of, plain)
        for partner in (self._nodes[self._positions[other]] for other in node.needs_each):
            self._check_pairs(planned.name, chunks, partner, compiled.compiler)
        return {"chunks": chunks}

    def _chunks_of(self, name: str) -> Chunks:
        chunks = self._nodes[self._positions[name]].chunks
        assert chunks
        return chunks

    def _check_pairs(self, name: str, chunks: Chunks | None, partner: PlannedNode, compiler: Compiler) -> None:
        if not chunks or not (theirs := partner.chunks) or link_to(chunks, partner.name) is not None:
            return
        if theirs.total != chunks.total:
            cause = f"this node has {chunks.total} chunks, but {partner.name!r} has {theirs.total}"
            raise compiler.error(["needs_each"], cause, "Make the counts equal, or use 'needs' or `each`.")
        if chunks.items and theirs.items and chunks.items is not theirs.items:
            pairs = (pair for pair in zip(chunks.items, theirs.items, strict=True) if pair[0] != pair[1])
            if pair := next(pairs, None):
                self._warnings.append(
                    f"`needs_each` pairs chunks by position, so {name}@{pair[0]} waits for {partner.name}@{pair[1]}. "
                    f"To pair them by item, write `chunks: {{each: {partner.name}}}`."
                )

    def _table_path(self, compiled: Compiled) -> str:
        return paths.table_file(compiled.source or (), {}, os.path.join(self._cwd, compiled.program.folder))

    def _table_makers(self, planned: PlannedNode, compiled: Compiled) -> list[int] | None:
        """The prerequisites that are needed only for the table. None if no task writes it, so it is read now."""
        if placeholders_in([compiled.source or ()]):
            return [self._positions[other] for other in compiled.source_nodes]
        path, upstream = self._table_path(compiled), ancestors(self._nodes, planned.needs)
        makers = [other for other in upstream if written_paths([self._nodes[other]], self._cwd).match(path)]
        used = compiled.compiler.used_nodes
        return [other for other in makers if self._nodes[other].name not in used] if makers else None

    def _item_rule(self, node: Node, planned: PlannedNode, compiler: Compiler) -> ItemRule | None:
        """Describe what the node does with fields. None if it neither makes nor uses any."""
        given, program = node.chunks or _NO_RULE, planned.program
        per_item = (
            {k: v.written for k, v in vars(node.resources).items() if isinstance(v, PerItem)} if node.resources else {}
        )
        is_copy = node.chunks is None and bool(node.needs_each)
        copies_rule = is_copy and self._nodes[planned.needs_each[0]].rule is not None
        through = [self._nodes[other].name for other in planned.needs_each[len(node.linked_nodes) :]]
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
            own_paths=_own_paths(program),
        )

    def _way_to(self, target: str, node: Node, compiler: Compiler) -> list[str]:
        """Find the chunk-by-chunk links that lead from a node to one that it does not link to itself."""
        ways = {name: [name] for name in node.linked_nodes}
        for other in (other for other in reversed(self._nodes) if other.name in ways):
            for name in (self._nodes[position].name for position in other.needs_each):
                ways.setdefault(name, [*ways[other.name], name])
        if target not in ways:
            cause = f"it uses {as_written(PARTNER + target)}, but waits for no single chunk of {target!r}"
            remedy = f"Write `chunks: {{each: {target}}}`, or use {as_written(OUTS + target)} for all of its folders."
            raise compiler.error([], cause, remedy)
        return ways[target]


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


def _own_paths(program: Program) -> list[Template]:
    """The outputs and published files that only fields keep apart. With `when`, rows that share one may never meet."""
    single = (
        target for target, source in program.publish if paths.is_plain(source) and not str(target[-1]).endswith("/")
    )
    written = [*program.outputs, *(single if "chunk.out" in program.uses else ())]
    kinds = ({name.removeprefix(FROM_FOLDER).partition(".")[0] for name in placeholders_in([path])} for path in written)
    by_fields = [path for path, used in zip(written, kinds, strict=True) if "item" in used and "chunk" not in used]
    return [] if program.when or program.kept_outputs else by_fields

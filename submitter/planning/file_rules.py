"""Checks what nodes publish, and works out how the files that several nodes touch are treated."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from . import paths
from .chunks import chunk_values
from .compiler import Compiler
from .plan import PlannedNode, ancestors
from .program import Template, is_in_own_folder, is_per_chunk, placeholders_in


def check_publish(node: PlannedNode, compiler: Compiler, destinations: Sequence[str], cwd: str, work: str) -> None:
    """Refuse a `publish` that cannot work, before the task has cost any time. `destinations` are as written."""
    for written, (destination, source) in zip(destinations, node.program.publish, strict=True):
        if fault := _publishing_fault(node, destination, source, cwd, work):
            raise compiler.error(["publish", written], *fault)


def _publishing_fault(
    node: PlannedNode, destination: Template, source: Template, cwd: str, work: str
) -> tuple[str, str] | None:
    if not destination or not source:
        return "a path is empty", "Write it as DESTINATION: SOURCE."
    if not is_in_own_folder(source) and (
        _text(source).startswith(("~", "{nodes.")) or paths.leaves_folder(_text(source))
    ):
        return "the source is outside the task's folder", "Write the file to {{ out }} or {{ chunk.out }}, and name it."
    target = os.path.normpath(os.path.join(cwd, _text(destination)))
    if is_in_own_folder(destination) or _text(destination).startswith("{nodes.") or f"{target}/".startswith(f"{work}/"):
        return "the destination is in the work folder, where it would not last", "Choose a path such as results/NAME."
    has_many = node.chunks is None or node.chunks.total > 1
    source_is_own = is_per_chunk(source) or ("chunk.out" in node.program.uses and source[0] != ["out"])
    names_differ = not paths.is_plain(source) or (_text(destination).endswith("/") and is_per_chunk(source))
    if has_many and source_is_own and not is_per_chunk(destination) and not names_differ:
        return "every chunk would publish to this one path", "Put {{ chunk.item }} or {{ chunk.index }} in it."
    items = node.chunks.items if node.chunks and ["chunk.item"] in destination else None
    if escaping := next(filter(paths.leaves_folder, items or ()), None):
        return f"the item {escaping!r} would lead out of the destination", "Use {{ chunk.index }} here."
    return None


def _text(template: Template) -> str:
    return "".join(part if isinstance(part, str) else f"{{{part[0]}}}" for part in template)


def with_common_outputs(nodes: list[PlannedNode], cwd: str) -> list[PlannedNode]:
    """Mark the outputs that several nodes write, so that no task moves or records what belongs to another."""
    declarers: dict[str, list[tuple[int, int]]] = {}
    inside: dict[str, list[tuple[int, Template]]] = {}
    for position, node in enumerate(nodes):
        if not node.program.outputs and not node.program.publish:
            continue
        for index, output in enumerate(node.program.outputs):
            if not is_in_own_folder(output):
                path = os.path.normpath(os.path.join(cwd, _text(output)))
                declarers.setdefault(path, []).append((position, index))
        for output in (*node.program.outputs, *(destination for destination, _ in node.program.publish)):
            path = "/" if is_in_own_folder(output) else os.path.normpath(os.path.join(cwd, _text(output)))
            while path != (path := os.path.dirname(path)):
                inside.setdefault(path, []).append((position, output))
    nodes = list(nodes)
    for path, group in declarers.items():
        positions = sorted({position for position, _ in group})
        for position in positions if path in inside else ():
            program = nodes[position].program
            foreign = [*program.foreign_outputs, *(output for other, output in inside[path] if other != position)]
            nodes[position] = replace(nodes[position], program=program._replace(foreign_outputs=foreign))
        # Nodes that share a template, such as frames/{{ chunk.item }}, can have different items.
        if len(positions) == 1 or _have_different_items([(nodes[p], index) for p, index in dict(group).items()]):
            continue
        in_turn = all(first in ancestors(nodes, [second]) for first, second in pairwise(positions))
        for position, index in group:
            program = nodes[position].program
            if not in_turn or position != positions[0]:
                program = program._replace(kept_outputs=[*program.kept_outputs, index])
            if not in_turn or position != positions[-1]:
                program = program._replace(unrecorded_outputs=[*program.unrecorded_outputs, index])
            later = [nodes[other].name for other in positions if in_turn and other > position]
            rewritten_by = [*nodes[position].rewritten_by, *later]
            nodes[position] = replace(nodes[position], program=program, rewritten_by=rewritten_by)
    return nodes


def _have_different_items(outputs: list[tuple[PlannedNode, int]]) -> bool:
    """Whether the items or fields in these nodes' outputs keep their paths apart."""
    lists = []
    for node, index in outputs:
        names = [name for name in placeholders_in([node.program.outputs[index]]) if "item" in name]
        if not names or not node.chunks:
            return False
        rows = (chunk_values(node.chunks, chunk, node.program.folder) for chunk in range(node.chunks.total))
        lists.append({tuple(map(values.get, names)) for values in rows})
    return sum(map(len, lists)) == len(set().union(*lists))

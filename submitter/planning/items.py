"""Makes chunks with fields from a table, a matrix, frame ranges or another node's chunks. Start at `make_chunks`.

Planning calls it, and so does a run whose table is written by one of its tasks.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from ..errors import InputError, cause_and_remedy
from ..names import suggest
from ..spec.chunk_rules import Frames
from ..spec.documents import Document
from ..spec.fields import ResourceRequest
from ..spec.tables import find_column, read_table
from ..spec.text import MAX_ITEMS
from ..spec.validation import validate
from .chunks import FROM_FOLDER, Chunks, FieldValue, chunk_values, field_key, field_text
from .paths import leaves_folder
from .program import Template, placeholders_in, render, render_args
from .resources import plan_fields

MAX_CELLS = 20_000_000
ITEM_FIELD = "item"
"""A matrix with only this field is a list of items that keep their types. As in `items`, they may repeat."""


class ItemRule(NamedTuple):
    """How a node's chunks are made, and what it needs of them. It is plain data, so that a plan can hold it."""

    rows: Mapping[str, Sequence[FieldValue]] | None = None
    """The columns of a table that is written in place."""
    key: Sequence[str] = ()
    each: str | None = None
    group: str | None = None
    by: Sequence[str] = ()
    matrix: Mapping[str, Sequence[FieldValue]] = {}
    frames: Template | None = None
    through: Mapping[str, Sequence[str]] = {}
    """By node that is linked only through others: the nodes on the way, ending with itself."""
    fields: Sequence[str] = ()
    """Those that the node uses, as it spells them."""
    confined: Mapping[str, bool] = {}
    """The placeholders that must not lead a path out of its folder, each with whether a path starts with it."""
    resources: Mapping[str, Any] = {}
    """The keys of `resources` that depend on the item, compiled as arguments are."""
    own_paths: Sequence[Template] = ()
    """Paths with fields in them that no two chunks may share."""


def make_chunks(
    rule: ItemRule, table: str | None, chunks_of: Callable[[str], Chunks], plain: Chunks | None = None
) -> Chunks:
    """Apply a rule. `plain` are the chunks of a node with none of its forms. Raises InputError."""
    chunks = plain
    if table is not None or rule.rows is not None:
        chunks = _from_table(rule, table)
    elif rule.each is not None:
        chunks = chunks_of(rule.each)._replace(links={rule.each: None}, resources=None)
    elif rule.group is not None:
        chunks = _grouped(rule.group, _with_fields(chunks_of(rule.group), rule.by), rule.by)
    if rule.matrix:
        chunks = _by_matrix(chunks, rule.matrix)
    if rule.frames is not None:
        chunks = _by_frames(chunks, rule.frames)
    assert chunks
    chunks = _with_fields(chunks, rule.fields)
    for name, starts_path in rule.confined.items():
        if (chunk := first_leaving_folder(chunks, name, starts_path)) is not None:
            cause = f"{describe_value(chunks, name, chunk)} would lead a path out of its folder"
            raise InputError(cause, "Correct the value, or name the file by another field.")
    for path in rule.own_paths:
        _check_distinct(chunks, path)
    links = {node: _linked_through(chunks, way, chunks_of) for node, way in rule.through.items()}
    resources = _resources(chunks, rule.resources) if rule.resources else None
    return chunks._replace(links={**(chunks.links or {}), **links} or None, resources=resources)


def _from_table(rule: ItemRule, path: str | None) -> Chunks:
    columns, lines, header = rule.rows or {}, None, ""
    if path is not None:
        table = read_table(path, [*rule.key, *rule.fields])
        columns, lines, header = table.columns, table.lines, f"line {table.header_line}"
    if not columns:
        return Chunks.of_items([])

    def place(row: int) -> str:
        return f"line {lines[row]}" if lines else f"row {row + 1}"

    added = [*rule.matrix, *["frame"] * (rule.frames is not None)]
    for name in (*rule.key, *(field for field in rule.fields if not find_column(field, added))):
        if find_column(name, columns) is None:
            raise InputError(f"there is no column {name!r}", suggest(name, columns), file=path or "", place=header)
    key = [find_column(name, columns) or name for name in rule.key] or [next(iter(columns))]
    texts = [list(map(field_text, columns[name])) for name in key]
    for name, column in zip(key, texts, strict=True):
        if "" in column:
            cause, remedy = f"the key column {name!r} is empty", "Fill it in, or name other columns in `key`."
            raise InputError(cause, remedy, file=path or "", place=place(column.index("")))
    chunks = Chunks.of_items(list(map("/".join, zip(*texts, strict=True))))
    if chunks.items and chunks.repeats:
        item = chunks.items[row := min(map(int, chunks.repeats))]
        cause = f"the key {item!r} is given twice, here and in {place(chunks.items.index(item))}"
        remedy = f"Make {' and '.join(key)} unique, or list more columns in `key`."
        raise InputError(cause, remedy, file=path or "", place=place(row))
    return chunks._replace(fields=columns)


def _with_fields(chunks: Chunks, names: Sequence[str]) -> Chunks:
    """Check that the chunks have these fields, and give each the spelling that the node uses."""
    fields = dict(chunks.fields or {})
    for name in (name for name in names if name not in fields):
        if (found := find_column(name, fields)) is not None:
            renamed = {name if other == found else other: column for other, column in fields.items()}
            fields = {**fields, **renamed} if found in names else renamed
        elif chunks.total:
            remedy = suggest(name, fields) if fields else "Only table, matrix, frames, each and group give fields."
            is_group = any(link and not isinstance(link[0], int) for link in (chunks.links or {}).values())
            remedy += " A group keeps only the fields on which its members agree." * is_group
            raise InputError(f"the chunks have no field {name!r}", remedy)
        else:
            fields[name] = []
    return chunks._replace(fields=fields or None)


def _grouped(node: str, members: Chunks, by: Sequence[str]) -> Chunks:
    groups: dict[tuple[str, ...], list[int]] = {}
    for chunk, values in enumerate(zip(*(map(field_text, members.column(name)) for name in by), strict=True)):
        groups.setdefault(values, []).append(chunk)
    if nameless := groups.get(("",) * len(by)):
        cause = f"{_label(members, nameless[0])} of {node!r} has no value for {' or '.join(by)}"
        raise InputError(cause, "Fill it in, or name other fields in `by`.")
    fields = {}
    for name in members.fields or ():
        column = members.column(name)
        keys = list(map(field_key, column))
        if name in by or all(keys[chunk] == keys[group[0]] for group in groups.values() for chunk in group):
            fields[name] = [column[group[0]] for group in groups.values()]
    return Chunks.of_items(list(map("/".join, groups)))._replace(fields=fields, links={node: list(groups.values())})


def _by_matrix(chunks: Chunks | None, matrix: Mapping[str, Sequence[FieldValue]]) -> Chunks:
    count, size = chunks.total if chunks else 1, math.prod(map(len, matrix.values()))
    _check_size(count * size, len(matrix) + len((chunks and chunks.fields) or ()))
    texts = {name: list(map(field_text, values)) for name, values in matrix.items()}
    for name, values in texts.items() if list(matrix) != [ITEM_FIELD] else ():
        if repeats := Chunks.of_items(values).repeats:
            raise InputError(f"the matrix has {values[min(map(int, repeats))]!r} twice for {name!r}", "Remove one.")
    rows = list(product(*matrix.values()))
    added = {name: [row[index] for row in rows] * count for index, name in enumerate(matrix)}
    return _split(chunks, [list(map("/".join, product(*texts.values())))] * count, added)


def _by_frames(chunks: Chunks | None, template: Template) -> Chunks:
    names = [name.removeprefix("item.") for name in placeholders_in([template])]
    chunks = _with_fields(chunks or Chunks(1), names) if chunks or names else None
    parsed: dict[str, list[str]] = {}
    frames, total = [], 0
    for chunk in range(chunks.total if chunks else 1):
        text = render(template, chunk_values(chunks, chunk) if chunks and names else {})
        if text not in parsed:
            try:
                parsed[text] = Frames.parse(text).items()
            except ValueError as error:
                cause, remedy = cause_and_remedy(error)
                raise InputError(f"for {_label(chunks, chunk)}, {cause}", remedy) from None
        frames.append(parsed[text])
        _check_size(total := total + len(parsed[text]), 1 + len((chunks and chunks.fields) or ()))
    return _split(chunks, frames, {"frame": [frame for own in frames for frame in own] if chunks else None})


def _split(chunks: Chunks | None, endings: Sequence[Sequence[str]], added: Mapping[str, Any]) -> Chunks:
    """Divide each chunk into one for each of its `endings`, with further fields."""
    if chunks is None:
        return Chunks.of_items(endings[0])._replace(fields=added)
    for name in added.keys() & (chunks.fields or {}).keys():
        raise InputError(f"the chunks already have a field {name!r}", "Give the new field another name.")
    parents = [chunk for chunk, own in enumerate(endings) for _ in own]
    names = chunks.items or list(map(str, range(chunks.total)))
    items = [f"{name}/{ending}" for name, own in zip(names, endings, strict=True) for ending in own]
    fields = {name: list(map(chunks.column(name).__getitem__, parents)) for name in chunks.fields or ()}
    links = {node: parents if own is None else [own[p] for p in parents] for node, own in (chunks.links or {}).items()}
    return Chunks.of_items(items)._replace(fields={**fields, **added}, links=links)


def _check_size(chunks: int, fields: int) -> None:
    if chunks > MAX_ITEMS or chunks * fields > MAX_CELLS:
        limits = f"{MAX_ITEMS:,} items and {MAX_CELLS:,} field values"
        raise InputError(f"{chunks:,} chunks are over a node's limits of {limits}", "Give each chunk more of the work.")


def _label(chunks: Chunks | None, chunk: int) -> str:
    return f"the item {chunks.items[chunk]!r}" if chunks and chunks.items else f"chunk {chunk}"


def _texts(chunks: Chunks, placeholder: str) -> Iterable[str]:
    if placeholder == "chunk.item":
        return (chunks.items or ()) if chunks.fields else ()
    return map(field_text, chunks.column(placeholder.removeprefix("item.")))


def first_leaving_folder(chunks: Chunks, placeholder: str, starts_path: bool = False) -> int | None:
    """Find a chunk whose value would lead a path out of its folder. At the start, so does an empty one."""
    for chunk, text in enumerate(_texts(chunks, placeholder)):
        if leaves_folder(text if starts_path else text.lstrip("/")) or (starts_path and not text):
            return chunk
    return None


def describe_value(chunks: Chunks, placeholder: str, chunk: int) -> str:
    value = chunk_values(chunks, chunk)[placeholder]
    own = f"the value {value!r} of {{{{ {placeholder} }}}}, in " if placeholder != "chunk.item" else ""
    return f"{own}{_label(chunks, chunk)}{',' * bool(own)}"


def _check_distinct(chunks: Chunks, path: Template) -> None:
    """Refuse fields that give two chunks the same path, where one would replace the other's file."""
    first: dict[tuple[str, ...], int] = {}
    names = [name.removeprefix(FROM_FOLDER) for name in placeholders_in([path])]
    names = list(dict.fromkeys(name for name in names if name.startswith("item.")))
    for chunk, values in enumerate(zip(*(_texts(chunks, name) for name in names), strict=True)):
        if (other := first.setdefault(values, chunk)) != chunk:
            fields = " and ".join(f"{{{{ {name} }}}}" for name in names)
            cause = (
                f"{_label(chunks, other)} and {_label(chunks, chunk)} have the same {fields}, so they write one path"
            )
            raise InputError(cause, "Correct the value, or put a field that differs in `outputs` and `publish`.")


def _linked_through(chunks: Chunks, way: Sequence[str], chunks_of: Callable[[str], Chunks]) -> list[int]:
    """Follow the links along `way`, to the one chunk of its last node that each chunk is made from."""
    found: list[int] = []
    steps = list(zip([chunks, *map(chunks_of, way[:-1])], way, strict=True))
    for chunk in range(chunks.total):
        reached = {chunk}
        for source, target in steps:
            reached = {partner for one in reached for partner in source.partners(target, one)}
        if len(reached) != 1:
            cause = f"{_label(chunks, chunk)} is made from {len(reached)} chunks of {way[-1]!r}, and not from one"
            raise InputError(cause, f"Group that node itself, and use {{{{ nodes.{way[-1]}.outs }}}}.")
        found += reached
    return found


def _resources(chunks: Chunks, templates: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Work out each chunk's own resources. A key whose field is empty is left to the node's levels."""
    used = {
        key: [f"item.{n}" for n in chunks.fields or () if json.dumps(f"item.{n}") in json.dumps(templates[key])]
        for key in templates
    }
    distinct: dict[tuple[str, ...], dict[str, Any]] = {}
    found = []
    for chunk in range(chunks.total):
        values = chunk_values(chunks, chunk)
        if (texts := tuple(values[name] for names in used.values() for name in names)) not in distinct:
            given = {key: render_args(templates[key], values) for key in used if all(map(values.get, used[key]))}
            try:
                distinct[texts] = plan_fields(validate(ResourceRequest, given, Document(given, "")).specified())
            except InputError as error:
                cause = f"for the {error.place} of {_label(chunks, chunk)}, {error.cause}"
                raise InputError(cause, error.remedy) from None
        found.append(distinct[texts])
    return found

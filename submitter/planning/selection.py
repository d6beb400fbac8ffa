"""Reads `NODE@ITEMS`, as in `render@1010-1012`, `map@B` and `call@chrom=chr1`, and finds the chunks that it names."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from ..errors import InputError
from ..names import suggest
from .chunks import Chunks, field_text

_FRAMES = re.compile(r"(?:(.*)/)?(-?\d{1,12})(?:-(-?\d{1,12})(?:[xX]([1-9]\d{0,11}))?)?", re.ASCII | re.DOTALL)
MAX_SPANS_SHOWN = 8


def split_selector(text: str, nodes: Collection[str]) -> tuple[str, str | None]:
    """Split text into a node's name and its items. A node whose own name holds `@` wins."""
    ends = [] if text in nodes else [match.start() for match in re.finditer("@", text)]
    end = next((end for end in reversed(ends) if text[:end] in nodes), ends[0] if ends else None)
    return (text, None) if end is None else (text[:end], text[end + 1 :])


def select(node: str, chunks: Chunks | None, text: str, place: str = "") -> list[int]:
    """Return the chunks that the text after `@` names. An exact item wins over every other reading."""
    if chunks is None:
        raise InputError(f"the items of {node!r} are not known yet", "Name the node alone.", place=place)
    if chunks.items is None:
        raise InputError(f"{node!r} has no items", f"Name a chunk by its number, as {node}:0.", place=place)
    if exact := _with_value(chunks.items, text):
        return exact
    found: set[int] = set()
    by_field: dict[str, set[int]] = {}
    field = None
    for part in (part.strip() for part in text.split(",")):
        name, equals, value = part.partition("=")
        if equals and part not in chunks.items and chunks.fields:
            field, part = _field(node, chunks, name, place), value
        values = chunks.items if field is None else list(map(field_text, chunks.column(field)))
        if not (matches := _matching(values, part)):
            what = f"item {part!r}" if field is None else f"item with {field}={part}"
            raise InputError(f"{node!r} has no {what}", suggest(part, dict.fromkeys(values)), place=place)
        (found if field is None else by_field.setdefault(field, set())).update(matches)
    # Values of one field are alternatives, and conditions on different fields must all hold.
    if not (chosen := set.intersection(*filter(None, [found, *by_field.values()]))):
        raise InputError(f"no item of {node!r} matches all of {text}", "Leave a condition out.", place=place)
    return sorted(chosen)


def _field(node: str, chunks: Chunks, name: str, place: str) -> str:
    from ..spec.tables import find_column

    if (field := find_column(name, chunks.fields or ())) is None:
        raise InputError(f"{node!r} has no field {name!r}", suggest(name, chunks.fields or ()), place=place)
    return field


def _with_value(values: Sequence[str], text: str) -> list[int]:
    return [chunk for chunk, value in enumerate(values) if value == text]


def _matching(values: Sequence[str], text: str) -> list[int]:
    """Match a value, the first parts of values such as `A/chr1`, or a range of frames at their end."""
    if found := _with_value(values, text) or [c for c, value in enumerate(values) if value.startswith(f"{text}/")]:
        return found
    if not (match := _FRAMES.fullmatch(text)):
        return []
    frames = range(int(match[2]), int(match[3] or match[2]) + 1, int(match[4] or 1))
    parsed = (_FRAMES.fullmatch(value) for value in values)
    return [
        c for c, own in enumerate(parsed) if own and not own[3] and int(own[2]) in frames and match[1] in (None, own[1])
    ]


def name_tasks(node: str, chunks: Chunks | None, chosen: Iterable[int]) -> str:
    """Name some of a node's tasks briefly, as `render@1001-1010,1015`, or as `render[0-9,14]` without items."""
    items = chunks.items if chunks else None
    spans: list[list[str]] = []
    expected = None
    for text in (items[chunk] if items else str(chunk) for chunk in chosen):
        start, slash, last = text.rpartition("/")
        spans[-1:] = [[spans[-1][0], last]] if text == expected else [*spans[-1:], [text]]
        is_number = last.isascii() and last.isdecimal() and len(last) < 13
        expected = f"{start}{slash}{int(last) + 1:0{len(last)}}" if is_number else None
    text = ",".join([*map("-".join, spans[:MAX_SPANS_SHOWN]), *["..."] * (len(spans) > MAX_SPANS_SHOWN)])
    return f"{node}@{text}" if items else f"{node}[{text}]"

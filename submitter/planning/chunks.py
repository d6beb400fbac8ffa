"""A node's chunks with their items and fields, and how they are grouped and ordered. The runner imports this."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from ..names import slug
from ..ranges import format_ranges, parse_ranges

T = TypeVar("T")
FieldValue = Any
"""Text, a number, a boolean or None. Any other value is a mapping with its `text`, and its `value` or `pickle`."""
FROM_FOLDER = "path."
"""`path.item.r1` stands for that field as a path from an included pipeline's folder."""


class Chunks(NamedTuple):
    """How a node's work is divided: by count, into blocks of a size, or by item."""

    total: int
    size: int | None = None
    block: int = 1
    items: Sequence[str] | None = None
    repeats: Mapping[str, int] | None = None
    """For an item that is listed more than once: which occurrence this index is."""
    fields: Mapping[str, Sequence[FieldValue] | None] | None = None
    """By name: each chunk's value. None stands for the items themselves."""
    links: Mapping[str, Sequence[Any] | None] | None = None
    """By node that is linked by item: the chunk, or the list of chunks, that each waits for. None is the same chunk."""
    resources: Sequence[Mapping[str, Any]] | None = None
    """For each chunk: the fields of `Resources` that its item sets."""

    @classmethod
    def of_items(cls, items: Sequence[str]) -> Chunks:
        seen: dict[str, int] = {}
        repeats = {}
        for index, item in enumerate(items):
            seen[item] = seen.get(item, 0) + 1
            if seen[item] > 1:
                repeats[str(index)] = seen[item]
        return cls(len(items), items=items, repeats=repeats)

    def span(self, index: int) -> tuple[int, int]:
        start = index * self.block
        return start, start + 1 if self.size is None else min(start + self.block, self.size)

    def identity(self, index: int) -> str:
        """Name the chunk and its folder. An item has the same name in every run, wherever it is in the list."""
        if self.items is None:
            return str(index)
        name, repeat = _folder_name(self.items[index]), self.repeats and self.repeats.get(str(index))
        return f"{name}-{repeat}" if repeat else name

    def column(self, field: str) -> Sequence[FieldValue]:
        values = (self.fields or {})[field]
        return self.items or () if values is None else values

    def fields_of(self, index: int) -> dict[str, FieldValue]:
        return {name: self.column(name)[index] for name in self.fields or ()}

    def partners(self, node: str, index: int) -> Sequence[int]:
        """The chunks of a linked node that this chunk waits for."""
        link = (self.links or {}).get(node)
        entry = index if link is None else link[index]
        return (entry,) if isinstance(entry, int) else entry


@lru_cache(maxsize=2**18)
def _folder_name(item: str) -> str:
    """Cached, because comparing a plan with an earlier run asks for each name several times."""
    import hashlib

    return f"{slug(item)}-{hashlib.sha256(item.encode(errors='surrogateescape')).hexdigest()[:12]}"


def field_text(value: FieldValue) -> str:
    """A field as a command gets it."""
    if isinstance(value, (str, dict)):
        return value if isinstance(value, str) else str(value["text"])
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def field_json(value: FieldValue) -> Any:
    """A field as JSON shows it. A Python object is shown by its text, and never unpickled."""
    return value.get("value", value["text"]) if isinstance(value, dict) else value


def field_key(value: FieldValue) -> Any:
    """What tells one value from another. An object's pickle and text can differ between processes."""
    return value.get("digest", value) if isinstance(value, dict) else value


def link_to(chunks: Chunks | None, node: str) -> Sequence[Any] | None:
    """Each chunk's partners in a linked node. None if they are paired by number, or the chunks are not known yet."""
    return chunks.links.get(node) if chunks and chunks.links else None


def task_name(node: str, chunks: Chunks | None, chunk: int) -> str:
    """Name a task for people: `render@1012` if it has an item, and otherwise `render[3]`."""
    return f"{node}@{chunks.items[chunk]}" if chunks and chunks.items else f"{node}[{chunk}]"


def chunk_values(chunks: Chunks, index: int, folder: str = "") -> dict[str, str]:
    """The placeholders that depend on the chunk alone. `folder` is that of the included pipeline, if any."""
    start, stop = chunks.span(index)
    values = {
        "chunk.index": str(index),
        "chunk.count": str(chunks.total),
        "chunk.start": str(start),
        "chunk.stop": str(stop),
    }
    if chunks.items is not None:
        values["chunk.item"] = chunks.items[index]
    for name in chunks.fields or ():
        values[f"item.{name}"] = field_text(chunks.column(name)[index])
    if folder:
        values |= {FROM_FOLDER + name: value and os.path.join(folder, value) for name, value in values.items()}
    return values


def split_into_packs(chunks: Sequence[int], pack: int) -> list[list[int]]:
    """Group chunks into array elements. Boundaries are multiples of `pack`, so equally packed nodes line up."""
    packs: dict[int, list[int]] = {}
    for chunk in chunks:
        packs.setdefault(chunk // pack, []).append(chunk)
    return list(packs.values())


def format_elements(elements: Sequence[list[int]], pack: int) -> str:
    """Write an array's chunks as `0-9` if `pack` then gives these elements, and otherwise as `8-9;0-7;`."""
    chunks = sorted(chunk for element in elements for chunk in element)
    if split_into_packs(chunks, pack) == elements:
        return format_ranges(chunks)
    return "".join(f"{format_ranges(element)};" for element in elements)


def parse_elements(text: str, pack: int) -> list[list[int]]:
    if text.endswith(";"):
        return [parse_ranges(element) for element in text[:-1].split(";")]
    return split_into_packs(parse_ranges(text), pack)


def in_preview_order(work: Sequence[T]) -> list[T]:
    """Put the first, the last and the middle entry first, and then halve the gaps again and again."""
    order = list(dict.fromkeys([0, len(work) - 1])) if work else []
    gaps = [(0, len(work) - 1)]
    for low, high in gaps:
        if high - low > 1:
            order.append(middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]
    return [work[index] for index in order]


def frame_of(values: Mapping[str, str]) -> str:
    """What stands for a chunk in a batch: its frame, or else its item, or else its number."""
    return values.get("item.frame") or values.get("chunk.item", values["chunk.index"])


def step_between(first: str, second: str) -> int | None:
    """How far one frame is after another. None if they are not both whole numbers."""
    are_numbers = all(text.isascii() and text.removeprefix("-").isdecimal() for text in (first, second))
    return int(second) - int(first) if are_numbers else None


def split_into_batches(
    chunks: Iterable[int], values_of: Callable[[int], Mapping[str, str]], size: int, shared: Sequence[str]
) -> Iterator[list[int]]:
    """Group neighbouring chunks that agree on the `shared` placeholders, and whose frames rise by one step."""
    batch: list[int] = []
    last_key, last_frame, batch_step = None, "", None
    for chunk in chunks:
        values = values_of(chunk)
        frame, item = frame_of(values), values.get("chunk.item", "")
        # What comes before the frame in an item, such as the shot, is never mixed either.
        key = [item.removesuffix(frame) if item.endswith(f"/{frame}") else "", *map(values.get, shared)]
        step = step_between(last_frame, frame)
        is_in_step = (step is None or step > 0) and (len(batch) == 1 or step == batch_step)
        if batch and not (len(batch) < size and chunk == batch[-1] + 1 and key == last_key and is_in_step):
            yield batch
            batch = []
        batch.append(chunk)
        last_key, last_frame, batch_step = key, frame, step
    if batch:
        yield batch

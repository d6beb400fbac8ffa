"""The forms of a node's `chunks`. The docstrings of the fields go into the JSON Schema."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator

from .fields import Count, Model, Name, Positive, Text, Texts, as_list, as_text
from .text import MAX_CHUNKS, MAX_ITEMS, is_too_long
from .values import NumberText, PerItem, python_value, with_numbers

_FRAME_RANGE = re.compile(r"(-?\d{1,12})(?:\s*-\s*(-?\d{1,12})(?:\s*[xX]\s*(\d{1,12}))?)?", re.ASCII)
_TOO_MANY_FRAMES = f"that is over the limit of {MAX_ITEMS:,} items. Use size and block."


@dataclass(frozen=True)
class Frames:
    """Frame numbers such as `1001-1100x2,1200`. They are kept as ranges, so that they are cheap to count."""

    spans: tuple[tuple[range, int], ...]
    """Each range, and the number of digits that its frames are padded to."""
    text: str

    @classmethod
    def parse(cls, text: str) -> Frames:
        """Parse the text, or raise ValueError. Both ends are included, and `0001-0100` keeps its padding."""
        if text.count(",") >= MAX_ITEMS:
            raise ValueError(_TOO_MANY_FRAMES)
        frames = cls(tuple(_parse_frame_range(part.strip()) for part in text.split(",")), text)
        if frames.count() > MAX_ITEMS:
            raise ValueError(_TOO_MANY_FRAMES)
        return frames

    def count(self) -> int:
        """Count the frames. One that is in two ranges counts twice."""
        return sum(len(span) for span, _ in self.spans)

    def items(self) -> list[str]:
        return list(dict.fromkeys(str(frame).zfill(width) for span, width in self.spans for frame in span))


def _parse_frame_range(text: str) -> tuple[range, int]:
    if not (match := _FRAME_RANGE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a frame range. Write it like 1001-1100, 1-99x2 or 5,7,20-30.")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first or step < 1:
        raise ValueError(f"{text!r} holds no frames. Put the lower end first, with a step of 1 or more.")
    return range(first, last + 1, step), len(match[1]) if match[1].startswith(("0", "-0")) else 0


def _as_frames(value: Any) -> Frames | PerItem:
    return value if isinstance(value, PerItem) else Frames.parse(",".join(map(as_text, as_list(value))))


def _as_typed_value(value: Any) -> Any:
    """Convert a value to a field that keeps its type for a function, and its text as typed for a command."""
    if given := python_value(value):
        return given
    if isinstance(value, (NumberText, list, dict)):
        text = str(value) if isinstance(value, str) else json.dumps(with_numbers(value), ensure_ascii=False)
        return {"text": _as_cell(text), "value": with_numbers(value)}
    return _as_cell(value) if isinstance(value, str) else value


def _as_cell(value: Any) -> Any:
    if given := python_value(value):
        return given
    if is_too_long(text := "" if value is None else as_text(value)):
        raise ValueError("a value is over the system's limit of 128 KB. Put it in a file, and use the file's name.")
    return text


def _as_values(value: Any) -> list[Any]:
    if value is None:
        raise ValueError("the field has no values. Give a list of them.")
    return [_as_typed_value(entry) for entry in as_list(value)]


def _as_table(value: Any) -> str | dict[str, list[Any]]:
    """Keep a file's name, or turn rows that are written in place into columns."""
    if not isinstance(value, (list, dict)):
        return as_text(value)
    if isinstance(value, dict) or not all(isinstance(row, dict) and row for row in value):
        raise ValueError("this is not a list of rows. Give a file's name, or a list of mappings from column to value.")
    for number, row in enumerate(value, 1):
        if odd := row.keys() ^ value[0].keys():
            cause = f"only one of rows 1 and {number} has the column {min(odd)!r}"
            raise ValueError(f"{cause}. Give every row the same columns.")
    return {as_text(name): [_as_cell(row[name]) for row in value] for name in (value[0] if value else ())}


FrameRanges = Annotated[Frames | PerItem, PlainValidator(_as_frames, json_schema_input_type=Texts)]
Rows = Annotated[
    str | dict[str, list[Any]], PlainValidator(_as_table, json_schema_input_type=str | list[dict[str, Any]])
]
Values = Annotated[list[Any], PlainValidator(_as_values), WithJsonSchema({})]


class ChunkRule(Model):
    """How a node is divided into chunks."""

    count: Count | None = None
    size: Count | None = None
    """The range from 0 to `size` is divided into chunks of `block`."""
    block: Positive | None = None
    items: Texts | None = None
    frame_ranges: FrameRanges | None = Field(None, alias="frames")
    """Frame ranges such as `1001-1100x2`. Both ends are included."""
    source: Text | None = Field(None, alias="from")
    """A file with one item on each line. It is read when the prerequisites have finished."""
    table: Rows | None = None
    """A CSV or TSV file, or a list of mappings. Each row is a chunk, and each column a field."""
    key: Texts | None = None
    """The columns that name a row. The default is the first."""
    matrix: dict[Name, Values] | None = None
    """Values by field. Each combination is a chunk."""
    each: Text | None = None
    """A chunk for each of this node's, which has its fields and waits for that one alone."""
    group: Text | None = None
    """A chunk for each distinct value of `by` among this node's chunks, which waits for those alone."""
    by: Texts | None = None

    @property
    def linked_node(self) -> str | None:
        return self.group if self.each is None else self.each

    @property
    def has_fields(self) -> bool:
        return any(form is not None for form in (self.table, self.matrix, self.linked_node, self.frame_ranges))

    @property
    def total(self) -> int:
        """The number of chunks, as far as this rule alone says. Overlapping frames count twice."""
        if self.size is not None and self.block:
            return -(-self.size // self.block)
        if self.items is not None:
            return len(self.items)
        frames = self.frame_ranges.count() if isinstance(self.frame_ranges, Frames) else 1
        return frames * math.prod(map(len, (self.matrix or {}).values())) if self.count is None else self.count

    @model_validator(mode="after")
    def _check(self) -> ChunkRule:
        forms = [self.count, self.size, self.items, self.source, self.has_fields or None]
        starts = [form for form in (self.table, self.each, self.group) if form is not None]
        if sum(form is not None for form in forms) != 1 or starts[1:] or (self.size is None) != (self.block is None):
            raise ValueError(
                "chunks must have exactly one form. Give a count, size with block, items, frames, from, table, "
                "matrix, each or group; matrix and frames can be added to the last four."
            )
        if self.key is not None and (self.table is None or not self.key):
            raise ValueError("`key` names columns of a table. Give both, or leave it out.")
        if (self.group is not None) != bool(self.by):
            raise ValueError("`group` and `by` go together. Write it like {group: NODE, by: FIELD}.")
        if self.matrix == {}:
            raise ValueError("the matrix has no fields. Write it like {lr: [0.1, 0.01]}.")
        if len(self.items or ()) > MAX_ITEMS:
            raise ValueError(f"that is over the limit of {MAX_ITEMS:,} items. Give each chunk several of them.")
        if self.matrix and self.total > MAX_ITEMS:
            raise ValueError(f"{self.total:,} combinations are over the limit of {MAX_ITEMS:,}. Give fewer values.")
        if any(map(is_too_long, self.items or ())):
            raise ValueError("an item is over the system's limit of 128 KB. Put it in a file, and use the file's name.")
        if self.total > MAX_CHUNKS:
            raise ValueError(f"that is over the limit of {MAX_CHUNKS:,} chunks. Use larger blocks.")
        return self


def _as_chunk_rule(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return {"items": value}
    return value if isinstance(value, dict) else {"count": value}


AnyChunks = Annotated[ChunkRule, BeforeValidator(_as_chunk_rule, json_schema_input_type=ChunkRule | int | list[Any])]

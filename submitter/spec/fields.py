"""Field types that pipelines and profiles share."""

from __future__ import annotations

import os
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from ..names import suggest
from .units import parse_memory, parse_time

VERSION = 1
"""Of the pipeline and profile formats."""
LEVELS = ("none", "normal", "intensive", "extreme")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_WORD = re.compile(r"[\w.:+@/=,|*?\[\]!-]+", re.ASCII)


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def as_text(value: Any) -> str:
    if type(value) is str and value.isascii() and "\0" not in value:
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None:
        raise ValueError("expected text, not nothing. Put quotes around it, even if it is empty, ~ or null.")
    if not isinstance(value, (str, int, float)):
        kind = "a list" if isinstance(value, list) else "a mapping"
        raise ValueError(f"expected text, not {kind}. In YAML, put quotes around text that holds ': '.")
    text = str(value)
    if "\0" in text:
        raise ValueError("text cannot hold a NUL character. Remove it.")
    try:
        text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise ValueError("text holds half of a surrogate pair. Write the whole character.") from None
    return text


def as_name(value: Any) -> str:
    name = as_text(value)
    if not name.strip() or _CONTROL.search(name) or len(name) > 200:
        raise ValueError(f"{name[:80]!r} cannot be a name. Use 1 to 200 characters on one line.")
    return name


def _as_word(value: Any) -> str:
    word = as_text(value)
    if not _WORD.fullmatch(word):
        raise ValueError(f"{word!r} is not one word. Give a list for several, without spaces or quotes.")
    return word


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def as_level(value: Any) -> str:
    level = "none" if value is None else as_text(value).lower()
    if level not in LEVELS:
        raise ValueError(f"unknown level {value!r}. {suggest(level, LEVELS)}")
    return level


def as_count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a whole number, not {as_text(value)}. Write a number.")
    return value


def _as_range(value: Any) -> tuple[int, int]:
    ends = [str(end) for end in as_list(value)]
    if len(ends) not in (1, 2) or not all(re.fullmatch(r"[0-9]{1,6}", end) for end in ends):
        raise ValueError(f"{value!r} is not a count or a range. Give a whole number, or [min, max].")
    low, high = int(ends[0]), int(ends[-1])
    if low > high:
        raise ValueError(f"the minimum {low} is above the maximum {high}. Write [{high}, {low}].")
    return low, high


def _as_slot_range(value: Any) -> tuple[int, int]:
    low, high = _as_range(value)
    if low < 1:
        raise ValueError("a task needs at least 1 slot. Raise the minimum.")
    return low, high


_SCALAR = {"type": ["string", "number", "boolean"]}
_ONE_OR_MANY = WithJsonSchema({"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]})
_RANGE = WithJsonSchema(
    {"anyOf": [{"type": "integer"}, {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}]}
)
_SPELLINGS = [spelling for level in LEVELS for spelling in (level, level.upper(), level.title())]

Text = Annotated[str, BeforeValidator(as_text), WithJsonSchema(_SCALAR)]
Name = Annotated[str, BeforeValidator(as_name)]
Word = Annotated[str, BeforeValidator(_as_word)]
Texts = Annotated[list[Text], Field(fail_fast=True), BeforeValidator(as_list), _ONE_OR_MANY]
Words = Annotated[list[Word], Field(fail_fast=True), BeforeValidator(as_list), _ONE_OR_MANY]
Count = Annotated[int, Field(ge=0), BeforeValidator(as_count)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(as_count)]
Level = Annotated[
    Literal["none", "normal", "intensive", "extreme"], BeforeValidator(as_level), WithJsonSchema({"enum": _SPELLINGS})
]
Memory = Annotated[int, BeforeValidator(parse_memory), WithJsonSchema({"type": "string", "examples": ["4G"]})]
Duration = Annotated[int, BeforeValidator(parse_time), WithJsonSchema({"type": "string", "examples": ["2h"]})]


class ResourceRequest(Model):
    slots: Annotated[tuple[int, int], BeforeValidator(_as_slot_range), _RANGE] | None = None
    """CPU slots: never fewer than min, and up to max if they are free."""
    gpus: Annotated[tuple[int, int], BeforeValidator(_as_range), _RANGE] | None = None
    memory: Memory | None = None
    """For the whole task."""
    time: Duration | None = None
    """Longest time for one chunk."""
    features: Words | None = None
    """A host must have all of these."""
    exclude_hosts: Words | None = None
    """Patterns such as `rs*`."""
    min_host_memory: Memory | None = None
    queue: Word | None = None
    licenses: Words | None = None
    hosts: Positive | None = None
    """For a node with roles: spread them over at least this many."""

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

"""The field types of pipelines and profiles, and the conversions that accept values as people write them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from copy import deepcopy
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    field_validator,
)

from ..names import suggest
from .units import parse_memory, parse_time
from .values import PerItem

FORMAT_VERSION = 1
LEVELS = ("none", "normal", "intensive", "extreme")
TRUE_WORDS, FALSE_WORDS = ("true", "yes", "y", "on", "1"), ("false", "no", "n", "off", "0")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_TEXT_ERRORS = ("string_type", "path_type")
_LIST_ERRORS = ("list_type", "tuple_type", "set_type", "frozen_set_type", "sequence_str", "is_instance_of")
_MAX_CONVERSIONS = 2
T = TypeVar("T")


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def as_text(value: Any) -> str:
    """Convert a single value to text that a command line can hold, or raise ValueError."""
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


def as_boolean(value: Any) -> bool:
    word = value.strip().lower() if isinstance(value, str) else str(value).lower()
    if word not in (*TRUE_WORDS, *FALSE_WORDS):
        raise ValueError(f"{value!r} is neither true nor false. Write one of those.")
    return word in TRUE_WORDS


def as_name(value: Any) -> str:
    name = as_text(value)
    if not name.strip() or _CONTROL.search(name) or len(name) > 200:
        raise ValueError(f"{name[:80]!r} cannot be a name. Use 1 to 200 characters on one line.")
    return name


def matching(pattern: str, message: str) -> AfterValidator:
    """Make a validator that refuses text unless all of it matches the pattern."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} {message}")
        return text

    return AfterValidator(check)


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _as_level(value: Any) -> str:
    level = "none" if value is None else as_text(value).lower()
    if level not in LEVELS:
        raise ValueError(f"unknown level {value!r}. {suggest(level, LEVELS)}")
    return level


def _refuse_boolean(value: Any) -> Any:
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


def _as_queues(value: Any) -> str:
    """Join several queues with commas, whether they are given as a list or as one text."""
    names = [name.strip() for entry in as_list(value) for name in as_text(entry).split(",")]
    if not any(names):
        raise ValueError("it names no queue. Name one, or leave the key out.")
    return ",".join(filter(None, names))


_SCALAR = {"type": ["string", "number", "boolean"]}
_ONE_OR_MANY = WithJsonSchema({"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]})
_PAIR = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
_RANGE = WithJsonSchema({"anyOf": [{"type": "integer"}, _PAIR]})
_ONE_WORD = matching(r"[\w.:+@/=,|*?\[\]!-]+", "is not one word. Give a list for several, without spaces or quotes.")
_SPELLINGS = [spelling for level in LEVELS for spelling in (level, level.upper(), level.title())]

Text = Annotated[str, BeforeValidator(as_text), WithJsonSchema(_SCALAR)]
Name = Annotated[str, BeforeValidator(as_name)]
Word = Annotated[str, BeforeValidator(as_text), _ONE_WORD]
Texts = Annotated[list[Text], Field(fail_fast=True), BeforeValidator(as_list), _ONE_OR_MANY]
Words = Annotated[list[Word], Field(fail_fast=True), BeforeValidator(as_list), _ONE_OR_MANY]
Queues = Annotated[str, BeforeValidator(_as_queues), _ONE_WORD, _ONE_OR_MANY]
Count = Annotated[int, Field(ge=0), BeforeValidator(_refuse_boolean)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_refuse_boolean)]
Priority = Annotated[int, Field(ge=-10_000, le=10_000), BeforeValidator(_refuse_boolean)]
Level = Annotated[str, BeforeValidator(_as_level), WithJsonSchema({"enum": _SPELLINGS})]
Memory = Annotated[int, BeforeValidator(parse_memory), WithJsonSchema({"type": "string", "examples": ["4G"]})]
Duration = Annotated[int, BeforeValidator(parse_time), WithJsonSchema({"type": "string", "examples": ["2h"]})]


class ResourceRequest(Model):
    slots: Annotated[tuple[int, int], BeforeValidator(_as_slot_range), _RANGE] | None = None
    """CPU slots, as a number or [min, max]. A task gets at least min, and up to max if they are free."""
    gpus: Annotated[tuple[int, int], BeforeValidator(_as_range), _RANGE] | None = None
    memory: Memory | None = None
    """Memory for the whole task."""
    time: Duration | None = None
    """The time limit for one chunk."""
    features: Words | None = None
    """A host must have all of these features."""
    exclude_hosts: Words | None = None
    """Hosts to avoid, as names or patterns such as `rs*`."""
    min_host_memory: Memory | None = None
    queue: Queues | None = None
    """A queue, or several of which the scheduler takes one."""
    licenses: Words | None = None
    hosts: Positive | None = None
    """The minimum number of hosts to spread a node's roles over."""

    @field_validator("*", mode="wrap")
    @classmethod
    def _unless_per_item(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        return value if isinstance(value, PerItem) else validate(value)

    def specified(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def validate_leniently(validate: Callable[[Any], T], data: Any) -> T:
    """Validate data against a plugin's types, accepting `2024` for text and a single value for a list.

    Only refused values are converted, so a field's own validator first sees the value as it was written.
    """
    for _ in range(_MAX_CONVERSIONS):
        try:
            return validate(data)
        except ValidationError as error:
            data = deepcopy(data)
            for problem in error.errors():
                _convert_value(data, problem["loc"], problem["type"], problem.get("ctx", {}).get("class"))
    return validate(data)


def _convert_value(data: Any, place: tuple[Any, ...], error_type: str, wanted_class: str | None) -> None:
    parent: Any = None
    key, value = None, data
    for step in place:
        # A step that is not in the data names a member of a union, and is skipped.
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and step in range(len(value))):
            parent, key, value = value, step, value[step]
    if parent is None or not isinstance(value, (str, int, float)):
        return
    if error_type in _TEXT_ERRORS and not isinstance(value, str):
        parent[key] = as_text(value)
    elif error_type in _LIST_ERRORS and wanted_class in (None, "Sequence"):
        parent[key] = [value]

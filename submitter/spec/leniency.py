"""For settings whose types a plugin declares: takes `2024` where text is meant, and one value where a list is."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

from pydantic import ValidationError

from .fields import as_text

T = TypeVar("T")

_WANTS_TEXT = ("string_type", "path_type")
_WANTS_A_LIST = ("list_type", "tuple_type", "set_type", "frozen_set_type", "sequence_str", "is_instance_of")
_MAX_REPAIRS_OF_A_VALUE = 2


def leniently(validate: Callable[[Any], T], data: Any) -> T:
    """Only what is refused gets changed, so a field's own validator always sees the value as written first."""
    for _ in range(_MAX_REPAIRS_OF_A_VALUE):
        try:
            return validate(data)
        except ValidationError as error:
            data = deepcopy(data)
            for problem in error.errors():
                _repair(data, problem["loc"], problem["type"], problem.get("ctx", {}).get("class"))
    return validate(data)


def _repair(data: Any, place: tuple[Any, ...], complaint: str, wanted_class: str | None) -> None:
    holder: Any = None
    key, value = None, data
    for step in place:
        # Steps that lead nowhere name the members of a union.
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and step in range(len(value))):
            holder, key, value = value, step, value[step]
    if holder is None or not isinstance(value, (str, int, float)):
        return
    if complaint in _WANTS_TEXT and not isinstance(value, str):
        holder[key] = as_text(value)
    elif complaint in _WANTS_A_LIST and wanted_class in (None, "Sequence"):
        holder[key] = [value]

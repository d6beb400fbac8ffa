"""Turns pydantic's complaints into errors with a place, a cause and a remedy."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, TypeAdapter, ValidationError

from ..errors import InputError
from ..names import suggest
from .documents import Document, Place
from .fields import VERSION, ResourceRequest, as_text
from .leniency import leniently

ModelT = TypeVar("ModelT", bound=BaseModel)

_EXPECTED = {
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "list_type": "a list",
    "tuple_type": "a list",
    "sequence_str": "a list",
    "string_type": "text",
    "path_type": "a path",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}


def cause_and_remedy(error: ValueError | str) -> tuple[str, str]:
    """Our parsers and validators raise a ValueError whose last sentence is the remedy."""
    cause, _, remedy = str(error).rpartition(". ")
    return (cause, remedy) if cause else (remedy, "")


def refuse_newer(document: Document) -> None:
    """Comes before any other check, since a newer format may hold anything."""
    version = str(document.data.get("version")) if isinstance(document.data, dict) else ""
    if version.replace(".", "", 1).isdecimal() and float(version) > VERSION:
        cause = f"version {version} is newer than this dag-submitter reads ({VERSION})"
        raise document.error(["version"], cause, "Upgrade dag-submitter.")


def validate(model: type[ModelT], data: Any, document: Document, place: Place = (), *, lenient: bool = False) -> ModelT:
    try:
        return leniently(model.model_validate, data) if lenient else model.model_validate(data)
    except ValidationError as error:
        raise _explain(error, model, document, place) from None


def validate_options(kind: Any, data: Mapping[str, Any], document: Document, place: Place) -> dict[str, Any]:
    """Check options against a dataclass. Engines use those because they load without pydantic."""
    known = [field.name for field in dataclasses.fields(kind)]
    for key in (key for key in data if key not in known):
        raise document.error([*place, key], f"unknown option {key!r}", suggest(key, known))
    try:
        options = leniently(_adapter(kind).validate_python, data)
    except ValidationError as error:
        raise _explain(error, None, document, place) from None
    return {key: getattr(options, key) for key in data}


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _explain(error: ValidationError, model: type[BaseModel] | None, document: Document, place: Place) -> InputError:
    # A misspelt key often causes the other complaints.
    problem = min(
        error.errors(include_url=False, include_context=False), key=lambda problem: problem["type"] != "extra_forbidden"
    )
    steps = [step for step in problem["loc"] if step != "[key]"]
    kind, value = problem["type"], problem["input"]
    if kind == "extra_forbidden" and model is not None:
        key, known = str(steps[-1]), _keys_at(model, steps[:-1])
        misplaced = key in ResourceRequest.model_fields and "resources" in known
        cause, remedy = f"unknown key {key!r}", "Put it under 'resources'." if misplaced else suggest(key, known)
    elif kind == "missing":
        cause, remedy = f"the key {steps.pop()!r} is missing", "Add it."
    elif kind == "value_error":
        cause, remedy = cause_and_remedy(problem["msg"].removeprefix("Value error, "))
    elif kind in ("string_type", "path_type") and isinstance(value, (int, float)):
        cause, remedy = f"expected {_EXPECTED[kind]}, not {as_text(value)}", "Put quotes around it."
    elif kind in _EXPECTED:
        cause, remedy = f"expected {_EXPECTED[kind]}, not {_shown(value)}", f"Write {_EXPECTED[kind]} here."
    else:
        cause, remedy = f"{_shown(value)} is not allowed", f"{problem['msg'].replace('Input', 'It', 1)}."
    return document.error([*place, *steps], cause, remedy)


def _shown(value: Any) -> str:
    if isinstance(value, (dict, list)):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "nothing" if value is None else repr(value)[:80]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    arguments = get_args(annotation)
    if not arguments and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in arguments:
        yield from _models_in(argument)


def _keys_at(model: type[BaseModel], steps: Place) -> list[str]:
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    if not steps or steps[0] not in fields:
        return list(fields)
    annotation = fields[str(steps[0])].annotation
    is_container = getattr(annotation, "__origin__", None) in (dict, list)
    inner = next(_models_in(annotation), None)
    return _keys_at(inner, steps[2 if is_container else 1 :]) if inner else []

"""Validates data with pydantic, and rewrites its errors to give a place, a cause and a remedy."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, TypeAdapter, ValidationError

from ..errors import InputError, cause_and_remedy
from ..names import suggest
from .documents import Document
from .fields import FORMAT_VERSION, ResourceRequest, as_text, validate_leniently
from .placeholders import fill_values
from .values import Place

ModelT = TypeVar("ModelT", bound=BaseModel)

_EXPECTED = {
    **dict.fromkeys(("dict_type", "model_type"), "a mapping of keys to values"),
    **dict.fromkeys(("list_type", "tuple_type", "sequence_str"), "a list"),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    "string_type": "text",
    "path_type": "a path",
}
_type_adapter = cache(TypeAdapter)


def check_version(document: Document) -> None:
    """Refuse a file in a newer format. Call this first, because such a file may fail any other check."""
    version = str(document.data.get("version")) if isinstance(document.data, dict) else ""
    if version.replace(".", "", 1).isdecimal() and float(version) > FORMAT_VERSION:
        cause = f"version {version} is newer than this dag-submitter reads ({FORMAT_VERSION})"
        raise document.error(["version"], cause, "Upgrade dag-submitter.")


def validate(model: type[ModelT], data: Any, document: Document, place: Place = (), *, lenient: bool = False) -> ModelT:
    try:
        return validate_leniently(model.model_validate, data) if lenient else model.model_validate(data)
    except ValidationError as error:
        raise _explain(error, model, document, place) from None


def validate_options(options_class: Any, data: Mapping[str, Any], document: Document, place: Place) -> dict[str, Any]:
    """Check options against a dataclass. Engines declare options as dataclasses, so as not to import pydantic."""
    known = [field.name for field in dataclasses.fields(options_class)]
    for key in (key for key in data if key not in known):
        raise document.error([*place, key], f"unknown option {key!r}", suggest(key, known))
    try:
        options = validate_leniently(_type_adapter(options_class).validate_python, data)
    except ValidationError as error:
        raise _explain(error, None, document, place) from None
    return {key: getattr(options, key) for key in data}


@dataclasses.dataclass(frozen=True)
class SettingsFile:
    """A plugin's own JSON or YAML file. Its methods raise InputError with file, line, cause and remedy."""

    _document: Document

    def check(self, model: type[ModelT]) -> ModelT:
        return validate(model, self._document.data, self._document, lenient=True)

    def check_section(self, section: str, values: Mapping[str, Any], model: type[ModelT]) -> ModelT:
        """Validate `values`, and report errors as being under the file's key `section`."""
        return validate(model, dict(values), self._document, [section], lenient=True)

    def fill_section(self, section: str, values: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
        """Replace each `{{ params.P }}`. A placeholder on its own keeps its parameter's type."""
        return dict(fill_values(self._document, dict(values), params, [section]))


def _explain(error: ValidationError, model: type[BaseModel] | None, document: Document, place: Place) -> InputError:
    problems = error.errors(include_url=False, include_context=False)
    # Report an unknown key first, because a misspelt key often causes the other errors.
    problem = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    steps = [step for step in problem["loc"] if step != "[key]"]
    kind, value = problem["type"], problem["input"]
    if kind == "extra_forbidden" and model is not None:
        key, known = str(steps[-1]), _keys_at(model, steps[:-1])
        misplaced = key in ResourceRequest.model_fields and "resources" in known
        cause, remedy = f"unknown key {key!r}", "Put it under 'resources'." if misplaced else suggest(key, known)
        if key == "bundle" and "nodes" in known:
            remedy = "Put it in the site profile, or give --bundle."
        elif key == "notify" and "nodes" in known:
            remedy = "Put it in the site profile."
    elif kind == "missing":
        cause, remedy = f"the key {steps.pop()!r} is missing", "Add it."
    elif kind == "value_error":
        cause, remedy = cause_and_remedy(problem["msg"].removeprefix("Value error, "))
    elif kind in ("string_type", "path_type") and isinstance(value, (int, float)):
        cause, remedy = f"expected {_EXPECTED[kind]}, not {as_text(value)}", "Put quotes around it."
    elif kind in _EXPECTED:
        cause, remedy = f"expected {_EXPECTED[kind]}, not {_describe(value)}", f"Write {_EXPECTED[kind]} here."
    else:
        cause, remedy = f"{_describe(value)} is not allowed", f"{problem['msg'].replace('Input', 'It', 1)}."
    return document.error([*place, *steps], cause, remedy)


def _describe(value: Any) -> str:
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
    """Return the keys that are allowed at a place within the model."""
    fields = {field.alias or name: field for name, field in model.model_fields.items()}
    if not steps or steps[0] not in fields:
        return list(fields)
    annotation = fields[str(steps[0])].annotation
    is_container = getattr(annotation, "__origin__", None) in (dict, list)
    inner = next(_models_in(annotation), None)
    return _keys_at(inner, steps[2 if is_container else 1 :]) if inner else []

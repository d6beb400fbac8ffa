"""Finds `{{ name }}` placeholders in a pipeline's text, and fills in the parameters.

Nothing is evaluated: a placeholder holds either a name or quoted literal text.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import InputError
from ..names import suggest
from . import json_syntax
from .documents import Document
from .fields import as_boolean, as_text
from .values import NumberText, PerItem, Place, ScopedText, check_size, plain_value, python_value

SETTINGS = frozenset(
    """cpu ram gpu resources chunks pack retries reuse temporary keep_outputs max_parallel priority options
    batch bundle order allow_failures checkpoint mpi include""".split()  # noqa: SIM905
)
"""The node keys that are fixed before the run starts. They may hold parameters, but no other placeholder."""
LITERAL_BRACES = "For literal braces, write {{ '{{' }}."
_OPENING = re.compile(r"\{\{(?!\{)")
_QUOTED = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)")\s*\}\}""")
_USES_FIELD = re.compile(r"\{\{\s*item\.")
_USES_PARAM = re.compile(r"\{\{\s*params\.")
_WHOLE_PARAM = re.compile(r"\{\{\s*params\.([^{}]*)\}\}")


class Placeholder(NamedTuple):
    name: str


class ListText(str):
    """A JSON list from `--set`, for a parameter whose default does not say its type. Where a list is due, it is one."""

    entries: list[Any]


def as_list_if_due(value: Any) -> Any:
    return value.entries if isinstance(value, ListText) else value


def scan(text: str) -> Iterator[str | Placeholder]:
    """Split text into literal pieces and placeholders, or raise ValueError."""
    position = 0
    while opening := _OPENING.search(text, position):
        yield text[position : opening.start()]
        if quoted := _QUOTED.match(text, opening.end()):
            yield quoted[1] or quoted[2] or ""
            position = quoted.end()
            continue
        end = text.find("}}", opening.end())
        if end < 0:
            start = text[opening.start() : opening.start() + 40]
            raise ValueError(f"{start!r} is never closed with '}}}}'. {LITERAL_BRACES}")
        yield Placeholder(text[opening.end() : end].strip())
        position = end + 2
    yield text[position:]


def param_value(name: str, params: Mapping[str, Any]) -> Any:
    if name not in params:
        raise ValueError(f"unknown parameter {name!r}. {suggest(name, params)}")
    if params[name] is None:
        raise ValueError(f"the parameter {name!r} has no value. Give one with --set {name}=VALUE")
    return params[name]


def param_text(name: str, params: Mapping[str, Any]) -> str:
    value = param_value(name, params)
    if isinstance(value, (list, dict)):
        remedy = "Use it as a whole word of a command list, or as items."
        raise ValueError(f"the parameter {name!r} is not a single value, so it cannot be part of a string. {remedy}")
    return as_text(value)


def whole_param(text: Any) -> str | None:
    """Return the parameter's name if the text is one `{{ params.NAME }}` and nothing else."""
    match = _WHOLE_PARAM.fullmatch(text) if isinstance(text, str) else None
    return match[1].rstrip() if match else None


def fill_params(text: str, params: Mapping[str, Any]) -> Any:
    """Fill in the parameters, and refuse other placeholders. A placeholder on its own keeps the parameter's type."""
    if (name := whole_param(text)) is not None:
        return param_value(name, params)
    filled = []
    for part in scan(text):
        if isinstance(part, Placeholder):
            if not part.name.startswith("params."):
                raise ValueError(f"{{{{ {part.name} }}}} is not known before the run starts. Use only parameters here.")
            part = param_text(part.name.removeprefix("params."), params)
        filled.append(part)
    return "".join(filled)


def set_params(document: Document, declared: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the declared parameters with the values from `--set` applied."""
    if not isinstance(declared, dict):
        raise document.error(["params"], "expected a mapping of names to values", "Write it as name: value.")
    params = dict(declared)
    for name, value in overrides.items():
        if name not in declared:
            cause = f"cannot set the unknown parameter {name!r}"
            raise InputError(cause, suggest(name, declared), file=document.name, place="params")
        is_typed_in = isinstance(value, str) and not isinstance(value, ScopedText)
        params[name] = _parse_override(declared[name], value, f"--set {name}") if is_typed_in else value
    return params


def _parse_override(default: Any, text: str, flag: str) -> Any:
    """Parse a value from the command line into the same type as the parameter's default."""
    if default is None and text.lstrip().startswith("["):
        with suppress(InputError):
            listed = ListText(text)
            listed.entries = json_syntax.parse(text, flag)
            check_size(listed.entries, flag)
            return listed
    if not isinstance(default, (list, dict)):
        return text if isinstance(default, str) or (value := plain_value(text)) is None else value
    if text.lstrip().startswith("[" if isinstance(default, list) else "{"):
        check_size(value := json_syntax.parse(text, flag), flag)
        return value
    if isinstance(default, dict):
        raise InputError(f"{text!r} is not a mapping", """Write JSON: '{"a": 1}'.""", place=flag)
    if "," in text:
        raise InputError(f"{text!r} could be one value or several", """Write JSON: '["a", "b"]'.""", place=flag)
    if default and all(type(entry) in (int, float, NumberText) for entry in default) and plain_value(text) is not None:
        return [plain_value(text)]
    return [text] if text else []


def map_strings(function: Callable[[str, Place], Any], value: Any, place: Place) -> Any:
    """Copy nested data, replacing each string by `function(string, place)`."""
    if isinstance(value, dict):
        return {key: map_strings(function, entry, [*place, key]) for key, entry in value.items()}
    if isinstance(value, list):
        return [map_strings(function, entry, [*place, index]) for index, entry in enumerate(value)]
    return function(value, place) if isinstance(value, str) else value


def fill_values(document: Document, value: Any, params: Mapping[str, Any], place: Place) -> Any:
    """Copy nested data with the parameters filled in."""

    def fill(text: str, place: Place) -> Any:
        return as_list_if_due(document.convert(place, fill_params, text, params)) if "{{" in text else text

    return map_strings(fill, value, place)


def fill_settings(document: Document, node: Any, params: Mapping[str, Any], place: Place) -> Any:
    """Copy a node or role with parameters filled into its settings, and null keys dropped. It is validated later."""
    if not isinstance(node, dict):
        return {} if node is None else node
    filled = {}
    for key, value in node.items():
        if value is None:
            continue
        if key == "chunks":
            value = _fill_chunks(document, value, params, [*place, key])
        elif key == "resources" and isinstance(value, dict):
            value = {name: _fill_unless_per_item(document, v, params, [*place, key, name]) for name, v in value.items()}
        elif key == "when" and whole_param(value):
            value = document.convert([*place, key], as_boolean, fill_values(document, value, params, [*place, key]))
        elif key in SETTINGS or key == "count":
            value = fill_values(document, value, params, [*place, key])
        elif key == "roles" and isinstance(value, dict):
            value = {name: fill_settings(document, role, params, [*place, key, name]) for name, role in value.items()}
        filled[key] = value
    return filled


def _fill_unless_per_item(document: Document, value: Any, params: Mapping[str, Any], place: Place) -> Any:
    return PerItem(value) if _USES_FIELD.search(str(value)) else fill_values(document, value, params, place)


def _fill_chunks(document: Document, rule: Any, params: Mapping[str, Any], place: Place) -> Any:
    def fill_data(value: Any, place: Place) -> Any:
        """Fill in the values of a matrix or table. Text without a parameter is data, whatever braces it has."""
        if isinstance(value, dict) and not python_value(value):
            return {key: fill_data(entry, [*place, key]) for key, entry in value.items()}
        if isinstance(value, list):
            return [fill_data(entry, [*place, index]) for index, entry in enumerate(value)]
        uses_param = isinstance(value, str) and _USES_PARAM.search(value)
        return fill_values(document, value, params, place) if uses_param else value

    def fill(key: str, value: Any, place: Place) -> Any:
        # An item is data, unless it is one whole parameter. A file's name is filled in when it is compiled.
        if key == "items" and isinstance(value, list):
            return [fill_values(document, item, params, place) if whole_param(item) else item for item in value]
        names_rows = key == "table" and isinstance(as_list_if_due(params.get(whole_param(value) or "")), list)
        is_file = key == "from" or (key == "table" and isinstance(value, str) and not names_rows)
        if is_file or (key == "items" and not whole_param(value)):
            return value
        if key in ("table", "matrix"):
            return fill_data(value, place)
        return (_fill_unless_per_item if key == "frames" else fill_values)(document, value, params, place)

    if isinstance(rule, dict):
        return {key: fill(key, value, [*place, key]) for key, value in rule.items()}
    return fill("items" if isinstance(rule, list) else "count", rule, place)

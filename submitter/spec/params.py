"""Parameters: setting them, and filling them into what is fixed at planning."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..names import suggest
from . import json_syntax
from .documents import Document, Place
from .placeholders import fill_params, whole_param
from .validation import cause_and_remedy
from .values import check_shape, plain_value

SETTINGS = frozenset(
    ("cpu", "ram", "gpu", "resources", "chunks", "pack", "retries", "reuse", "max_parallel", "priority", "options")
)
"""Node keys that are fixed at planning. They may hold parameters, but no other placeholder."""


def set_params(document: Document, declared: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(declared, dict):
        raise document.error(["params"], "expected a mapping of names to values", "Write it as name: value.")
    params = dict(declared)
    for name, value in overrides.items():
        if name not in declared:
            cause = f"cannot set the unknown parameter {name!r}"
            raise InputError(cause, suggest(name, declared), file=document.name, place="params")
        params[name] = _like(declared[name], value, f"--set {name}") if isinstance(value, str) else value
    return params


def _like(default: Any, text: str, flag: str) -> Any:
    """Read a value from the command line as the same kind of thing as its default."""
    if not isinstance(default, (list, dict)):
        return text if isinstance(default, str) or (value := plain_value(text)) is None else value
    if text.lstrip().startswith("[" if isinstance(default, list) else "{"):
        check_shape(value := json_syntax.parse(text, flag), flag)
        return value
    if isinstance(default, dict):
        raise InputError(f"{text!r} is not a mapping", """Write JSON: '{"a": 1}'.""", place=flag)
    if "," in text:
        raise InputError(f"{text!r} could be one value or several", """Write JSON: '["a", "b"]'.""", place=flag)
    return [text] if text else []


def fill_values(document: Document, value: Any, params: Mapping[str, Any], place: Place) -> Any:
    """A copy with the parameters filled in, at any depth."""
    if isinstance(value, dict):
        return {key: fill_values(document, entry, params, [*place, key]) for key, entry in value.items()}
    if isinstance(value, list):
        return [fill_values(document, entry, params, [*place, index]) for index, entry in enumerate(value)]
    try:
        return fill_params(value, params) if isinstance(value, str) and "{{" in value else value
    except ValueError as error:
        raise document.error(place, *cause_and_remedy(error)) from None


def fill_settings(document: Document, node: Any, params: Mapping[str, Any], place: Place) -> Any:
    """A copy of a node or role, without the keys that have no value. What is misshapen is left for validation."""
    if not isinstance(node, dict):
        return {} if node is None else node
    filled = {}
    for key, value in node.items():
        if value is None:
            continue
        if key == "chunks":
            value = _fill_chunks(document, value, params, [*place, key])
        elif key in SETTINGS or key == "count":
            value = fill_values(document, value, params, [*place, key])
        elif key == "roles" and isinstance(value, dict):
            value = {name: fill_settings(document, role, params, [*place, key, name]) for name, role in value.items()}
        filled[key] = value
    return filled


def _fill_chunks(document: Document, rule: Any, params: Mapping[str, Any], place: Place) -> Any:
    def fill_items(items: Any, place: Place) -> Any:
        """Items are data, so only a parameter that stands alone is filled in."""
        if isinstance(items, list):
            return [fill_values(document, item, params, place) if whole_param(item) else item for item in items]
        return fill_values(document, items, params, place) if whole_param(items) else items

    def fill_entry(key: str, value: Any) -> Any:
        if key == "items":
            return fill_items(value, [*place, key])
        # The name of a list file is filled in at run time.
        return value if key == "from" else fill_values(document, value, params, [*place, key])

    if isinstance(rule, dict):
        return {key: fill_entry(key, value) for key, value in rule.items()}
    return fill_items(rule, place) if isinstance(rule, list) else fill_values(document, rule, params, place)

"""Turns the functions, arguments and fields that are given in Python into the plain data of a pipeline."""

from __future__ import annotations

import base64
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any

from ..errors import InputError
from ..planning.chunks import field_text
from ..planning.items import ITEM_FIELD
from ..spec.values import PYTHON_KEY
from .pickling import pack

MAX_PLAIN_LENGTH, MAX_ITEM_LENGTH = 1000, 60
_PLACEHOLDER = re.compile(r"\{\{\s*((chunk|item|nodes|params)\.[^{}]+|(out|slots|gpus|memory_mb|attempt)\s*)\}\}")
_FORMS = ("matrix", "table", "key", "each", "group", "by", "items", "frames", "count", "size", "block", "from", "from_")


def name_of(function: Callable[..., Any] | str) -> str:
    if isinstance(function, str):
        return function.rpartition(":")[2]
    inner = getattr(function, "func", function)  # of a `functools.partial`
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def is_redefined(function: object) -> bool:
    """Whether the script or notebook has since given the function's name to other code."""
    if getattr(function, "__module__", None) != "__main__" or not isinstance(function, FunctionType):
        return False
    latest = function.__globals__.get(function.__qualname__)
    return isinstance(latest, FunctionType) and latest.__code__ != function.__code__


def function_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `function`, `args` and `chunks` of a node. The forms of `chunks` can be keys of their own."""
    node = {key: value for key, value in keys.items() if key not in _FORMS and value is not None}
    if not isinstance(function := node["function"], str):
        if not callable(function):
            raise InputError(f"{function!r} is not a function", "Pass the function itself, without calling it.")
        node["function"] = _pickled(function)
    if "args" in node:
        if not isinstance(node["args"], Mapping):
            raise InputError("`args` must name each argument", 'Write it like args={"epochs": 5}.')
        node["args"] = {name: _argument(value) for name, value in node["args"].items()}
    chunks, forms = node.get("chunks"), {key.removesuffix("_"): keys[key] for key in _FORMS if key in keys}
    if chunks is not None and not isinstance(chunks, Mapping):
        chunks = {"count" if isinstance(chunks, (int, str)) else "items": chunks}
    if chunks is not None or forms:
        node["chunks"] = _chunks({**(chunks or {}), **forms})
    return node


def _chunks(rule: dict[str, Any]) -> dict[str, Any]:
    if "items" in rule and "matrix" not in rule and not isinstance(rule["items"], str):
        rule["matrix"] = {ITEM_FIELD: rule.pop("items")}
    if isinstance(matrix := rule.get("matrix"), Mapping):
        rule["matrix"] = {name: _values(values) for name, values in matrix.items()}
    if (table := rule.get("table")) is not None and not isinstance(table, (str, os.PathLike)):
        rows = table.to_dict("records") if hasattr(table, "to_dict") else table
        rule["table"] = [{n: _field(v) for n, v in row.items()} if isinstance(row, Mapping) else row for row in rows]
    return rule


def _values(values: Any) -> Any:
    if isinstance(values, (set, frozenset)):
        values = sorted(values, key=repr)
    return list(map(_field, values)) if isinstance(values, Iterable) and not isinstance(values, str) else _field(values)


def _is_plain(value: Any) -> bool:
    """Whether JSON keeps the value and its type."""
    if type(value) is str:
        return len(value) <= MAX_PLAIN_LENGTH and "\0" not in value
    return value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))


def _field(value: Any) -> Any:
    if _is_plain(value):
        return value if isinstance(value, str) else {PYTHON_KEY: {"text": field_text(value), "value": value}}
    given = _pickled(value)[PYTHON_KEY]
    if given["nodes"]:
        raise InputError(f"the node {given['nodes'][0]!r} cannot be the value of a field", "Pass it in `args`.")
    text = str(getattr(value, "__name__", value))
    is_name = text.isprintable() and len(text) <= MAX_ITEM_LENGTH and not re.search(r"[<{]|\.\.\.", text)
    is_path = isinstance(value, os.PathLike)
    return {
        PYTHON_KEY: {**given, "text": text if is_name or is_path else f"{type(value).__name__}-{given['digest'][:8]}"}
    }


def _has_placeholder(value: Any, depth: int = 0) -> bool:
    if type(value) is str:
        return "{{" in value and bool(_PLACEHOLDER.search(value))
    entries = value.values() if type(value) is dict else value if type(value) is list else ()
    return depth < 8 and any(
        _has_placeholder(entry, depth + 1) for entry in entries if type(entry) in (str, dict, list)
    )


def _argument(value: Any) -> Any:
    """Leave text with our placeholders to be filled in, and keep all other values exactly as they are."""
    if not _has_placeholder(value):
        return {PYTHON_KEY: {"value": value}} if _is_plain(value) else _pickled(value)
    if isinstance(value, dict):
        return {key: _argument(entry) for key, entry in value.items()}
    return list(map(_argument, value)) if isinstance(value, list) else value


def _pickled(value: Any) -> dict[str, Any]:
    packed = pack(value)
    folders = (os.path.abspath(folder) for folder in sys.path) if packed.files else ()
    path = [folder for folder in folders if any(file.startswith(f"{folder}/") for file in packed.files)]
    data = base64.b64encode(packed.data).decode()
    return {
        PYTHON_KEY: {
            "pickle": data,
            "digest": packed.digest,
            "files": packed.files,
            "path": path,
            "nodes": packed.nodes,
        }
    }

"""What the JSON and YAML readers share: how unquoted text is read, the size limits, and error messages."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from ..errors import InputError

Place = Sequence[str | int]
"""The path to a value in a document, such as `["nodes", "a", "command"]`."""

PYTHON_KEY = "$python"
MAX_DEPTH = 64
MAX_KEYS = 200_000
MAX_VALUES = 2_000_000
_NUMBER = re.compile(r"-?\d{1,30}(\.\d{1,30})?", re.ASCII)
_ANY_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,29})(\.\d{1,30})?|\.\d{1,30})([eE][-+]?(\d\d?|[0-2]\d\d))?", re.ASCII)
_KEYWORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class NumberText(str):
    """An unquoted number that is kept as typed, because it would print differently: `0.10` or `1e-3`."""

    __slots__ = ()


class PerItem(NamedTuple):
    """A setting with `{{ item.FIELD }}` in it. It is validated for each chunk, once the items are known."""

    written: Any


class ScopedText(str):
    """A parameter of an included pipeline that holds placeholders, such as a node's folder, of the including one."""

    scope: str
    """The prefix of that pipeline's node names."""


def python_value(value: Any) -> dict[str, Any] | None:
    """Unwrap a value that was given in Python: its `text`, and either its `value` or its `pickle` and `digest`."""
    return value.get(PYTHON_KEY) if isinstance(value, dict) and len(value) == 1 else None


def with_numbers(value: Any) -> Any:
    """Copy nested data in which nothing is wanted as text, turning each unquoted number into a number."""
    if isinstance(value, dict):
        return {key: with_numbers(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [with_numbers(entry) for entry in value]
    if isinstance(value, NumberText):
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    return value


def plain_value(text: str) -> Any:
    """Convert unquoted text to a value. It becomes a number only if that number prints as the same text.

    So `no`, `010` and `1.10` stay as typed, and a field that wants a number converts them itself.
    """
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if match := _NUMBER.fullmatch(text):
        number = float(text) if match[1] else int(text)
        if repr(number) == text:
            return number
    return NumberText(text) if _ANY_NUMBER.fullmatch(text) else text


def check_size(data: Any, name: str) -> None:
    """Refuse data that is nested too deeply, or has too many keys in one mapping."""
    level = [data]
    for _ in range(MAX_DEPTH):
        mappings = [value for value in level if isinstance(value, dict)]
        if (keys := max(map(len, mappings), default=0)) > MAX_KEYS:
            cause = f"{keys:,} keys in one mapping are over the limit of {MAX_KEYS:,}"
            raise InputError(cause, "If they are nodes, use chunks in place of similar ones.", file=name)
        lists = [value for value in level if isinstance(value, list)]
        level = [*chain.from_iterable(map(dict.values, mappings)), *chain.from_iterable(lists)]
    if level:
        raise too_deep(name)


def pasting_remedy(text: str, line: int) -> str | None:
    """Return a remedy if the line holds leftovers from being pasted from a web page or a word processor."""
    line_text = next((match[0] for match in islice(re.finditer("(?m)^.*", text), line - 1, None)), "")
    if line_text.startswith("```"):
        return "Remove the lines that start with ```."
    if invisible := re.search("[\xa0\u2000-\u200b\u202f\u3000\ufeff]", line_text):
        return f"This line holds the invisible character U+{ord(invisible[0]):04X}. Replace it with a space."
    return None


def too_deep(name: str) -> InputError:
    return InputError(f"values are nested past the limit of {MAX_DEPTH} levels", "Flatten them.", file=name)


def too_many_values(name: str) -> InputError:
    remedy = "Use chunks in place of similar nodes, or split the file."
    return InputError(f"it is over the limit of {MAX_VALUES:,} values", remedy, file=name)


def duplicate_key(name: str, key: str, line: int) -> InputError:
    return InputError(f"the key {key!r} is given twice", "Remove or rename one.", file=name, place=f"line {line}")

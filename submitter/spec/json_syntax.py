"""Parses JSON with the standard library, and finds the line of a value or of a duplicate key.

Neither `json` nor `json5` reports those lines, and `json5` is far slower and accepts files that we refuse.
`json-source-map` maps the whole file, which takes thirty times as long as finding one line.
"""

from __future__ import annotations

import json
import re
from itertools import count
from typing import Any

from ..errors import InputError
from .values import MAX_VALUES, Place, duplicate_key, pasting_remedy, plain_value, too_deep, too_many_values

_VALUE_START = re.compile(r"[^\s,:]")
_BRACE_OR_STRING = re.compile(r'[{}]|("[^"]*")(\s*:)?')


def parse(text: str, name: str) -> Any:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            raise duplicate_key(name, *_first_duplicate(text))
        return mapping

    if _holds_too_many_values(text):
        raise too_many_values(name)
    try:
        return json.loads(
            text,
            object_pairs_hook=without_duplicates,
            parse_float=plain_value,
            parse_int=plain_value,
            parse_constant=str,
        )
    except RecursionError:
        raise too_deep(name) from None
    except json.JSONDecodeError as error:
        cause, place = f"not valid JSON: {error.msg.removesuffix(' at')}", f"line {error.lineno}, column {error.colno}"
        raise InputError(cause, _remedy(error), file=name, place=place) from None


def line_of(text: str, keys: Place) -> int | None:
    """Follow `keys` as far as they exist, and return the line of the last one found."""
    found, position = None, _next_value(text, 0)
    for step in keys:
        if not (entry := _entry(text, position, step)):
            break
        found, position = entry
    return None if found is None else _line_at(text, found)


def _entry(text: str, opening: int, step: str | int) -> tuple[int, int] | None:
    """Find an entry in the list or mapping at `opening`, and return the positions of its key and its value."""
    decode, position = json.JSONDecoder(parse_int=str).raw_decode, opening + 1
    for key in count() if text[opening] in "[{" else ():
        start = position = _next_value(text, position)
        if text[start] in "]}":
            break
        if text[opening] == "{":
            key, position = decode(text, start)
            position = _next_value(text, position)
        if key == step:
            return start, position
        position = decode(text, position)[1]
    return None


def _next_value(text: str, position: int) -> int:
    return match.start() if (match := _VALUE_START.search(text, position)) else len(text)


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _without_escapes(text: str) -> str:
    """Blank out escaped quotes, so that every quote that is left starts or ends a string. Positions are kept."""
    return text.replace("\\\\", "__").replace('\\"', "__")


def _holds_too_many_values(text: str) -> bool:
    """Count the values before parsing, because a parsed value takes twenty times the memory of its text."""

    def is_over(part: str) -> bool:
        return sum(map(part.count, ",[{")) > MAX_VALUES

    return is_over(text) and is_over(re.sub(r'"[^"]*"', "", _without_escapes(text), count=2 * MAX_VALUES))


def _first_duplicate(text: str) -> tuple[str, int]:
    open_mappings: list[set[str]] = []
    for token in _BRACE_OR_STRING.finditer(_without_escapes(text)):
        if token[0] == "{":
            open_mappings.append(set())
        elif token[0] == "}":
            open_mappings.pop()
        elif token[2]:
            key = json.loads(text[token.start() : token.end(1)])
            if key in open_mappings[-1]:
                return key, _line_at(text, token.start())
            open_mappings[-1].add(key)
    raise AssertionError("the parser saw a duplicate")


def _remedy(error: json.JSONDecodeError) -> str:
    here, before = error.doc[error.pos :].lstrip(), error.doc[: error.pos + 1].rstrip("]} \n\t")
    if "escape" in error.msg:
        return "Write a backslash twice."
    if "control character" in error.msg:
        return "Close the quotes on this line. Within them, write a new line as \\n and a tab as \\t."
    if here.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one, or write the file as YAML."
    if before.endswith(",") and here.lstrip(", \n\t").startswith(("}", "]")):
        return "Remove the comma before the closing bracket."
    if here.startswith(tuple("'\u2018\u2019\u201c\u201d\u201e")):
        return 'JSON takes only straight double quotes: "'
    return pasting_remedy(error.doc, error.lineno) or "Check the quotes, commas and brackets there."

"""JSON and YAML documents that can say on which line a value stands."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..errors import InputError
from ..text import read_text

Place = Sequence[str | int]

MOST_DEPTH = 64
MOST_ALIASED_VALUES = 2_000_000
_INTEGER = re.compile(r"-?\d{1,30}", re.ASCII)
_DECIMAL = re.compile(r"-?\d{1,30}\.\d{1,30}", re.ASCII)
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def plain_value(text: str) -> Any:
    """Unquoted text becomes a number only if it would be written back the same.

    So `no`, `010` and `1.10` stay as typed, and a field that wants a number converts them itself.
    """
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text) and str(int(text)) == text:
        return int(text)
    if _DECIMAL.fullmatch(text) and repr(float(text)) == text:
        return float(text)
    return text


@dataclass(frozen=True)
class Document:
    data: Any
    name: str
    text: str = ""

    def error(self, place: Place, cause: str, remedy: str = "") -> InputError:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).removeprefix(".")
        line = self._line_of(place) if place else None
        return InputError(cause, remedy, file=f"{self.name}:{line}" if line else self.name, place=path)

    def _line_of(self, place: Place) -> int | None:
        try:
            # JSON is YAML too, but for its tabs.
            node, line = yaml.compose(self.text.replace("\t", " "), _Loader), None
        except yaml.YAMLError:
            return None
        for step in place:
            if not (found := _child(node, step)):
                break
            line, node = found[0].start_mark.line + 1, found[1]
        return line


def _child(node: yaml.Node | None, step: str | int) -> tuple[yaml.Node, yaml.Node] | None:
    """The node that marks the step's line, and its value. A list of named entries is entered by name."""
    if isinstance(node, yaml.MappingNode):
        return next((pair for pair in node.value if pair[0].value == step), None)
    if isinstance(node, yaml.SequenceNode):
        for index, entry in enumerate(node.value):
            if index == step or ((name := _child(entry, "name")) and name[1].value == step):
                return entry, entry
    return None


def read_document(path: Path) -> Document:
    text, name = read_text(path), str(path)
    if not text.strip():
        raise InputError("the file is empty", "Write the document into it.", file=name)
    suffix = path.suffix.lower()
    is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip().startswith("{"))
    return Document(_parse_json(text, name) if is_json else _parse_yaml(text, name), name, text)


def _too_deep(name: str) -> InputError:
    return InputError(f"values are nested more than {MOST_DEPTH} deep", "Flatten them.", file=name)


def _parse_json(text: str, name: str) -> Any:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            _parse_yaml(text.replace("\t", " "), name)  # raises the same complaint, with its line
            raise InputError("a key is given twice", "Remove or rename one.", file=name)
        return mapping

    try:
        data = json.loads(
            text,
            object_pairs_hook=without_duplicates,
            parse_float=plain_value,
            parse_int=plain_value,
            parse_constant=str,
        )
    except RecursionError:
        raise _too_deep(name) from None
    except json.JSONDecodeError as error:
        here, before = text[error.pos :].lstrip(), text[: error.pos + 1].rstrip("]} \n\t")
        if here.startswith(("//", "/*", "#")):
            remedy = "JSON has no comments. Remove this one, or write the file as YAML."
        elif before.endswith(",") and here.lstrip(", \n\t").startswith(("}", "]")):
            remedy = "Remove the comma before the closing bracket."
        else:
            remedy = "Check the quotes, commas and brackets there."
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"not valid JSON: {error.msg}", remedy, file=name, place=place) from None
    check_depth(data, name)
    return data


def check_depth(data: Any, name: str) -> None:
    level = [data]
    for _ in range(MOST_DEPTH):
        containers = [value for value in level if isinstance(value, (dict, list))]
        level = [entry for value in containers for entry in (value.values() if isinstance(value, dict) else value)]
    if level:
        raise _too_deep(name)


def _parse_yaml(text: str, name: str) -> Any:
    try:
        # The event stream is flat, so depth is checked before anything recurses.
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH:
                raise _too_deep(name)
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        remedy = "Check the indentation. Put quotes around text that starts with '{{' or holds ': '."
        raise InputError(f"not valid YAML: {error.problem}", remedy, file=name, place=place) from None
    except yaml.YAMLError as error:
        raise InputError(f"not valid YAML: {error}", "Remove the character.", file=name) from None
    return None if root is None else _YamlValues(name, len(text) + MOST_ALIASED_VALUES).build(root, 0)


class _YamlValues:
    """Builds plain values only: no tag can reach a Python object."""

    def __init__(self, name: str, budget: int) -> None:
        self._name, self._budget = name, budget

    def _error(self, node: yaml.Node, cause: str, remedy: str) -> InputError:
        return InputError(cause, remedy, file=self._name, place=f"line {node.start_mark.line + 1}")

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._budget -= 1
        if self._budget < 0:
            raise self._error(node, f"aliases expand to over {MOST_ALIASED_VALUES:,} values", "Use fewer.")
        if depth > MOST_DEPTH:
            raise _too_deep(self._name)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self._error(node, f"the tag {node.tag!r} is not supported", "Put the value in quotes.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else plain_value(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(entry, depth + 1) for entry in node.value]
        return self._mapping(node, depth)

    def _mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value_node in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "YAML reads '{{' as nested mappings", "Put quotes around the placeholder.")
            value = self.build(value_node, depth + 1)
            if key.value == "<<" and not key.style:
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise self._error(key, "'<<' merges mappings only", "Point the alias at a mapping.")
                    merged = {**source, **merged}
            elif key.value in own:
                raise self._error(key, f"the key {key.value!r} is given twice", "Remove or rename one.")
            else:
                own[key.value] = value
        return {**merged, **own}

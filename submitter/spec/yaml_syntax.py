"""Builds values from the events of PyYAML's parser, and finds the line of a value.

The loaders of PyYAML and ruamel.yaml change values such as `010` and `1.10`, accept an alias that contains itself, and
read the whole file before a limit can be checked. Working from events also keeps tags from reaching Python objects.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import yaml

from ..errors import InputError
from .text import MAX_BYTES
from .values import MAX_DEPTH, MAX_VALUES, Place, duplicate_key, pasting_remedy, plain_value, too_deep, too_many_values

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TEXT_TAG = "tag:yaml.org,2002:str"
_TAGS = {None, *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map"))}
_ENDS = (yaml.SequenceEndEvent, yaml.MappingEndEvent, yaml.StreamEndEvent)
_USE_QUOTES = "Put quotes around text that starts with a character such as {{, *, ! or %, or that holds ': '."


def parse(text: str, name: str) -> Any:
    if unprintable := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, unprintable.start()) + 1
        cause = f"not valid YAML: it holds the character U+{ord(unprintable[0]):04X}"
        raise InputError(cause, "Remove it.", file=name, place=f"line {line}")
    try:
        return _Builder(text, name).document()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # the parser reads ahead, so its own limit may come first
            raise too_deep(name) from None
        mark: Any = error.problem_mark or error.context_mark
        remedy = pasting_remedy(text, mark.line + 1) or _remedy(str(error.problem), text[mark.index : mark.index + 1])
        place = f"line {mark.line + 1}, column {mark.column + 1}"
        raise InputError(f"not valid YAML: {error.problem}", remedy, file=name, place=place) from None


def _remedy(problem: str, character: str) -> str:
    if character == "\t":
        return "Indent with spaces, not tabs."
    if "escape" in problem or "hexdecimal" in problem:
        return "Within double quotes, write a backslash twice. Single quotes keep it as it is."
    return f"Check the indentation. {_USE_QUOTES}"


class _Anchored(NamedTuple):
    value: Any
    value_count: int
    character_count: int


class _Builder:
    def __init__(self, text: str, name: str) -> None:
        self._name = name
        self._next_event = _Loader(text).get_event
        self._anchors: dict[str, _Anchored] = {}
        self._values = self._characters = 0

    def _error(self, event: Any, cause: str, remedy: str) -> InputError:
        return InputError(cause, remedy, file=self._name, place=f"line {event.start_mark.line + 1}")

    def document(self) -> Any:
        data = None
        self._next_event()
        while not isinstance(start := self._next_event(), _ENDS):
            # A stray `---` at either end makes an empty document, which does no harm.
            if (value := self._value(self._next_event(), 0)) is not None:
                if data is not None:
                    raise self._error(start, "a second document starts here", "Keep one in each file.")
                data = value
            self._next_event()
        return data

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._aliased(event)
        if event.tag not in _TAGS:
            raise self._error(event, f"the tag {event.tag!r} is not supported", _USE_QUOTES)
        values, characters = self._values, self._characters
        self._values += 1
        if self._values > MAX_VALUES:
            raise too_many_values(self._name)
        if isinstance(event, yaml.ScalarEvent):
            self._characters += len(event.value)
            value = event.value if event.style or event.tag == _TEXT_TAG else plain_value(event.value)
        elif depth >= MAX_DEPTH:
            raise too_deep(self._name)
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth + 1)
        else:
            value = []
            while not isinstance(entry := self._next_event(), _ENDS):
                value.append(self._value(entry, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, self._values - values, self._characters - characters)
        return value

    def _aliased(self, event: Any) -> Any:
        if not (anchored := self._anchors.get(event.anchor)):
            raise self._error(event, f"the alias *{event.anchor} refers to no complete value above it", _USE_QUOTES)
        self._values += anchored.value_count
        self._characters += anchored.character_count
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            cause = f"aliases expand past the limit of {MAX_VALUES:,} values or {MAX_BYTES >> 20} MB"
            raise self._error(event, cause, "Use fewer.")
        return anchored.value

    def _mapping(self, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        while not isinstance(event := self._next_event(), _ENDS):
            key = self._key(event)
            if key in own:
                raise duplicate_key(self._name, key, event.start_mark.line + 1)
            value = self._value(self._next_event(), depth)
            if key != "<<" or getattr(event, "style", None):
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self._error(event, "'<<' merges mappings only", "Point the alias at a mapping.")
                merged.update({key: entry for key, entry in source.items() if key not in merged})
        return merged | own if merged else own

    def _key(self, event: Any) -> str:
        """Read a mapping's key, which always stays text."""
        if isinstance(event, yaml.MappingStartEvent):
            raise self._error(event, "YAML reads '{{' as nested mappings", "Put quotes around the placeholder.")
        if isinstance(event, yaml.ScalarEvent) and not event.anchor and not event.tag:
            self._characters += len(event.value)
            return event.value
        if not isinstance(key := self._value(event, MAX_DEPTH - 1), str):
            raise self._error(event, "a key must be text", "Put quotes around it.")
        return key


def line_of(text: str, keys: Place) -> int | None:
    """Follow `keys` as far as they exist, and return the line of the last one found. Aliases are not followed."""
    events: Iterator[Any] = yaml.parse(text, _Loader)
    line, value = None, next((event for event in events if isinstance(event, yaml.CollectionStartEvent)), None)
    for step in keys:
        if not (entry := _entry(events, value, step)):
            break
        line, value = entry[0].start_mark.line + 1, entry[1]
    return line


def _entry(events: Iterator[Any], container: Any, step: str | int) -> tuple[Any, Any] | None:
    """Find an entry in the list or mapping that has just started, and return the events of its key and its value."""
    for key in count() if isinstance(container, yaml.CollectionStartEvent) else ():
        start = value = next(events)
        if isinstance(start, _ENDS):
            break
        if isinstance(container, yaml.MappingStartEvent):
            key, value = getattr(start, "value", key), next(events)
        if key == step:
            return start, value
        depth = int(isinstance(value, yaml.CollectionStartEvent))
        while depth:
            event = next(events)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, _ENDS)
    return None

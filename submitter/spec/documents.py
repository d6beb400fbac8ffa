"""Reads a JSON or YAML file into a document, whose errors give the line of the bad value."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from ..collector import collector_paused
from ..errors import InputError, cause_and_remedy
from . import json_syntax
from .text import NotUnicode, read_text
from .values import Place, check_size, pasting_remedy

YAML_SUFFIXES = (".yaml", ".yml")
_MAX_MESSAGE_LENGTH = 600
T = TypeVar("T")


@dataclass(frozen=True)
class Document:
    """Parsed data, with the name and text of the file that it came from."""

    data: Any
    name: str
    text: str = ""
    is_json: bool = True

    def error(self, place: Place, cause: str, remedy: str = "") -> InputError:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).removeprefix(".")
        line = _syntax(self.is_json).line_of(self.text, self._keys_to(place)) if self.text and place else None
        if line and not self.is_json and (pasted := pasting_remedy(self.text, line)):
            remedy = f"{remedy} {pasted}"
        file = f"{self.name}:{line}" if line else self.name
        return InputError(_shortened(cause), _shortened(remedy), file=file, place=_shortened(path))

    def convert(self, place: Place, function: Callable[..., T], *args: Any) -> T:
        """Call a parser or validator, and report its ValueError as an error at `place`."""
        try:
            return function(*args)
        except ValueError as error:
            raise self.error(place, *cause_and_remedy(error)) from None

    def _keys_to(self, place: Place) -> Place:
        """Return the keys and indices that lead to a place. The name of an entry in a list becomes its index."""
        keys, value = [], self.data
        for step in place:
            if isinstance(value, list) and isinstance(step, str):
                names = [str(entry.get("name")) if isinstance(entry, dict) else None for entry in value]
                step = names.index(step) if step in names else step
            keys.append(step)
            try:
                value = value[step]
            except (LookupError, TypeError):
                break
        return keys


def read_document(path: Path) -> Document:
    """Read a file as JSON or YAML, going by its extension or else by how it starts."""
    try:
        return _parse(read_text(path), path)
    except NotUnicode as error:
        # Bytes of another encoding do no harm in comments.
        try:
            document = _parse(error.legible, path)
        except InputError:
            raise error from None
        if "\ufffd" in json.dumps(document.data, ensure_ascii=False):
            raise
        return document


@collector_paused()
def _parse(text: str, path: Path) -> Document:
    name, suffix = str(path), path.suffix.lower()
    if not text or text.isspace():
        raise InputError("the file is empty", "Write the document into it.", file=name)
    is_json = suffix == ".json" or (suffix not in YAML_SUFFIXES and text.lstrip().startswith(("{", "//", "/*")))
    data = _syntax(is_json).parse(text, name)
    check_size(data, name)
    return Document(data, name, text, is_json)


def _syntax(is_json: bool) -> ModuleType:
    if is_json:
        return json_syntax
    from . import yaml_syntax

    return yaml_syntax


def _shortened(text: str) -> str:
    half = _MAX_MESSAGE_LENGTH // 2
    return text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:half]} ... {text[-half:]}"

"""JSON and YAML documents that can say on which line a value stands."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..collector import collector_paused
from ..errors import InputError
from . import json_syntax
from .text import NotUnicode, read_text
from .values import Place, check_shape, pasting_remedy

__all__ = ["Document", "Place", "read_document"]

YAML_SUFFIXES = (".yaml", ".yml")
_LONGEST_SHOWN = 600


class Syntax(Protocol):
    def parse(self, text: str, name: str) -> Any: ...

    def line_of(self, text: str, route: Place) -> int | None: ...


@dataclass(frozen=True)
class Document:
    data: Any
    name: str
    text: str = ""
    is_json: bool = True

    def error(self, place: Place, cause: str, remedy: str = "") -> InputError:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).removeprefix(".")
        line = _syntax(self.is_json).line_of(self.text, self._route(place)) if self.text and place else None
        if line and not self.is_json and (pasted := pasting_remedy(self.text, line)):
            remedy = f"{remedy} {pasted}"
        file = f"{self.name}:{line}" if line else self.name
        return InputError(_shortened(cause), _shortened(remedy), file=file, place=_shortened(path))

    def _route(self, place: Place) -> Place:
        """The keys and indices that lead to a place, in which a list of named entries is entered by name."""
        route, value = [], self.data
        for step in place:
            if isinstance(value, list) and isinstance(step, str):
                names = [str(entry.get("name")) if isinstance(entry, dict) else None for entry in value]
                step = names.index(step) if step in names else step
            route.append(step)
            try:
                value = value[step]
            except (LookupError, TypeError):
                break
        return route


def read_document(path: Path) -> Document:
    try:
        return _parse(read_text(path), path)
    except NotUnicode as refusal:
        # Bytes of another encoding do no harm in comments.
        try:
            document = _parse(refusal.legible, path)
        except InputError:
            raise refusal from None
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
    check_shape(data, name)
    return Document(data, name, text, is_json)


def _syntax(is_json: bool) -> Syntax:
    if is_json:
        return json_syntax
    from . import yaml_syntax

    return yaml_syntax


def _shortened(text: str) -> str:
    half = _LONGEST_SHOWN // 2
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:half]} ... {text[-half:]}"

"""A model file's `matrix`: the settings that it varies, and the chunks that it gives the pipeline's nodes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..model_base import Model

# Private-use characters, which no setting holds. A placeholder could not be told from the user's own braces.
_MARK = re.compile("\ue000(.*?)\ue001")


def mark(field: str) -> str:
    """Return text that stands for a field of the matrix in a setting."""
    return f"\ue000{field}\ue001"


def fields_in(value: Any) -> list[str]:
    """List the fields of the matrix that are marked in nested data."""
    return _MARK.findall(json.dumps(value, ensure_ascii=False, default=str))


@dataclass(frozen=True)
class Sweep:
    """The variants of a model that one `train` node trains, a chunk for each."""

    matrix: Mapping[str, list[Any]]
    variants: list[Model[Any, Any]]
    varied: Mapping[str, Mapping[str, Any]]
    """By section: the settings that differ between variants, with a `mark` for each field."""

    def templates(self, section: str) -> dict[str, Any]:
        """Return a section's varied settings as a node's `args`, with `{{ item.FIELD }}` in them."""
        return {
            name: map_text(lambda text: _MARK.sub(r"{{ item.\1 }}", escape_placeholders(text)), self._typed(value))
            for name, value in self.varied[section].items()
        }

    def _typed(self, value: Any) -> Any:
        """Write a mapping as JSON text if a number goes into it, because a placeholder alone gives text."""
        if not isinstance(value, dict):
            return value
        text = plain = json.dumps(value, ensure_ascii=False)
        for field, values in self.matrix.items():
            if not any(type(one) is str for one in values):
                text = text.replace(f'"{mark(field)}"', mark(field))
        return value if text == plain else text

    def only(self, fields: Iterable[str]) -> dict[str, list[Any]]:
        """Return the part of the matrix with these fields."""
        wanted = set(fields)
        return {field: values for field, values in self.matrix.items() if field in wanted}


def map_text(change: Callable[[str], str], value: Any) -> Any:
    """Copy nested data, with each string changed."""
    if isinstance(value, dict):
        return {key: map_text(change, entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [map_text(change, entry) for entry in value]
    if not isinstance(value, str):
        return value
    return value if (changed := change(value)) == value else changed  # A number that is kept as typed stays one.


def escape_placeholders(value: Any) -> Any:
    """Escape `{{` in the user's values, so that planning does not expand them a second time."""
    return map_text(lambda text: text.replace("{{", "{{ '{{' }}"), value)

"""A plugin's own JSON or YAML file, read as pipeline files are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .documents import Document
from .params import fill_values
from .validation import ModelT, validate


@dataclass(frozen=True)
class SettingsFile:
    """A fault is an InputError with file, line, cause and remedy."""

    _document: Document

    def check(self, model: type[ModelT]) -> ModelT:
        return validate(model, self._document.data, self._document, lenient=True)

    def check_section(self, section: str, values: Mapping[str, Any], model: type[ModelT]) -> ModelT:
        """`values` stand in for what the file has under the key `section`."""
        return validate(model, dict(values), self._document, [section], lenient=True)

    def fill_section(self, section: str, values: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
        """Replaces each `{{ params.P }}`. One that stands alone keeps its parameter's type."""
        return dict(fill_values(self._document, dict(values), params, [section]))

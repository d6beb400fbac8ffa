"""`{{ name }}` in users' text. Nothing here is evaluated: a placeholder is a name, or quoted literal text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..names import suggest
from .fields import as_text

LITERAL_BRACES = "For literal braces, write {{ '{{' }}."
_OPENING = re.compile(r"\{\{(?!\{)")
_QUOTED = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)")\s*\}\}""")
_WHOLE_PARAM = re.compile(r"\{\{\s*params\.([^{}]*)\}\}")


class Placeholder(NamedTuple):
    name: str


def scan(text: str) -> Iterator[str | Placeholder]:
    """Raises ValueError, whose last sentence is the remedy."""
    position = 0
    while opening := _OPENING.search(text, position):
        yield text[position : opening.start()]
        if quoted := _QUOTED.match(text, opening.end()):
            yield quoted[1] or quoted[2] or ""
            position = quoted.end()
            continue
        end = text.find("}}", opening.end())
        if end < 0:
            raise ValueError(
                f"{text[opening.start() : opening.start() + 40]!r} is never closed with '}}}}'. {LITERAL_BRACES}"
            )
        yield Placeholder(text[opening.end() : end].strip())
        position = end + 2
    yield text[position:]


def param_value(name: str, params: Mapping[str, Any]) -> Any:
    if name not in params:
        raise ValueError(f"unknown parameter {name!r}. {suggest(name, params)}")
    if params[name] is None:
        raise ValueError(f"the parameter {name!r} has no value. Give one with --set {name}=VALUE")
    return params[name]


def param_text(name: str, params: Mapping[str, Any]) -> str:
    value = param_value(name, params)
    if isinstance(value, (list, dict)):
        raise ValueError(
            f"the parameter {name!r} is not a single value, so it cannot stand in text. "
            "Use it as a whole word of a command list, or as items."
        )
    return as_text(value)


def whole_param(text: Any) -> str | None:
    """The parameter's name, if the text is that placeholder and nothing else."""
    match = _WHOLE_PARAM.fullmatch(text) if isinstance(text, str) else None
    return match[1].rstrip() if match else None


def fill_params(text: str, params: Mapping[str, Any]) -> Any:
    """For settings that are fixed at planning. A lone placeholder keeps the parameter's type."""
    if (name := whole_param(text)) is not None:
        return param_value(name, params)
    filled = []
    for part in scan(text):
        if isinstance(part, Placeholder):
            if not part.name.startswith("params."):
                raise ValueError(f"{{{{ {part.name} }}}} is not known at planning. Use only parameters here.")
            part = param_text(part.name.removeprefix("params."), params)
        filled.append(part)
    return "".join(filled)

"""Renders job scripts. Users' text is only ever a value here, never a template."""

from __future__ import annotations

import re
import shlex
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def _directive_value(text: str) -> str:
    """Directives are split at spaces and end at `#`, but no shell reads them."""
    if re.search(r"""[\s#'"\\]""", text):
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return text


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("submitter_templates", "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(quote=shlex.quote, shell=shlex.join, directive=_directive_value)
    return environment


def render_template(name: str, **values: Any) -> str:
    return _environment().get_template(name).render(**values)

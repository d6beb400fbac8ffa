"""Renders job scripts. A pipeline's text is only ever a value here, never a template."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, DictLoader, Environment, PackageLoader, PrefixLoader, StrictUndefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import InputError

BUILT_IN = "submitter_templates"


def _directive_value(text: str) -> str:
    """Directives are split at spaces and end at `#`, but no shell reads them."""
    if re.search(r"""[\s#'"\\]""", text):
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return text


@cache
def environment(package: str = BUILT_IN, overrides: tuple[tuple[str, str], ...] = ()) -> Environment:
    """An override reaches the template that it replaces as `default/NAME`."""
    shipped = ChoiceLoader([PackageLoader(name, ".") for name in dict.fromkeys((package, BUILT_IN))])
    made = ImmutableSandboxedEnvironment(
        loader=ChoiceLoader([DictLoader(dict(overrides)), shipped, PrefixLoader({"default": shipped})]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    made.filters.update(quote=shlex.quote, shell=shlex.join, directive=_directive_value)
    return made


def render_template(package: str, overrides: Mapping[str, str], name: str, /, **values: Any) -> str:
    try:
        return environment(package, tuple(overrides.items())).get_template(name).render(**values)
    except Exception as error:  # a site's expressions can raise anything
        if not overrides:
            raise
        raise InputError(f"{name} cannot be rendered: {error}", "Correct the profile's template.") from None

"""A profile's own job templates. Their text is frozen into the plan, like everything else."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import (
    ChoiceLoader,
    DictLoader,
    Environment,
    PackageLoader,
    PrefixLoader,
    StrictUndefined,
    TemplateSyntaxError,
)
from jinja2.nodes import Filter
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import InputError
from ..names import suggest
from ..spec.documents import Document
from ..spec.text import read_text


def read_overrides(files: Mapping[str, str], package: str, profile: Document) -> dict[str, str]:
    shipped = [name for name in environment(package).list_templates("j2") if not name.startswith("default/")]
    texts = {}
    for name, file in files.items():
        if name not in shipped:
            raise profile.error(["options", "templates", name], f"unknown template {name!r}", suggest(name, shipped))
        path = Path(profile.name).parent / os.path.expanduser(file)
        texts[name] = read_text(path)
        _check_syntax(environment(package), texts[name], path)
    return texts


def _check_syntax(jinja: Environment, text: str, path: Path) -> None:
    """Only parses, since compiling would work out the template's constant expressions."""
    try:
        filters = list(jinja.parse(text).find_all(Filter))
    except TemplateSyntaxError as error:
        cause, place = str(error.message), f"line {error.lineno}"
        raise InputError(cause, "Correct the Jinja2 syntax.", file=path, place=place) from None
    except RecursionError:
        raise InputError("the template is nested too deeply", "Flatten it.", file=path) from None
    for use in filters:
        if use.name not in jinja.filters:
            remedy = suggest(use.name, jinja.filters)
            raise InputError(f"unknown filter {use.name!r}", remedy, file=path, place=f"line {use.lineno}")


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

"""Renders the Jinja2 templates of job scripts, and reads the templates with which a profile overrides them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.nodes import Filter
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import InputError
from ..names import suggest
from ..spec.documents import Document
from ..spec.text import read_text

BUILT_IN = "submitter_templates"


def render_template(package: str, overrides: Mapping[str, str], name: str, /, **values: Any) -> str:
    try:
        return _environment(package, tuple(overrides.items())).get_template(name).render(**values)
    except Exception as error:  # a site's expressions can raise anything
        if not overrides:
            raise
        raise InputError(f"{name} cannot be rendered: {error}", "Correct the profile's template.") from None


def read_overrides(files: Mapping[str, str], package: str, profile: Document) -> dict[str, str]:
    """Read and check a profile's own templates, so that their text can be stored in the plan."""
    shipped = [name for name in _environment(package).list_templates("j2") if not name.startswith("default/")]
    texts = {}
    for name, file in files.items():
        if name not in shipped:
            raise profile.error(["options", "templates", name], f"unknown template {name!r}", suggest(name, shipped))
        path = Path(profile.name).parent / os.path.expanduser(file)
        texts[name] = read_text(path)
        _check_syntax(_environment(package), texts[name], path)
    return texts


def _check_syntax(environment: jinja2.Environment, text: str, path: Path) -> None:
    """Check a template by parsing it. Compiling it would evaluate its constant expressions."""
    try:
        filters = list(environment.parse(text).find_all(Filter))
    except jinja2.TemplateSyntaxError as error:
        cause, place = str(error.message), f"line {error.lineno}"
        raise InputError(cause, "Correct the Jinja2 syntax.", file=path, place=place) from None
    except RecursionError:
        raise InputError("the template is nested too deeply", "Flatten it.", file=path) from None
    for use in filters:
        if use.name not in environment.filters:
            remedy = suggest(use.name, environment.filters)
            raise InputError(f"unknown filter {use.name!r}", remedy, file=path, place=f"line {use.lineno}")


@cache
def _environment(package: str, overrides: tuple[tuple[str, str], ...] = ()) -> jinja2.Environment:
    """Make the sandbox in which templates run. An override can extend the original as `default/NAME`."""
    shipped = jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in dict.fromkeys((package, BUILT_IN))])
    loaders = [jinja2.DictLoader(dict(overrides)), shipped, jinja2.PrefixLoader({"default": shipped})]
    environment = ImmutableSandboxedEnvironment(
        loader=jinja2.ChoiceLoader(loaders),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(quote=shlex.quote, shell=shlex.join, directive=_quote_directive)
    return environment


def _quote_directive(text: str) -> str:
    """Quote a value for a scheduler directive. Directives split at spaces and end at `#`, but no shell reads them."""
    if re.search(r"""[\s#'"\\]""", text):
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return text

"""A profile's own job templates. Their text is frozen into the plan, like everything else."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from jinja2 import Environment, TemplateSyntaxError
from jinja2.nodes import Filter

from ..engine.rendering import environment
from ..errors import InputError
from ..pipeline.documents import Document
from ..spelling import suggest
from ..text import read_text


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

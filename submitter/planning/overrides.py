"""A profile's own job templates. Their text is frozen into the plan, like everything else."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from jinja2 import TemplateSyntaxError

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
        path = Path(profile.name).parent / Path(file).expanduser()
        texts[name] = read_text(path)
        try:
            environment(package).compile(texts[name])
        except TemplateSyntaxError as error:
            raise InputError(
                str(error.message), "Correct the Jinja2 syntax.", file=path, place=f"line {error.lineno}"
            ) from None
    return texts

"""Finds engines, stages, commands and file readers by entry point."""

from __future__ import annotations

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from .errors import InputError
from .spelling import suggest


@cache
def installed(kind: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"dag_submitter.{kind}s")}


def load_plugin(kind: str, name: str) -> Any:
    entries = installed(kind)
    if name not in entries:
        raise InputError(f"unknown {kind} {name!r}", suggest(name, entries))
    try:
        return entries[name].load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"the {kind} {name!r} cannot be loaded: {error}", "Reinstall the package that provides it."
        ) from error

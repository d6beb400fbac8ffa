"""Finds engines, stages, commands and file readers by entry point."""

from __future__ import annotations

import re
import shlex
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, distribution, entry_points
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .errors import InputError
from .names import suggest

if TYPE_CHECKING:
    from .engine.base import Engine
    from .stage import Stage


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


def load_stage(name: str) -> type[Stage[Any]]:
    stage: type[Stage[Any]] = load_plugin("stage", name)
    return stage


def engine_class(name: str) -> type[Engine]:
    engine: type[Engine] = load_plugin("engine", name)
    return engine


def node_option_names() -> set[str]:
    """The node options of every installed engine."""
    names: set[str] = set()
    for name in installed("engine"):
        # A broken plugin is reported to those who use it, not to everyone.
        with suppress(InputError):
            names.update(engine_class(name).NodeOptions.__dataclass_fields__)
    return names


def install_hint(extra: str) -> str:
    """Names the extra's requirements, because an index may hold a stranger's package under this distribution's name."""
    installed = distribution("dag-submitter")
    marker = re.compile(rf"""\s*;\s*extra == ["']{re.escape(extra)}["']""")
    requirements = [marker.sub("", line) for line in installed.requires or () if marker.search(line)]
    command = shlex.join([*_installer(installed.read_text("INSTALLER") or ""), *requirements])
    return f"Install the {extra} extra: {command}"


def _installer(installed_by: str) -> list[str]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    if installed_by.strip() == "uv":
        return ["uv", "pip", "install", "--python", sys.executable]
    return ["pip", "--python", sys.executable, "install"]

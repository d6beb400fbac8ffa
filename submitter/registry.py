"""Finds and loads the installed plugins, and tells users how to install the extras that some of them need."""

from __future__ import annotations

import re
import shlex
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, distribution, entry_points
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

from .errors import InputError
from .names import suggest

if TYPE_CHECKING:
    from .engine.base import Engine
    from .stage import Stage


@cache
def installed(kind: str) -> dict[str, EntryPoint]:
    """Return the entry points of one kind of plugin: "engine", "stage", "command" or "reader"."""
    return {entry.name: entry for entry in entry_points(group=f"dag_submitter.{kind}s")}


def load_plugin(kind: str, name: str) -> Any:
    entries = installed(kind)
    if name not in entries:
        raise InputError(f"unknown {kind} {name!r}", suggest(name, entries))
    try:
        return entries[name].load()
    except (ImportError, AttributeError) as error:
        cause = f"the {kind} {name!r} cannot be loaded: {error}"
        raise InputError(cause, "Reinstall the package that provides it.") from error


def load_stage(name: str) -> type[Stage[Any]]:
    return cast("type[Stage[Any]]", load_plugin("stage", name))


def engine_class(name: str) -> type[Engine]:
    return cast("type[Engine]", load_plugin("engine", name))


def node_option_names() -> set[str]:
    """Return the names of the node options of every installed engine."""
    names: set[str] = set()
    for name in installed("engine"):
        # A broken engine must not stop those who use another one.
        with suppress(InputError):
            names.update(engine_class(name).NodeOptions.__dataclass_fields__)
    return names


def install_hint(extra: str) -> str:
    """Return a sentence with the command that installs an extra."""
    package = distribution("dag-submitter")
    marker = re.compile(rf"""\s*;\s*extra == ["']{re.escape(extra)}["']""")
    # Not `dag-submitter[extra]`, because a package index may hold someone else's package under that name.
    requirements = [marker.sub("", line) for line in package.requires or () if marker.search(line)]
    command = shlex.join([*_install_command(package.read_text("INSTALLER") or ""), *requirements])
    return f"Install the {extra} extra: {command}"


def _install_command(installed_by: str) -> list[str]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    if installed_by.strip() == "uv":
        return ["uv", "pip", "install", "--python", sys.executable]
    return ["pip", "--python", sys.executable, "install"]

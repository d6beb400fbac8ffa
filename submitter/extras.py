"""Says how to add one of this distribution's extras to the running installation."""

from __future__ import annotations

import re
import shlex
import sys
from importlib.metadata import distribution
from importlib.util import find_spec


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

"""Runs Graphviz's `dot` layout, which the PyGraphviz wheel holds, in a process of its own.

Graphviz is not thread-safe, cannot be interrupted and writes to standard error, none of which suits a server.
"""

from __future__ import annotations

import json
import subprocess
import sys
from functools import lru_cache
from typing import Any

from ..errors import SubmitError
from ..interpreter import module_command

_SYSTEM_LIBRARIES = (
    "Graphviz needs the system's X11 and GLib libraries, but no display: "
    "`apt install libxrender1 libxext6 libglib2.0-0 libexpat1`, or `dnf install libXrender libXext glib2 expat`."
)


class LayoutError(SubmitError):
    """The graph cannot be drawn."""

    def __init__(self, cause: str, remedy: str = "`submit graph` writes it as DOT or Mermaid.") -> None:
        super().__init__(f"The graph cannot be drawn: {cause}. {remedy}")


@lru_cache(maxsize=32)
def run_dot(source: str, time_limit_s: float | None) -> dict[str, Any]:
    """Lay out a graph in the DOT language, and return Graphviz's `json0` output. Callers share the result."""
    argv = module_command(sys.executable, __name__)
    try:
        done = subprocess.run(argv, input=source, capture_output=True, text=True, timeout=time_limit_s)
    except subprocess.TimeoutExpired:
        remedy = "`submit graph --format svg` has no time limit."
        raise LayoutError(f"its layout takes over {time_limit_s:g} seconds", remedy) from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"Graphviz ended with code {done.returncode}"
        raise LayoutError(cause, _SYSTEM_LIBRARIES) if "shared object" in cause else LayoutError(cause)
    layout: dict[str, Any] = json.loads(done.stdout)
    return layout


def main() -> None:
    from pygraphviz import AGraph

    sys.stdout.buffer.write(AGraph(string=sys.stdin.read()).draw(format="json0", prog="dot"))

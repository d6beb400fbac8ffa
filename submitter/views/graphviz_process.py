"""Runs Graphviz's `dot` layout, which the PyGraphviz wheel holds, in a process of its own.

Graphviz is not thread-safe, cannot be interrupted and writes to standard error, none of which suits a server.
"""

from __future__ import annotations

import json
import logging
import subprocess
import sys
from functools import lru_cache
from typing import Any

from ..errors import SubmitError
from ..interpreter import module_command

logger = logging.getLogger(__name__)

_NOT_INSTALLED = 69


class LayoutError(SubmitError):
    """The graph cannot be drawn."""

    def __init__(self, cause: str, remedy: str = "`submit graph` writes it as DOT or Mermaid.") -> None:
        super().__init__(f"The graph cannot be drawn: {cause}. {remedy}")


@lru_cache(maxsize=32)
def run_dot(source: str, time_limit_s: float | None) -> dict[str, Any] | None:
    """Lay out a graph in the DOT language, and return Graphviz's `json0` output. Callers share the result.

    Returns None if Graphviz is not installed, or lacks a system library.
    """
    argv = module_command(sys.executable, __name__)
    try:
        done = subprocess.run(argv, input=source, capture_output=True, text=True, timeout=time_limit_s)
    except subprocess.TimeoutExpired:
        remedy = "`submit graph --format svg` has no time limit."
        raise LayoutError(f"its layout takes over {time_limit_s:g} seconds", remedy) from None
    if done.returncode == _NOT_INSTALLED:
        logger.info("drawing the graph without Graphviz: %s", done.stderr.strip())
        return None
    if done.returncode:
        raise LayoutError(done.stderr.strip().rpartition("\n")[2] or f"Graphviz ended with code {done.returncode}")
    layout: dict[str, Any] = json.loads(done.stdout)
    return layout


def main() -> None:
    try:
        from pygraphviz import AGraph
    except ImportError as error:
        print(error, file=sys.stderr)
        sys.exit(_NOT_INSTALLED)
    sys.stdout.buffer.write(AGraph(string=sys.stdin.read()).draw(format="json0", prog="dot"))

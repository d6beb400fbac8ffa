"""Command lines that start a part of this package in another process."""

from __future__ import annotations

import os

LIBRARY = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
"""The folder that holds this package."""


def module_command(python: str, module: str) -> list[str]:
    """Build a command that calls a module's `main`. Unlike `python -m`, it imports nothing from the current folder."""
    drop_current_folder = "import sys; sys.path[:] = filter(None, sys.path)"
    return [python, "-c", f"{drop_current_folder}; from {module} import main; main()"]


def runner_command(python: str, module: str, library: str = LIBRARY) -> list[str]:
    """Build a command that starts faster, without `site`, for a module that needs only the standard library."""
    start = f"import sys; sys.path.append(sys.argv.pop(1)); from {module} import main; main()"
    return [python, "-I", "-S", "-c", start, library]

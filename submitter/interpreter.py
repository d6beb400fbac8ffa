"""Command lines that start a part of this package in another process."""

from __future__ import annotations


def module_command(python: str, module: str) -> list[str]:
    """Unlike `python -m`, this keeps a user's `json.py` in the current folder from being imported."""
    drop_current_folder = "import sys; sys.path[:] = filter(None, sys.path)"
    return [python, "-c", f"{drop_current_folder}; from {module} import main; main()"]

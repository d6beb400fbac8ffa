"""Command lines that start a part of this package in another process."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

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


def isolated_command(python: str, module: str, added_path: Sequence[str]) -> list[str]:
    """Build a command that ignores PYTHONHOME, PYTHONPATH and their kin, and finds packages in `added_path` too."""
    add = "added = sys.argv.pop(1).split(os.pathsep); sys.path[:0] = added; list(map(site.addsitedir, added))"
    start = f"from {module} import main; main()"
    if not added_path:
        return [python, "-I", "-c", start]
    return [python, "-I", "-c", f"import os, site, sys; {add}; {start}", os.pathsep.join(added_path)]


def added_python_path() -> list[str]:
    """The folders that this process searches for packages and that `python -I` would not."""
    import site

    folders = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), site.USER_SITE]
    return [path for path in map(os.path.abspath, filter(None, folders)) if path in sys.path]

"""Finds the size and modification time of the files in a node's `inputs`."""

from __future__ import annotations

import glob
import os
import stat

Stamp = tuple[str, int, int]
"""A file's name, size and modification time."""


class InputStamps:
    """A cache of stamps, so that each input is read once however many nodes declare it."""

    def __init__(self, cwd: str, work: str) -> None:
        self._cwd, self._work = cwd, os.path.realpath(work)
        self._cache: dict[str, list[Stamp]] = {}

    def of(self, pattern: str) -> list[Stamp]:
        """Return the stamps of a file, folder or glob. Raises FileNotFoundError if nothing matches."""
        if pattern not in self._cache:
            # A name with brackets in it is tried as a file first, and only then as a glob.
            exists = os.path.exists(os.path.join(self._cwd, pattern))
            names = [pattern] if exists else sorted(glob.glob(pattern, root_dir=self._cwd, recursive=True))
            names = [name for name in names if exists or not self._is_in_work_folder(name)]
            if not names:
                raise FileNotFoundError(2, "nothing is there", os.path.join(self._cwd, pattern))
            self._cache[pattern] = self._walk(names)
        return self._cache[pattern]

    def _is_in_work_folder(self, name: str) -> bool:
        return f"{os.path.realpath(os.path.join(self._cwd, name))}/".startswith(f"{self._work}/")

    def _walk(self, names: list[str]) -> list[Stamp]:
        stamps, visited = [], {self._work}
        for name in names:
            path = os.path.join(self._cwd, name)
            try:
                status = os.stat(path)
            except FileNotFoundError:
                stamps.append((name, -1, 0))
                continue
            if not stat.S_ISDIR(status.st_mode):
                stamps.append((name, status.st_size, status.st_mtime_ns))
            elif (real := os.path.realpath(path)) not in visited:
                visited.add(real)
                entries = sorted(set(os.listdir(path)) - {".submit", "__pycache__"})
                names.extend(os.path.join(name, entry) for entry in entries)
        return stamps

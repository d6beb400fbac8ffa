"""Lists the files in the nodes' `inputs`, with their sizes and times."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping, Sequence
from typing import Protocol

from . import paths
from .plan import InputFile
from .program import Template

Stamp = tuple[str, int, int]
"""A file's name, size and modification time."""


class KnownFiles(Protocol):
    """What earlier runs have learned about the project's files. Paths start from the pipeline's folder."""

    def identify(self, stamps: Sequence[Stamp]) -> list[InputFile]:
        """Recognise the files of one input whose content has been seen before, perhaps with another time."""

    def was_created_by_a_task(self, path: str) -> bool: ...

    def appeared_during_a_run(self, path: str) -> bool: ...


def entry_name(template: Template, values: Mapping[str, str]) -> str:
    """Name one entry of `inputs`, for one chunk. It is the key in `Plan.input_files`."""
    return "".join([part if isinstance(part, str) else paths.escape(values[part[0]]) for part in template])


class InputLister:
    """Lists each input once, however many nodes declare it."""

    def __init__(self, cwd: str, work: str, known: KnownFiles) -> None:
        self._cwd, self._work, self._known = cwd, work, known
        self.files: dict[str, list[InputFile]] = {}

    def of(self, template: Template, values: Mapping[str, str]) -> list[InputFile]:
        """Return the files of a file, folder or glob. Raises FileNotFoundError if nothing matches."""
        if (name := entry_name(template, values)) not in self.files:
            self.files[name] = self._known.identify(list_stamps(template, values, self._cwd, self._work))
        return self.files[name]


def list_stamps(template: Template, values: Mapping[str, str], cwd: str, work: str) -> list[Stamp]:
    """Walk through an input, leaving out the work folder. Raises FileNotFoundError if nothing matches."""
    names: list[str] = []
    for name, matches in paths.find(template, values, cwd).items():
        if matches != [name]:
            inside = f"{os.path.realpath(work)}/"
            matches = [match for match in matches if not f"{_real(cwd, match)}/".startswith(inside)]
        if not matches:
            raise FileNotFoundError(2, "nothing is there", os.path.join(cwd, name))
        names += matches
    stamps: list[Stamp] = []
    visited: set[str] = set()
    for name in names:
        try:
            status = os.stat(path := os.path.join(cwd, name))
        except FileNotFoundError:
            stamps.append((name, -1, 0))
            continue
        if not stat.S_ISDIR(status.st_mode):
            stamps.append((name, status.st_size, status.st_mtime_ns))
            continue
        visited = visited or {os.path.realpath(work)}
        if (real := _real(cwd, name)) not in visited:
            visited.add(real)
            entries = sorted(set(os.listdir(path)) - {".submit", "__pycache__"})
            names.extend(os.path.join(name, entry) for entry in entries)
    return stamps


def _real(cwd: str, name: str) -> str:
    return os.path.realpath(os.path.join(cwd, name))

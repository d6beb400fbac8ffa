"""Lists the files in the nodes' `inputs`, with their sizes and times."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Protocol

from ..errors import InputError
from . import paths
from .chunks import Chunks, chunk_values
from .plan import InputFile, PlannedNode, ancestors, digest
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


def is_shared(template: Template) -> bool:
    """Whether an entry of `inputs` is the same for all chunks."""
    return all(isinstance(part, str) for part in template)


class InputLister:
    """Lists each input once, however many nodes declare it. `nodes` are those that have been planned so far."""

    def __init__(self, cwd: str, work: str, known: KnownFiles, nodes: Sequence[PlannedNode]) -> None:
        self._cwd, self._work, self._known, self._nodes = cwd, work, known, nodes
        self._files: dict[str, list[InputFile]] = {}

    def stamps(self, node: PlannedNode, chunks: Chunks | None) -> tuple[list[Stamp], list[str]]:
        """Return the stamps of the inputs that all chunks share, and a digest of each chunk's own."""

        @cache
        def declared() -> re.Pattern[str]:
            others = (self._nodes[other] for other in ancestors(self._nodes, [*node.needs, *node.needs_each]))
            return paths.matcher((output for other in (node, *others) for output in other.program.outputs), self._cwd)

        def is_made_upstream(path: str) -> bool:
            return self._known.was_created_by_a_task(path) and bool(declared().match(self._absolute(path)))

        def stamps(template: Template, values: Mapping[str, str]) -> list[Stamp]:
            files = self._list(template, values)
            return [(file.path, file.size, file.first_mtime_ns) for file in files if not is_made_upstream(file.path)]

        shared = [stamp for template in filter(is_shared, node.inputs) for stamp in stamps(template, {})]
        own = [template for template in node.inputs if not is_shared(template)]
        if not chunks or not (own or node.chunk_inputs):
            return shared, []

        def digest_of(chunk: int) -> str:
            values = chunk_values(chunks, chunk, node.program.folder)
            found = [stamps(template, values) for template in (*own, *node.stage_inputs_of(chunk))]
            return digest(found) if found else ""

        return shared, list(map(digest_of, range(chunks.total)))

    def _list(self, template: Template, values: Mapping[str, str]) -> list[InputFile]:
        """Return the files of a file, folder or glob. An empty field, as for a single-end sample, names none."""
        if (name := entry_name(template, values)) and name not in self._files:
            try:
                self._files[name] = self._known.identify(list_stamps(template, values, self._cwd, self._work))
            except OSError as error:
                of_item = f" of the item {values['chunk.item']!r}" if "chunk.item" in values else ""
                cause = f"cannot read the input {error.filename!r}{of_item}: {error.strerror}"
                raise InputError(cause, "Correct the path, which starts from the pipeline file's folder.") from None
        return self._files.get(name, [])

    def files(self) -> dict[str, list[InputFile]]:
        """The files of all inputs, with those marked that the run itself may write."""
        if not self._files:
            return {}
        declared = written_paths(self._nodes, self._cwd)

        def marked(file: InputFile) -> InputFile:
            is_written = self._known.appeared_during_a_run(file.path) or declared.match(self._absolute(file.path))
            return file._replace(is_written=True) if is_written else file

        return {name: list(map(marked, files)) for name, files in self._files.items()}

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, path))


def written_paths(nodes: Sequence[PlannedNode], cwd: str) -> re.Pattern[str]:
    """Make an expression for the absolute paths that these nodes declare as outputs, or publish."""
    targets = [output for node in nodes for output in node.program.outputs]
    return paths.matcher([*targets, *(target for node in nodes for target, _ in node.program.publish)], cwd)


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

"""Matches a task's recorded files with its `publish` entries, and copies one into place. The runner imports this."""

from __future__ import annotations

import os
import re
import shutil
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from ..errors import SubmitError
from ..planning import paths
from ..planning.program import Program, Template, is_per_chunk, render
from . import files
from .layout import RunFolder, read_history
from .recording import source_in_folder
from .records import ANY_SIZE, Checker, FileRecord, shown


class CannotPublish(SubmitError):
    """A result cannot be put where `publish` wants it."""


def match(
    program: Program, entry: Sequence[Template], values: Mapping[str, str], cwd: str, *groups: Sequence[FileRecord]
) -> Iterator[tuple[str, FileRecord]]:
    """Yield each destination of one `publish` entry, with its file's record. Each group of records is sorted."""
    destination, source, out = entry[0], source_in_folder(program, entry[1]), values["out"]
    if ["chunk.item"] in destination and paths.leaves_folder(values["chunk.item"]):
        raise CannotPublish(f"the item {values['chunk.item']!r} would lead out of the destination")
    target = paths.as_listed(paths.expand(destination, values)[0].name)
    exact = _inside(render(source, values), out)
    found = list(_below(exact, groups))
    if len(found) == 1 and found[0][1][1] == ANY_SIZE and os.path.islink(f"{out}/{exact}"):
        # A link such as `best`, to another folder of the task's.
        found = (
            list(_below(os.path.relpath(os.path.realpath(f"{out}/{exact}"), os.path.realpath(out)), groups)) or found
        )
    is_named = target.endswith("/") or (not found and not paths.is_plain(source))
    matches = [(os.path.basename(exact) if is_named else "", rest, file) for rest, file in found]
    for pattern in () if found or paths.is_plain(source) else paths.expand(source, values):
        matches += _matching(_inside(pattern.glob, paths.escape(out)), groups)
    if not matches and exact:
        raise CannotPublish(f"the task left no {exact!r} in {out}")
    for name, rest, file in matches:
        if file[1] != ANY_SIZE:
            yield shown(os.path.join(target, name, rest), cwd), file
        elif os.path.islink(f"{out}/{file[0]}"):
            raise CannotPublish(f"{out}/{file[0]} is a link, and not to one of the task's files or folders")


def _inside(path: str, out: str) -> str:
    return paths.as_listed(os.path.normpath(path)[len(out) + 1 :])


def _starting_with(prefix: str, groups: Sequence[Sequence[FileRecord]]) -> Iterator[FileRecord]:
    for group in groups:
        yield from group[bisect_left(group, [prefix]) : bisect_left(group, [f"{prefix}\U0010ffff"])]


def _below(path: str, groups: Sequence[Sequence[FileRecord]]) -> Iterator[tuple[str, FileRecord]]:
    """Yield the file of this name or the files in this folder, each with its path from there."""
    for file in _starting_with(path, groups):
        if not path or file[0][len(path) : len(path) + 1] in ("", "/"):
            yield file[0][len(path) :].lstrip("/"), file


def _matching(glob: str, groups: Sequence[Sequence[FileRecord]]) -> Iterator[tuple[str, str, FileRecord]]:
    """Yield the files that a glob takes in, each with the name that matched and its path from there."""
    wanted = glob.split("/")
    for file in _starting_with(re.split(r"[*?\[]", glob)[0], groups):
        parts = file[0].split("/")
        if "**" in wanted:
            # The folders that `**` stands for are kept, so that files of one name do not collide.
            top = wanted.index("**")
            if fnmatchcase(file[0], glob.replace("**/", "*")):
                yield "", "/".join(parts[top:]), file
        elif len(parts) >= len(wanted) and all(map(_fits, parts, wanted)):
            yield parts[len(wanted) - 1], "/".join(parts[len(wanted) :]), file


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) and (pattern[:1] == "." or name[:1] != ".")


def is_in_place(destination: str, file: FileRecord, cwd: str) -> bool:
    return not Checker().first_change(cwd, [[destination, *file[1:]]])


class Publisher:
    """Copies recorded files to their destinations. A file there that we did not publish is saved first."""

    def __init__(self, folder: RunFolder, run_id: str, cwd: str) -> None:
        self._folder, self._run_id, self._cwd = folder, run_id, cwd

    @cached_property
    def history(self) -> dict[str, dict[str, Any]]:
        """What earlier runs have published, as `FileHistory` has it."""
        return read_history(self._folder.work, self._cwd, "published")

    def is_as_published(self, destination: str) -> bool:
        versions = (version for entry in self.history.values() for version in entry.get(destination, ("", ()))[1])
        return any(is_in_place(destination, ["", *version], self._cwd) for version in versions)

    def try_now(self, program: Program, values: Mapping[str, str], own: Sequence[FileRecord]) -> None:
        """Publish a task's files or, without a chunk's values, a node's. The run's end reports what does not work."""
        is_of_chunk, own = "chunk.index" in values, sorted(own)
        for entry in program.publish:
            is_shared = not is_per_chunk(source_in_folder(program, entry[1])) and values.get("chunk.count") != "1"
            with suppress(CannotPublish, KeyError):
                for destination, file in (
                    match(program, entry, values, self._cwd, own) if is_shared != is_of_chunk else ()
                ):
                    self.place(destination, file, values["out"])

    def place(self, destination: str, file: FileRecord, out: str) -> None:
        """Copy a file to its destination, unless it is there. A reader sees the old file or the new one."""
        if is_in_place(destination, file, self._cwd):
            return
        if change := Checker().first_change(out, [file]):
            raise CannotPublish(f"{shown(change.path, self._cwd)} {change.what}")
        path = os.path.join(self._cwd, destination)
        temporary = files.temporary_name(f"{os.path.dirname(path)}/publishing")
        try:
            if os.path.isfile(path) and not self.is_as_published(destination):
                os.makedirs(os.path.dirname(saved := self._folder.edited(self._run_id) + path), exist_ok=True)
                shutil.copy2(path, saved)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            # A copy, because an edit to a link would change the result too.
            os.replace(shutil.copy2(f"{out}/{file[0]}", temporary), path)
        except OSError as error:
            if os.path.lexists(temporary):
                os.unlink(temporary)
            raise CannotPublish(f"cannot write {destination}: {error.strerror or error}") from None

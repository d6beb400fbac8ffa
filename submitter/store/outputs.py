"""Keeps a task from passing off an earlier task's file as one of its own `outputs`. The runner imports this.

A file that a task created is set aside while the command runs, and put back if it fails. A file that was the user's
before a task changed it stays in place, and is given an old time, so that `make` and `rsync` write it again.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..planning import paths
from ..planning.program import Program, Template, render
from . import files
from .recording import list_outputs
from .records import ANY_SIZE, Checker, FileRecord, list_files, shown

_OLD_TIME_NS = 10**9


class Written(NamedTuple):
    """What is known of a path that a task has written."""

    was_created: bool
    """False if it was the user's file, and a task only changed it."""
    writer: str | None
    """Names the pipeline, node and chunk. None if that is not known."""
    left_as: Sequence[object] | None = None
    """The size, time and digest that the last success left it with."""


WrittenLookup = Callable[[str], Written | None]
"""Gives what is known of a path, or None if no task has written it."""


class Outputs:
    """Declared outputs outside the node's folder, from before a command to after it."""

    def __init__(
        self, program: Program, indices: Sequence[int], values: Mapping[str, str], cwd: str, work: str, aside: str
    ) -> None:
        self._program, self._indices, self._values = program, indices, values
        self._cwd, self._work, self._aside = cwd, work, aside
        self.before: dict[str, FileRecord] = {}
        """The files that are in place when the command starts."""
        self.links: set[str] = set()
        """The links to folders that were the user's. What a link of the task's own leads to is not its work."""
        self.written: dict[str, bool | None] = {}
        """The paths that the attempt writes, as in `TaskFiles`."""
        self.edited: list[str] = []
        """The files that were set aside, and that someone had changed since a task left them."""
        self.real_folders: set[str] = set()
        """Folders that were found to exist, with no link on the way to them. A runner's tasks share this set."""
        self._new_names: dict[int, str] = {}
        """By position in `outputs`: those that name one path which did not exist. That usual case takes few calls."""
        self.new_files_found = 0
        """How many of those paths were files after the command."""
        self._earlier: set[str] = set()
        self._must_write: set[int] = set()
        self._true_times: dict[str, int] = {}

    def _list(self, index: int) -> list[FileRecord]:
        return list_outputs(self._program, [index], self._values, self._cwd, self._work, self.links)

    def prepare(self, history: WrittenLookup, writer: str, *, backdate: bool = True) -> None:
        """Set aside what earlier tasks wrote. In a folder or a glob, that is only what this `writer` did."""
        for index in self._indices:
            if name := self._plain_new_name(self._program.outputs[index]):
                self._new_names[index], self.written[name] = name, True
                continue
            found = paths.find(self._program.outputs[index], self._values, self._cwd)
            matches = [shown(match, self._cwd) for group in found.values() for match in group]
            names = [shown(name, self._cwd) for name in found]
            self.written.update({name: True for name, group in zip(names, found.values(), strict=True) if not group})
            created = {match for match in matches if (known := history(match)) and known.was_created}
            self.links |= links_in([*names, *matches], self._cwd, also_last=bool(matches)) - created
            is_kept = index in self._program.kept_outputs
            for record in self._list(index) if matches else ():
                known = history(name := record[0])
                if known and (name in names or known.writer == writer):
                    self._earlier.add(name)
                    self._must_write.update([] if is_kept or record[1] == ANY_SIZE else [index])
                    if not is_kept and known.was_created:
                        self._set_aside(name, known)
                        continue
                    if not is_kept and backdate:
                        self._backdate(record)
                self.before[name] = record
            for match in () if is_kept else created:
                _remove_empty_folders(os.path.join(self._cwd, match))

    def _plain_new_name(self, template: Template) -> str | None:
        name = render(template, self._values)
        folder, _, last = name.rpartition("/")
        if not name.isascii() or last in ("", ".", "..") or not paths.is_plain(template):
            return None
        if folder not in self.real_folders:
            is_as_recorded = name == shown(name, self._cwd) and os.path.isdir(os.path.join(self._cwd, folder))
            if not is_as_recorded or links_in([name], self._cwd):
                return None
            self.real_folders.add(folder)
        return None if os.access(os.path.join(self._cwd, name), os.F_OK, follow_symlinks=False) else name

    def _set_aside(self, name: str, known: Written) -> None:
        path = os.path.join(self._cwd, name)
        self.written[name] = True
        # An attempt that was killed has already set the earlier file aside, and this one is its leftover.
        if os.path.lexists(self._aside + path):
            return files.remove_tree(path)
        if known.left_as and Checker().first_change(self._cwd, [[name, *known.left_as]]):
            self.edited.append(path)
        return files.move(path, self._aside + path)

    def _backdate(self, record: FileRecord) -> None:
        if record[1] != ANY_SIZE:
            with suppress(OSError):
                _set_time(os.path.join(self._cwd, record[0]), _OLD_TIME_NS)
                self._true_times[record[0]], record[2] = record[2], _OLD_TIME_NS

    def collect(self) -> tuple[list[FileRecord], str | None]:
        """After the command: list the files to record, and name an output that has only what an earlier task wrote."""
        recorded: dict[str, FileRecord] = {}
        unwritten = None
        for index in self._indices:
            found = list_files(self._cwd, [name]) if (name := self._new_names.get(index, "")) else []
            if len(found) == 1 and found[0][0] == name and found[0][1] != ANY_SIZE:
                recorded[name] = found[0]
                self.new_files_found += 1
                continue
            found = self._list(index)
            new = {record[0]: record for record in found if self.before.get(record[0]) != record}
            self.written.update({name: name not in self.before for name in new})
            if index in self._must_write and all(record[1] == ANY_SIZE for record in new.values()):
                unwritten = unwritten or next(iter(paths.find(self._program.outputs[index], self._values, self._cwd)))
            for record in found:
                if record[0] in self._true_times and record[0] not in new:
                    _set_time(os.path.join(self._cwd, record[0]), self._true_times[record[0]])
                    record[2] = self._true_times[record[0]]
            # A folder or a glob can also take in other people's files.
            ours = [record for record in found if record[0] in new or record[0] in self._earlier]
            recorded.update({record[0]: record for record in ours or found})
        self.written.update(dict.fromkeys(behind_new_links(self.written, self.links, self._cwd)))
        return list(recorded.values()), unwritten

    @property
    def has_earlier_files(self) -> bool:
        return bool(self._earlier)

    def keep_edited(self, folder: str) -> None:
        """Move the files that someone had changed to where nothing deletes them."""
        for path in self.edited:
            files.move(self._aside + path, folder + path)


def put_back(aside: str, *, overwrite: bool = True) -> None:
    """Return the files that were set aside to their places."""
    for name, *_ in list_files(aside, [""]):
        if overwrite or not os.path.lexists(f"/{name}"):
            files.move(f"{aside}/{name}", f"/{name}")
    _remove_empty_folders(aside)


def drop_rewritten(aside: str) -> None:
    """Delete the files that were set aside and have been written anew. The rest stay until `clean`."""
    for name, *_ in list_files(aside, [""]):
        if os.path.lexists(f"/{name}"):
            files.remove_tree(f"{aside}/{name}")
    _remove_empty_folders(aside)


def links_in(names: Iterable[str], cwd: str, *, also_last: bool = False) -> set[str]:
    """The folders on the way to these paths that are links."""
    folders: set[str] = set()
    for name in names:
        folder = name if also_last else os.path.dirname(name)
        while folder not in folders and folder not in ("", "/"):
            folders.add(folder)
            folder = os.path.dirname(folder)
    return {name for name in folders if os.path.islink(path := os.path.join(cwd, name)) and os.path.isdir(path)}


def behind_new_links(names: Iterable[str], known: Iterable[str], cwd: str) -> list[str]:
    """Those of the paths that lead through a link which is not among the `known` ones."""
    new = tuple(f"{link}/" for link in links_in(names, cwd).difference(known))
    return [name for name in names if name.startswith(new)] if new else []


def _set_time(path: str, mtime_ns: int) -> None:
    os.utime(path, ns=(os.stat(path).st_atime_ns, mtime_ns))


def _remove_empty_folders(top: str) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)

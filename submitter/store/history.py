"""What a work folder's runs have learned about the files in one pipeline folder, summed up in one file.

It knows the inputs' digests, which outputs tasks wrote, and what was published. It outlives the runs that `clean`
removes, and if it is lost, it is made again from those that are left.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..errors import StorageError
from ..planning.inputs import Stamp
from ..planning.plan import InputFile
from . import files
from .common_outputs import created_common_outputs
from .layout import RunFolder, history_file
from .lookup import newest_first, read_header
from .output_overlap import written_outputs
from .outputs import Written
from .publishing import published_files
from .records import Hasher, TaskFiles, is_same_time, shown
from .run_state import RunState
from .task_checks import writer_name


class FileHistory:
    """Nothing is read until it is asked for."""

    def __init__(self, work: str, cwd: str) -> None:
        self._work, self._cwd, self._path = work, cwd, history_file(work, cwd)

    @cached_property
    def _data(self) -> dict[str, Any]:
        """The keys are explained where `_add_run` fills them."""
        data: dict[str, Any] = {"runs": {}, "inputs": {}, "written": {}, "added": {}, "published": {}}
        with suppress(ValueError, TypeError):
            data.update(files.read_json(self._path) or {})
        self._add_new_runs(data)
        return data

    def _add_new_runs(self, data: dict[str, Any]) -> None:
        relative_cwd, seen = os.path.relpath(self._cwd, self._work), {}
        for folder, header in reversed(list(newest_first(self._work))):
            if header.format > 1 and (header.cwd != relative_cwd or not header.names_files):
                continue
            seen[header.id] = len(files.list_names(folder.ledger))
            if data["runs"].get(header.id) != seen[header.id]:
                with suppress(StorageError):
                    if not (_add_run(data, folder) if header.format > 1 else self._add_format_1(data, folder)):
                        del seen[header.id]
        data["runs"] = seen

    def _add_format_1(self, data: dict[str, Any], folder: RunFolder) -> bool:
        """Take the declared outputs of a run without records for its tasks' files, and as changed since then."""
        state = RunState.load(folder, journals=False)
        folder_now = (
            os.path.dirname(os.path.normpath(f"{self._work}/{state.header.file}")) if state.header.file else None
        )
        if self._cwd in (state.plan.cwd, folder_now) and any(node.program.outputs for node in state.plan.nodes):
            state.read_journals()
            for path in written_outputs(state, successes_only=True):
                data["written"].setdefault(shown(path, state.plan.cwd), Written(True, None, [-2, 0, ""]))
        return bool(state.closed)

    def written(self, path: str) -> Written | None:
        row = self._data["written"].get(path)
        return Written(*row) if row else None

    def save(self) -> None:
        """Bring the file up to date, for runners and later submissions. The caller holds the work folder's lease."""
        self._add_new_runs(self._data)
        files.replace(self._path, files.encode(self._data))

    def identify(self, stamps: Sequence[Stamp]) -> list[InputFile]:
        """Recognise the files of one input whose content has been seen before. Only those with a new time are read."""
        found = [self._identify(*stamp) for stamp in stamps]
        # An empty file is a stamp, and its time counts, unless the whole input has been copied without its times.
        if all(was_read for file, was_read in found if file.size) and any(was_read for _, was_read in found):
            return [file if file.size else self._as_last_seen(file) for file, _ in found]
        return [file for file, _ in found]

    def _identify(self, path: str, size: int, mtime_ns: int) -> tuple[InputFile, bool]:
        """Also return whether it took the content to recognise the file."""
        versions = [version for version in reversed(self._data["inputs"].get(path, ())) if version[0] == size]
        for _, seen_ns, digest, first_ns in versions:
            if seen_ns == mtime_ns:
                return InputFile(path, size, mtime_ns, digest, first_ns), False
        now = Hasher().digest(self._cwd, [path, size, mtime_ns]) if any(version[2] for version in versions) else None
        for _, seen_ns, digest, first_ns in versions:
            if digest == now if digest else is_same_time(seen_ns, mtime_ns):
                return InputFile(path, size, mtime_ns, digest, first_ns), bool(digest)
        return InputFile(path, size, mtime_ns, now, mtime_ns), False

    def _as_last_seen(self, file: InputFile) -> InputFile:
        size, _, _, first_ns = self._data["inputs"].get(file.path, [[-1] * 4])[-1]
        return file._replace(first_mtime_ns=first_ns) if size == file.size else file

    def was_created_by_a_task(self, path: str) -> bool:
        known = self.written(shown(path, self._cwd)) if self._data["written"] else None
        return bool(known and known.was_created and known.writer)

    def appeared_during_a_run(self, path: str) -> bool:
        return path in self._data["added"]


def _add_run(data: dict[str, Any], folder: RunFolder) -> bool:
    """Add what one run knows, and return whether it has closed. Adding a run twice does no harm."""
    state = RunState.load(folder, journals=not read_header(folder).repeats)
    # "inputs": by path, each version's size, time, digest and first time. The latest to be submitted is last.
    digests = {(path, size, mtime_ns): digest for path, size, mtime_ns, digest in state.records.hashed_inputs}
    for file in (file for group in state.inputs.values() for file in group):
        versions = data["inputs"].setdefault(file.path, [])
        same = [version for version in versions if version[:2] == [file.size, file.mtime_ns]]
        digest = next(
            filter(None, [file.digest, *(version[2] for version in same)]), digests.get(file[:3], file.digest)
        )
        versions[:] = [version for version in versions if version not in same]
        versions.append([file.size, file.mtime_ns, digest, file.first_mtime_ns])
    # "added": the files that appeared in an input folder during a run.
    data["added"].update(
        {path: True for names in (files.read_json(folder.added_inputs) or {}).values() for path in names}
    )
    _add_written(data["written"], state)
    for position in range(len(state.nodes)):
        # "published": by `publish` entry and destination, the chunk's identity and each version's record.
        for placement in published_files(state, position):
            entry = data["published"].setdefault(placement.entry, {})
            versions = entry[placement.destination][1] if placement.destination in entry else []
            versions += [] if placement.file[1:] in versions else [placement.file[1:]]
            entry[placement.destination] = [placement.identity, versions]
    return bool(state.closed)


def _add_written(known: dict[str, Any], state: RunState) -> None:
    """Add a row of `Written` for each output that the run's tasks wrote."""
    writers: dict[str, str] = {}

    def add(paths: Mapping[str, bool], writer: str, record: TaskFiles | None) -> None:
        left = {file[0]: file[1:] for file in record.outputs} if record else {}
        for path, is_new in paths.items():
            before = Written(*known.get(path, (False, None)))
            # Globs that overlap make two chunks of one run claim the same file. It is then neither's.
            is_contested = writers.setdefault(path, writer) != writer
            known[path] = Written(
                is_new or before.was_created, "?" if is_contested else writer, left.get(path, before.left_as)
            )

    for position in range(len(state.nodes)):
        for chunk, paths in state.records[position].written.items():
            add(paths, writer_name(state, position, chunk), state.records[position].tasks.get(chunk))
    for position, created in created_common_outputs(state).items():
        add(dict.fromkeys(created, True), writer_name(state, position, None), state.records.current_shared(position))

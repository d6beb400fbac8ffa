"""Finds runs in the dashboard's work folders, and keeps them open so that each request reads only what is new."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, get_args

from ..api.listing import Search, WorkFolders
from ..api.run import open_folder
from ..errors import InputError, StorageError, SubmitError
from ..names import some_of
from ..planning.plan import digest
from ..store import files
from ..store.layout import RunFolder
from ..store.ledger import FinalState, has_ended
from ..store.lookup import Header, is_run_id, read_header
from ..store.status import Status, SummaryJson
from ..views.timeline import Timeline
from ..views.usage import Usage, usage_of

MAX_OPEN_RUNS = 64
MAX_STATUS_AGE_S, MAX_ENDED_STATUS_AGE_S = 0.5, 30


class CachedRun:
    """A run with its latest status. Hold `lock` while using it."""

    def __init__(self, folder: RunFolder) -> None:
        self.run, self.lock, self.folder = open_folder(folder), threading.Lock(), folder
        self._entries, self._read_at = -1, 0.0
        self.status: Status
        self._analysis: tuple[Timeline, list[Usage]] | None = None

    def refresh(self) -> None:
        entries = _ledger_length(self.folder)
        if entries != self._entries or time.monotonic() - self._read_at > self._max_age_s():
            self._entries, self.status, self._analysis = entries, self.run.status(), None
            self._read_at = time.monotonic()

    def _max_age_s(self) -> float:
        if not self.status.is_final:
            return MAX_STATUS_AGE_S
        # A notice can fail after the run has ended, which adds a note.
        return MAX_ENDED_STATUS_AGE_S if self.status.plan.notify.events else math.inf

    def analysis(self) -> tuple[Timeline, list[Usage]]:
        if self._analysis is None:
            timeline = Timeline(self.status)
            self._analysis = timeline, usage_of(self.status, timeline)
        return self._analysis


def _ledger_length(folder: RunFolder) -> int:
    return len(files.list_names(folder.ledger))


def _is_original(folder: RunFolder, header: Header) -> bool:
    return header.work is not None and (header.work == folder.work or files.is_same_file(header.work, folder.work))


def _folder_tag(work: str) -> str:
    return digest(os.path.realpath(work))[:6]


class ListedRun(NamedTuple):
    ref: str
    """What stands for the run in an address: its id or, in a copied work folder beside others, `ID~TAG`."""
    summary: SummaryJson


class RunCache:
    """The most recently used runs, and the summaries of those that have ended."""

    def __init__(self, folders: WorkFolders) -> None:
        self.folders = folders
        self._runs: OrderedDict[str, CachedRun] = OrderedDict()  # by the run's folder
        self._lock = threading.Lock()
        self._action_locks: dict[str, threading.Lock] = {}
        self._places: dict[str, RunFolder] = {}  # by ref, to save searching all folders
        self._ended: dict[str, tuple[int, ListedRun]] = {}  # by the run's folder, with the ledger's length

    @contextmanager
    def open(self, ref: str) -> Iterator[CachedRun]:
        """Lock and refresh a run, given its ref or, where only one folder has that, its number."""
        with self._open(*self._find(ref)) as cached:
            yield cached

    @contextmanager
    def acting_on(self, ref: str) -> Iterator[RunFolder]:
        """Take turns with other actions on the run, so that none comes between a check and its action."""
        folder, _ = self._find(ref)
        with self._action_locks.setdefault(folder.path, threading.Lock()):
            yield folder

    def _find(self, ref: str) -> tuple[RunFolder, Header]:
        run_id, _, tag = ref.partition("~")
        with suppress(KeyError, OSError, StorageError):
            if (header := read_header(folder := self._places[ref])).id == run_id:
                return folder, header
        found, damage = [], None
        for work in self.folders.paths() if is_run_id(run_id) else ():
            folder = RunFolder.of_run(work, run_id)
            if os.path.isdir(folder.path) and (not tag or tag == _folder_tag(work)):
                try:
                    header = read_header(folder)
                    found += [(folder, header)] * (run_id in (header.id, str(header.number)))
                except (OSError, SubmitError) as error:
                    damage = error
        if found[1:] and not run_id.isdecimal():
            found = [run for run in found if _is_original(*run)] or found
        if found[1:]:
            refs = some_of([self._ref(*run) for run in found])
            raise InputError(f"{len(found)} work folders have a run {ref}", f"Name one of them: {refs}.")
        if not found and self.folders.is_single and isinstance(damage, SubmitError):
            raise damage
        if not found:
            raise InputError(f"there is no run {ref} here", "It may have been cleaned away, or its folder moved.")
        self._places[ref] = found[0][0]
        return found[0]

    def _ref(self, folder: RunFolder, header: Header) -> str:
        is_plain = self.folders.is_single or _is_original(folder, header)
        return header.id if is_plain else f"{header.id}~{_folder_tag(folder.work)}"

    @contextmanager
    def _open(self, folder: RunFolder, header: Header) -> Iterator[CachedRun]:
        with self._lock:
            # A work folder that was removed and created again reuses the run numbers.
            if folder.path not in self._runs or self._runs[folder.path].run.id != header.id:
                self._runs[folder.path] = CachedRun(folder)
            self._runs.move_to_end(folder.path)
            cached = self._runs[folder.path]
            if len(self._runs) > MAX_OPEN_RUNS:
                self._runs.popitem(last=False)
        with cached.lock:
            cached.refresh()
            yield cached

    def search(self, search: Search, skip: int = 0) -> Iterator[ListedRun]:
        """Yield the runs that match, newest first, but for the first `skip`. One that cannot be read is left out."""
        for folder, header in self.folders.newest_first():
            if not search.fits_header(header):
                continue
            if skip and not search.needs_status:
                skip -= 1
                continue
            try:
                listed = self._listed(folder, header)
            except (OSError, SubmitError):
                continue
            if search.fits(listed.summary):
                if not skip:
                    yield listed
                skip = max(0, skip - 1)

    def _listed(self, folder: RunFolder, header: Header) -> ListedRun:
        entries, known = _ledger_length(folder), self._ended.get(folder.path)
        if known and known[0] == entries and known[1].summary["run"] == header.id:
            return known[1]
        if folder.path not in self._runs and has_ended(folder):
            # Listing old runs must not push out those that people are watching.
            summary = open_folder(folder).status().summary()
        else:
            with self._open(folder, header) as cached:
                summary = cached.status.summary()
        listed = ListedRun(self._ref(folder, header), summary)
        if summary["state"] in get_args(FinalState):
            self._ended[folder.path] = entries, listed
        return listed

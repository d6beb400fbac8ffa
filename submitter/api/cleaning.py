"""Removes old runs, and the results that neither they nor any node's last success need."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from ..errors import StorageError, storage_errors
from ..planning.plan import ancestors
from ..store import files, lookup
from ..store.common_outputs import conclude_outputs
from ..store.earlier_runs import EarlierRuns
from ..store.history import FileHistory
from ..store.layout import RunFolder
from ..store.lookup import PathLike, run_numbers, runs_of
from ..store.readiness import is_done
from ..store.records import Checker
from ..store.run_state import RunState
from .run import Run, work_lease

logger = logging.getLogger(__name__)


@dataclass
class Garbage:
    runs: dict[str, str] = field(default_factory=dict)
    """Folders by id, or by number where a damaged run has lost its id."""
    results: list[str] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)
    """Files that kept runs have set aside, and folders that a process was killed before it could remove."""
    size_bytes: int = 0

    @property
    def paths(self) -> list[str]:
        return [*self.runs.values(), *self.results, *self.leftovers]


def clean(pipeline: PathLike | None, work: PathLike | None, *, keep: int, remove: bool) -> Garbage:
    """Find or remove what one pipeline, or every pipeline, no longer needs. Each keeps its latest `keep` runs."""
    with storage_errors():
        folder = runs_of(pipeline, work)[0]
        if not os.path.isdir(f"{folder}/runs"):
            return Garbage()
        if not remove:
            return _find(pipeline, folder, keep)
        with work_lease(folder):
            garbage = _find(pipeline, folder, keep)
            _remove(garbage, folder)
            return garbage


def _remove(garbage: Garbage, work: str) -> None:
    # Results go first: a result whose folder is gone is never reused, whichever runs remain.
    for path in (*garbage.leftovers, *garbage.results):
        _remove_folder(path)
    for cwd in {os.path.normpath(f"{work}/{h.cwd}") for _, h in lookup.newest_first(work) if h.names_files}:
        with suppress(OSError):
            FileHistory(work, cwd).save()
    for run_id, path in reversed(garbage.runs.items()):
        # A run that was killed may still hold the files that it had set aside.
        with suppress(OSError, StorageError):
            if os.path.isdir((folder := RunFolder(path)).replaced) and not (state := RunState.load(folder)).original:
                conclude_outputs(state, is_latest=False)
        _remove_folder(path)
        lookup.forget(run_id)
    for name in files.list_names(f"{work}/latest"):
        if os.path.islink(link := f"{work}/latest/{name}") and not os.path.exists(link):
            os.unlink(link)


def _remove_folder(path: str) -> None:
    hidden = files.temporary_name(path)
    # A new name can need a new block, which a full disk does not have.
    with suppress(OSError):
        os.rename(path, hidden)
    files.remove_tree(hidden)
    files.remove_tree(path)
    logger.info("removed %s", path)


def _find(pipeline: PathLike | None, work: str, keep: int) -> Garbage:
    earlier = EarlierRuns(work)
    is_whole_folder = pipeline is None or os.path.isdir(pipeline)
    chosen = {header.id for _, header in runs_of(pipeline, work)[1]}
    kept = _Kept(earlier)
    counts: dict[str, int] = {}
    for folder, header in earlier:
        if (state := earlier.load(folder, results=False)) is None:
            kept.keys.update(() if header.id in chosen else header.keys)
            continue
        counts[header.pipeline] = counts.get(header.pipeline, 0) + 1
        is_live = not state.closed and Run(state).status(fresh=True).is_live
        if counts[header.pipeline] <= keep or is_live or header.id not in chosen:
            kept.add(state, range(len(state.nodes)))
        kept.add_last_successes(folder)
        if header.id in chosen and state.closed and os.path.isdir(folder.replaced):
            kept.replaced[header.number] = folder.replaced
    kept.add_owners()
    garbage = Garbage({h.id: f.path for f, h in earlier if h.id in chosen and h.number not in kept.runs})
    garbage.leftovers = [path for number, path in kept.replaced.items() if number in kept.runs]
    known = {key for _, header in earlier for key in header.keys}
    unused = {key for _, header in earlier if header.id in chosen for key in header.keys} - kept.keys
    results = {name.rpartition("-")[2]: f"{work}/results/{name}" for name in files.list_names(f"{work}/results")}
    if is_whole_folder:
        damaged = set(run_numbers(work)) - {header.number for _, header in earlier}
        garbage.runs.update({str(number): RunFolder.numbered(work, number).path for number in damaged})
        garbage.leftovers += _hidden_folders(work)
        unused |= {key for key in results.keys() - known if damaged and len(key) == 16}
    # With its run damaged, a result in `latest` may be a node's last success, though nothing says so.
    linked = {os.path.realpath(f"{work}/latest/{name}/..") for name in files.list_names(f"{work}/latest")}
    unused -= {key for key in unused - kept.readable_keys if os.path.realpath(results.get(key, "/")) in linked}
    garbage.results = sorted(results[key] for key in unused & results.keys())
    garbage.size_bytes = sum(map(_size, garbage.paths))
    return garbage


class _Kept:
    """The keys whose results stay, and the runs that stay because they hold those results' records and logs."""

    def __init__(self, earlier: EarlierRuns) -> None:
        self._earlier = earlier
        self.keys: set[str] = set()
        self.runs: set[int] = set()
        self.replaced: dict[int, str] = {}
        self.readable_keys: set[str] = set()
        self._seen: dict[tuple[str, str], set[str]] = {}
        """By pipeline and node: the keys of the successes that have been looked at."""
        self._has_whole_success: set[tuple[str, str]] = set()

    def add(self, state: RunState, positions: range | set[int]) -> None:
        self.runs.add(state.header.number)
        if state.header.repeats:
            folder = RunFolder.numbered(state.folder.work, state.header.repeats)
            if repeated := self._earlier.load(folder, results=False):
                self.add(repeated, range(len(repeated.nodes)))
        # A host application's run may leave nodes to an earlier one, and needs it to be resumed.
        is_resumable = state.plan.is_from_host and state.closed != "succeeded"
        for run_id in state.plan.metadata.get("waits_for", {}).values() if is_resumable else ():
            awaited = self._earlier.load(RunFolder.of_run(state.folder.work, run_id), results=False)
            if awaited and awaited.header.number not in self.runs:
                self.add(awaited, range(len(awaited.nodes)))
        for node in (state.nodes[position] for position in positions):
            self.keys.add(node.planned.key)
            self.runs.update(origin.run for origin in node.reused.values())

    def add_last_successes(self, folder: RunFolder) -> None:
        """Keep each node's last success, and what it was made from. If it is damaged, keep the last whole one too."""
        state = self._earlier.load(folder, results=False)
        if state is None:
            return
        pipeline, wanted = state.header.pipeline, set[int]()
        open_nodes = [node for node in state.plan.nodes if (pipeline, node.name) not in self._has_whole_success]
        if open_nodes and self._earlier.load(folder) is None:
            return
        self.readable_keys.update(state.header.keys)
        for planned in () if state.plan.is_from_host else open_nodes:
            position, seen = state.plan.positions[planned.name], self._seen.setdefault((pipeline, planned.name), set())
            if planned.key in seen or not is_done(node := state.nodes[position]) or node.is_left_out:
                continue
            if is_whole := self._is_whole(planned.key):
                self._has_whole_success.add((pipeline, planned.name))
            wanted.update([position] if is_whole or not seen else [])
            seen.add(planned.key)
        if wanted:
            self.add(state, ancestors(state.plan.nodes, wanted))

    def _is_whole(self, key: str) -> bool:
        """Whether a key's results are all on disk, as their records have them."""
        self._earlier.find_owners([key])
        if (owner := self._earlier.owners.get(key)) is None:
            return False
        position = next(position for position, node in enumerate(owner.plan.nodes) if node.key == key)
        node, out = owner.nodes[position], owner.out(position)
        cwd = os.path.normpath(f"{owner.folder.work}/{owner.header.cwd}") if owner.header.cwd else owner.plan.cwd
        records = [*owner.records[position].tasks.values(), owner.records.last_shared(position)]
        changes = (Checker().of_task(record, out, cwd) for record in records if record)
        is_partial = node.planned.wanted is not None and len(node.results) < node.total
        return (
            is_done(node) and not is_partial and (node.planned.temporary or (os.path.isdir(out) and not any(changes)))
        )

    def add_owners(self) -> None:
        self._earlier.find_owners(self.keys)
        for key in self.keys & self._earlier.owners.keys():
            self.runs.add((owner := self._earlier.owners[key]).header.number)
            node = next(node for node in owner.nodes if node.planned.key == key)
            self.runs.update(origin.run for origin in node.reused.values())


def _hidden_folders(work: str) -> Iterator[str]:
    for parent in (work, f"{work}/runs", f"{work}/results"):
        with suppress(FileNotFoundError):
            names = (name for name in os.listdir(parent) if files.is_temporary_name(name))
            yield from (f"{parent}/{name}" for name in names if os.path.isdir(f"{parent}/{name}"))


def _size(folder: str) -> int:
    total = 0
    for root, _, names in os.walk(folder):
        with suppress(OSError):
            total += sum(os.lstat(os.path.join(root, name)).st_size for name in names)
    return total

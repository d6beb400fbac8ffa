"""One array element on a cluster: claims its work, checks its prerequisites itself, and runs its chunks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..planning.program import NodeManifest, split_into_packs
from ..ranges import format_ranges, parse_ranges
from ..store import files
from ..store.journal import Attempt, JournalReader, JournalWriter
from ..store.layout import RunFolder

CHECK_INTERVAL_S = 0.25


class Awaited(NamedTuple):
    """The chunks of an earlier job that this job waits for, as `store.readiness` gave them at submission."""

    job: int
    job_chunks: str
    job_pack: int
    chunks: str
    each: bool
    """If set, `chunks` are this job's, and each waits for the same chunk there. If not, this job waits for `chunks`."""
    partners: Mapping[str, str] | None = None
    """With `each`, if the chunk numbers differ: by chunk of this job, the chunks that it waits for."""

    @classmethod
    def by_chunk(cls, job: int, job_chunks: str, job_pack: int, partners: Mapping[int, list[int]]) -> Awaited:
        same = all(awaited == [chunk] for chunk, awaited in partners.items())
        ranges = None if same else {str(chunk): format_ranges(awaited) for chunk, awaited in partners.items()}
        return cls(job, job_chunks, job_pack, format_ranges(partners), True, ranges)

    def partners_of(self, chunk: int) -> list[int]:
        return [chunk] if self.partners is None else parse_ranges(self.partners[str(chunk)])


class JobManifest(NamedTuple):
    """All that a runner needs to know of its job."""

    format: int
    run_id: str
    cwd: str
    node: int
    chunks: str
    pack: int
    attempts: Mapping[str, int]
    awaited: Sequence[Any]
    slots: int
    gpus: int
    memory_mb: int | None
    time_s: int | None
    grace_s: float
    hides_failures: bool
    """Exit 0 if any chunk of the pack succeeded, so that the scheduler releases that chunk's dependents."""
    resize_from: int | None
    """Elements from this index on resize the jobs that they release, just before they exit."""


def bind(folder: RunFolder, job: int, scheduler_id: str) -> str:
    """Record which scheduler job, if any, may do this job's work. The first id to be recorded wins, and is returned."""
    path = folder.job_binding(job)
    bound: str | None = files.read_json(path)
    if bound is not None:
        return bound
    return scheduler_id if files.create(path, files.encode(scheduler_id)) else str(files.read_json(path))


class ElementHistory(NamedTuple):
    starts: list[str]
    attempts: dict[int, Attempt]
    finished: bool


def read_element(folder: RunFolder, job: int, element: int) -> ElementHistory:
    """Read what an element has recorded, over all the times that the scheduler started it."""
    history = ElementHistory([], {}, False)
    while True:
        reader = JournalReader(folder.element_journal(job, element, len(history.starts)))
        records = reader.read()
        if not reader.header:
            return history
        history.starts.append(reader.header["restart"])
        history.attempts.update({chunk: attempt for _, chunk, attempt in records})
        history = history._replace(finished=reader.end == "finished")


def _is_final(attempt: Attempt | None) -> bool:
    return attempt is not None and attempt.ended is not None and attempt.reason != "interrupted"


class Element:
    """The work of one array element. `pause` sleeps, and returns False if the runner must stop."""

    def __init__(self, folder: RunFolder, job: int, index: int, pause: Callable[[float], bool]) -> None:
        self.folder, self.job, self.index, self._pause = folder, job, index, pause
        self.manifest = JobManifest(*files.read_json(folder.job_manifest(job)))
        self.node = NodeManifest.from_json(files.read_json(folder.node_manifest(self.manifest.node)))
        self.chunks = split_into_packs(parse_ranges(self.manifest.chunks), self.manifest.pack)[index]
        self.results: dict[int, Attempt] = {}
        self._grace_left_s = self.manifest.grace_s

    def claim(self, scheduler_id: str, restart: str) -> JournalWriter | None:
        """Claim the element by creating its journal. Returns None if the work is not this process's to do."""
        if bind(self.folder, self.job, scheduler_id) != scheduler_id:
            return None
        earlier = read_element(self.folder, self.job, self.index)
        may_be_fenced = restart != "0" or os.path.exists(self.folder.job_fenced(self.job))
        if restart in earlier.starts or (may_be_fenced and self._is_fenced()):
            return None
        self.results = {chunk: attempt for chunk, attempt in earlier.attempts.items() if _is_final(attempt)}
        path = self.folder.element_journal(self.job, self.index, len(earlier.starts))
        return JournalWriter.claim(path, {"restart": restart}, sync=True)

    def _is_fenced(self) -> bool:
        """Whether the ledger forbids this start: an element can start as it is cancelled, or be requeued too late."""
        # Imported here, because few runners need it and it is slow to load.
        from ..store.ledger import ElementsFenced, ElementsSettled, read_entry

        number = 1
        while (events := read_entry(self.folder, number)) is not None:
            for event in events:
                if isinstance(event, (ElementsFenced, ElementsSettled)) and self.index in event[0].get(self.job, ()):
                    return True
            number += 1
        return False

    def runnable(self) -> list[int]:
        """The chunks still to do whose prerequisites have all succeeded."""
        awaited = [Awaited(*row) for row in self.manifest.awaited]
        chunks = {chunk for chunk in self.chunks if chunk not in self.results}
        if not self._whole_nodes_succeeded([entry for entry in awaited if not entry.each]):
            return []
        for entry in awaited:
            if entry.each:
                waiting = chunks.intersection(parse_ranges(entry.chunks))
                missing = self._unsucceeded(entry, {other for chunk in waiting for other in entry.partners_of(chunk)})
                chunks -= {chunk for chunk in waiting if missing.intersection(entry.partners_of(chunk))}
        return sorted(chunks)

    def _whole_nodes_succeeded(self, awaited: list[Awaited]) -> bool:
        # The first element to check leaves a marker. Otherwise two arrays of 1,000 would cost a million reads.
        ready = self.folder.job_ready(self.job)
        if not awaited or os.path.exists(ready):
            return True
        if any(self._unsucceeded(entry, set(parse_ranges(entry.chunks))) for entry in awaited):
            return False
        if len(self.chunks) < len(parse_ranges(self.manifest.chunks)):
            files.create(ready, "")
        return True

    def _unsucceeded(self, awaited: Awaited, chunks: set[int]) -> set[int]:
        """Those of the awaited job's `chunks` that its journals do not show as succeeded."""
        unsucceeded: set[int] = set()
        for index, pack in enumerate(split_into_packs(parse_ranges(awaited.job_chunks), awaited.job_pack)):
            if wanted := chunks.intersection(pack):
                attempts = self._read_with_grace(awaited.job, index, wanted)
                unsucceeded.update(chunk for chunk in wanted if not (chunk in attempts and attempts[chunk].succeeded))
                if unsucceeded and not awaited.each:
                    break
        return unsucceeded

    def _read_with_grace(self, job: int, index: int, wanted: set[int]) -> dict[int, Attempt]:
        """Read an element's attempts, allowing for a journal from another host that is late to show here."""
        while True:
            history = read_element(self.folder, job, index)
            complete = history.finished or all(_is_final(history.attempts.get(chunk)) for chunk in wanted)
            if complete or self._grace_left_s <= 0 or not self._pause(CHECK_INTERVAL_S):
                return history.attempts
            self._grace_left_s -= CHECK_INTERVAL_S

    def attempt_number(self, chunk: int) -> int:
        return self.manifest.attempts.get(str(chunk), 1)

    def exit_code(self) -> int:
        succeeded = sum(attempt.succeeded for attempt in self.results.values())
        return 0 if succeeded == len(self.chunks) or (succeeded and self.manifest.hides_failures) else 1

    def should_resize_dependents(self) -> bool:
        return (
            self.exit_code() == 0 and self.manifest.resize_from is not None and self.index >= self.manifest.resize_from
        )

"""One array element on a cluster: claims its work, checks its prerequisites itself, and runs its chunks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..planning.program import NodeOrder, split_into_packs
from ..ranges import parse_ranges
from ..store import files
from ..store.journal import FINISHED, INTERRUPTED, Attempt, JournalReader, JournalWriter
from ..store.layout import RunFolder

CHECK_INTERVAL_S = 0.25


class Awaited(NamedTuple):
    """Prerequisite chunks that were unfinished at submission, and the job that carries them."""

    job: int
    carried: str
    pack: int
    chunks: str
    each: bool


class JobOrder(NamedTuple):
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
    lenient: bool
    """Exit 0 if any chunk succeeded, so that the scheduler releases the pack-mates' dependents."""
    nudge_from: int | None
    """Elements from this one on call `advance` before they exit, to size the jobs that they release."""


def bind(folder: RunFolder, job: int, scheduler_id: str) -> str:
    """Settle for good which scheduler job, if any, carries this job. Returns the winner."""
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
    """What an element has recorded, over all the times that the scheduler started it."""
    history = ElementHistory([], {}, False)
    while True:
        reader = JournalReader(folder.element_journal(job, element, len(history.starts)))
        records = reader.read()
        if not reader.header:
            return history
        history.starts.append(reader.header["restart"])
        history.attempts.update({chunk: attempt for _, chunk, attempt in records})
        history = history._replace(finished=reader.end == FINISHED)


def _is_final(attempt: Attempt | None) -> bool:
    return attempt is not None and attempt.ended is not None and attempt.reason != INTERRUPTED


class Element:
    """`pause` sleeps, and returns False if the runner must stop."""

    def __init__(self, folder: RunFolder, job: int, index: int, pause: Callable[[float], bool]) -> None:
        self.folder, self.job, self.index, self._pause = folder, job, index, pause
        self.order = JobOrder(*files.read_json(folder.job_order(job)))
        self.node = NodeOrder.from_json(files.read_json(folder.node_order(self.order.node)))
        self.chunks = split_into_packs(parse_ranges(self.order.chunks), self.order.pack)[index]
        self.results: dict[int, Attempt] = {}
        self._patience_s = self.order.grace_s

    def claim(self, scheduler_id: str, restart: str) -> JournalWriter | None:
        """None if this work is not, or no longer, this process's to do."""
        if bind(self.folder, self.job, scheduler_id) != scheduler_id:
            return None
        earlier = read_element(self.folder, self.job, self.index)
        may_be_given_up = restart != "0" or os.path.exists(self.folder.job_barred(self.job))
        if restart in earlier.starts or (may_be_given_up and self._was_given_up()):
            return None
        self.results = {chunk: attempt for chunk, attempt in earlier.attempts.items() if _is_final(attempt)}
        path = self.folder.element_journal(self.job, self.index, len(earlier.starts))
        return JournalWriter.claim(path, {"restart": restart}, sync=True)

    def _was_given_up(self) -> bool:
        """A job can start just as it is withdrawn, or be requeued after its chunks have gone to another."""
        number = 1
        while (entry := files.read_json(self.folder.entry(number))) is not None:
            for key in ("settled", "withdrawn"):
                if self.index in parse_ranges(entry.get(key, {}).get(str(self.job), "")):
                    return True
            number += 1
        return False

    def runnable(self) -> list[int]:
        """The chunks still to do whose prerequisites have all succeeded."""
        awaited = [Awaited(*row) for row in self.order.awaited]
        chunks = {chunk for chunk in self.chunks if chunk not in self.results}
        if not self._whole_nodes_succeeded([entry for entry in awaited if not entry.each]):
            return []
        for entry in awaited:
            if entry.each:
                chunks -= self._unsucceeded(entry, chunks.intersection(parse_ranges(entry.chunks)))
        return sorted(chunks)

    def _whole_nodes_succeeded(self, awaited: list[Awaited]) -> bool:
        # The first element to check tells the others, or 1,000 after 1,000 would cost a million reads.
        ready = self.folder.job_ready(self.job)
        if not awaited or os.path.exists(ready):
            return True
        if any(self._unsucceeded(entry, set(parse_ranges(entry.chunks))) for entry in awaited):
            return False
        if len(self.chunks) < len(parse_ranges(self.order.chunks)):
            files.create(ready, "")
        return True

    def _unsucceeded(self, awaited: Awaited, chunks: set[int]) -> set[int]:
        unsucceeded: set[int] = set()
        for index, pack in enumerate(split_into_packs(parse_ranges(awaited.carried), awaited.pack)):
            if wanted := chunks.intersection(pack):
                attempts = self._read_patiently(awaited.job, index, wanted)
                unsucceeded.update(chunk for chunk in wanted if not (chunk in attempts and attempts[chunk].succeeded))
                if unsucceeded and not awaited.each:
                    break
        return unsucceeded

    def _read_patiently(self, job: int, index: int, wanted: set[int]) -> dict[int, Attempt]:
        """A file written on another host can take a while to show here."""
        while True:
            history = read_element(self.folder, job, index)
            complete = history.finished or all(_is_final(history.attempts.get(chunk)) for chunk in wanted)
            if complete or self._patience_s <= 0 or not self._pause(CHECK_INTERVAL_S):
                return history.attempts
            self._patience_s -= CHECK_INTERVAL_S

    def attempt_number(self, chunk: int) -> int:
        return self.order.attempts.get(str(chunk), 1)

    def exit_code(self) -> int:
        succeeded = sum(attempt.succeeded for attempt in self.results.values())
        return 0 if succeeded == len(self.chunks) or (succeeded and self.order.lenient) else 1

    def should_nudge(self) -> bool:
        return self.exit_code() == 0 and self.order.nudge_from is not None and self.index >= self.order.nudge_from

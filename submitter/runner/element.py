"""One array element on a cluster: claims its work, checks its prerequisites itself, and runs its chunks."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ..planning.chunks import parse_elements
from ..planning.program import NodeManifest
from ..ranges import format_ranges, parse_ranges
from ..store import files
from ..store.expected import Expected, TaskChecks, first_fault, only_folders, results_of
from ..store.grace import claim_check_s, default_grace_s, stops_within_s
from ..store.journal import Attempt, JournalHeader, JournalReader, JournalWriter
from ..store.layout import RunFolder
from ..store.recording import record_complete_node
from ..store.records import FileRecord, TaskFiles

if TYPE_CHECKING:
    from ..store.ledger import Job

CHECK_INTERVAL_S = 0.25
Advances = Literal["never", "on_failure", "always"]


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
        return [chunk] if self.partners is None else parse_ranges(self.partners.get(str(chunk), ""))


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
    grace_s: float | None
    """None leaves it to each worker, which may mount the folder in another way than the submitting host."""
    hides_failures: bool
    """Exit 0 if any chunk of the pack succeeded, so that the scheduler releases that chunk's dependents."""
    resize_from: int | None
    """Elements from this index on resize the jobs that they release, just before they exit."""
    inputs: Sequence[FileRecord] = ()
    """Those that all chunks share. A job of format 1 has neither these nor the fields below."""
    checks: Mapping[str, Sequence[Any]] = {}
    """By chunk: its `TaskChecks`."""
    partners: Mapping[str, Sequence[Any]] = {}
    """By chunk: the `Expected` files of the single chunks that it waits for, if they were done at submission."""
    folders: Mapping[str, Sequence[str]] = {}
    """By position: the name and the output folder of each prerequisite that has tasks."""
    follow_up_command: Sequence[str] = ()
    values: Mapping[str, Mapping[str, str]] = {}
    """By chunk, and under "" for all: the placeholders that name the folders of prerequisites' chunks."""
    resize_after: Sequence[Sequence[Sequence[int]]] = ((),)
    """For each dependent that may be resized: some other jobs that must end first, each with its size."""
    advances: Advances = "never"
    """When the last element to end calls `advance`."""
    confirms: bool = False
    """It retries tasks whose job had not ended at its submission, so the scheduler is asked about that job first."""
    notifies: bool = False
    """A failure here may be final, and the run sends a notice of its first."""


def bind(folder: RunFolder, job: int, scheduler_id: str) -> str:
    """Record which scheduler job, if any, may do this job's work. The first id to be recorded wins, and is returned."""
    path = folder.job_binding(job)
    bound: str | None = files.read_json(path)
    if bound is not None:
        return bound
    return scheduler_id if files.create(path, files.encode(scheduler_id)) else str(files.read_json(path, fresh=True))


class ElementHistory(NamedTuple):
    starts: list[str]
    attempts: dict[int, Attempt]
    finished: bool
    readers: list[JournalReader]


def read_element(folder: RunFolder, job: int, element: int) -> ElementHistory:
    """Read what an element has recorded, over all the times that the scheduler started it."""
    history = ElementHistory([], {}, False, [])
    while True:
        reader = JournalReader(folder.element_journal(job, element, len(history.starts)))
        records = reader.read()
        if not reader.header:
            return history
        history.starts.append(reader.header["restart"])
        history.readers.append(reader)
        history.attempts.update({chunk: attempt for _, chunk, attempt in records})
        history = history._replace(finished=reader.end == "finished")


def _is_final(attempt: Attempt | None) -> bool:
    return attempt is not None and attempt.ended is not None and attempt.reason != "interrupted"


class Revocation:
    """Looks now and then for the file which says that the scheduler has given a job up."""

    def __init__(self, path: str, grace_s: float) -> None:
        self._path, self._interval_s, self._is_there = path, claim_check_s(grace_s), False
        self._next_check = time.monotonic() + self._interval_s

    def is_there(self) -> bool:
        if not self._is_there and time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + self._interval_s
            self._is_there = os.path.exists(self._path)
        return self._is_there


class Element:
    """The work of one array element. `pause` sleeps, and returns False if the runner must stop."""

    def __init__(self, folder: RunFolder, job: int, index: int, pause: Callable[[float], bool]) -> None:
        self.folder, self.job, self.index, self._pause = folder, job, index, pause
        self.manifest = JobManifest(*files.read_json(folder.job_manifest(job)))
        self.node = NodeManifest.from_json(files.read_json(folder.node_manifest(self.manifest.node)))
        elements = parse_elements(self.manifest.chunks, self.manifest.pack)
        self.chunks, self._size = elements[index], len(elements)
        self.results: dict[int, Attempt] = {}
        self._grace_s = default_grace_s(folder.work) if self.manifest.grace_s is None else self.manifest.grace_s
        self._grace_left_s = self._grace_s
        self._revocation: Revocation | None = None
        self._records: dict[int, dict[int, TaskFiles]] = {}
        """By node and chunk: the records in the awaited jobs' journals."""
        self._written: dict[int, dict[str, bool | None]] = {}
        """By chunk: the outputs that it wrote before the scheduler started this element again."""
        self._expected: Sequence[Any] = ()
        """The prerequisites' files that the next chunk checks, besides those of its own partners."""
        self._is_first_check = False
        self._entries_read, self._is_fenced = 0, False

    def claim(self, scheduler_id: str, restart: str) -> JournalWriter | None:
        """Claim the element by creating its journal. Returns None if the work is not this process's to do."""
        if bind(self.folder, self.job, scheduler_id) != scheduler_id:
            return None
        if self.is_withdrawn() or (restart != "0" and self.is_fenced()):
            return None
        header = JournalHeader(restart=restart, stops_within_s=stops_within_s(self._grace_s))
        while restart not in (earlier := read_element(self.folder, self.job, self.index)).starts:
            path = self.folder.element_journal(self.job, self.index, len(earlier.starts))
            if journal := JournalWriter.claim(path, header, sync=True):
                self._carry_on_from(earlier)
                return journal
            # An earlier start's journal is there, and is late to show on this host.
            if not self._wait_in_grace():
                break
        return None

    def _carry_on_from(self, earlier: ElementHistory) -> None:
        claim, earlier = len(earlier.starts), self._take_over(earlier)
        self._revocation = Revocation(self.folder.claim_revoked(self.job, self.index, claim), self._grace_s)
        self.results = {chunk: attempt for chunk, attempt in earlier.attempts.items() if _is_final(attempt)}
        for _, chunk, record in (entry for reader in earlier.readers for entry in reader.take_files()):
            self._written.setdefault(chunk, {}).update(record.written or {})

    def _take_over(self, earlier: ElementHistory) -> ElementHistory:
        """Make sure that the element's earlier runners have stopped. A scheduler requeues a job whose host hangs."""
        unended = {claim: reader for claim, reader in enumerate(earlier.readers) if not reader.end}
        for claim in unended:
            files.create(self.folder.claim_revoked(self.job, self.index, claim), "")
        left_s = max((reader.header.get("stops_within_s", 0) for reader in unended.values()), default=0)
        while left_s > 0 and not all(reader.end for reader in unended.values()) and self._pause(CHECK_INTERVAL_S):
            left_s -= CHECK_INTERVAL_S
            for reader in unended.values():
                reader.read()
        return read_element(self.folder, self.job, self.index) if unended else earlier

    def is_revoked(self) -> bool:
        """Whether the scheduler has given this job up, and its work may go to another. It looks only now and then."""
        return self._revocation is not None and self._revocation.is_there()

    def is_withdrawn(self) -> bool:
        """Do as `is_fenced`, but read the ledger only if some of the job's elements are known to be fenced."""
        return files.read_bytes(self.folder.job_fenced(self.job), fresh=True) is not None and self.is_fenced()

    def is_fenced(self) -> bool:
        """Whether the ledger forbids this start: an element can start as it is cancelled, or be requeued too late."""
        # Imported here, because few runners need it and it is slow to load.
        from ..store.ledger import ElementsFenced, ElementsSettled, read_entry

        while not self._is_fenced and (events := read_entry(self.folder, self._entries_read + 1)) is not None:
            self._entries_read += 1
            barring = (event for event in events if isinstance(event, (ElementsFenced, ElementsSettled)))
            self._is_fenced = any(self.index in event[0].get(self.job, ()) for event in barring)
        return self._is_fenced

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
        if not awaited and not self.manifest.folders:
            return True
        # The first element to check leaves a marker. Otherwise two arrays of 1,000 would cost a million reads.
        if os.path.exists(self.folder.job_ready(self.job)):
            self._expected = self._folders()
            return True
        if any(self._unsucceeded(entry, set(parse_ranges(entry.chunks))) for entry in awaited):
            return False
        self._expected, self._is_first_check = self._results_of_whole_nodes(), True
        return True

    def _folders(self) -> list[Expected]:
        return only_folders(self.manifest.folders.values())

    def _results_of_whole_nodes(self) -> list[Expected]:
        """Add the records in the journals to those that were known at submission."""
        if not self.manifest.folders:
            return []
        known, unfinished = files.read_json(self.folder.job_needs(self.job))
        expected = [Expected(*row) for row in known]
        for position in unfinished:
            (name, out), cwd = self.manifest.folders[str(position)], self.manifest.cwd
            records = list(self._records.get(position, {}).values())
            if len(records) == 1 and records[0].shared:
                records.append(TaskFiles(*records[0].shared))
            elif os.path.isdir(out):
                node = NodeManifest.from_json(files.read_json(self.folder.node_manifest(position)))
                earlier = [TaskFiles(own=entry.files) for entry in expected if entry.base == out]
                records.append(record_complete_node(self.folder, node, [*earlier, *records], cwd))
                if node.program.publish:
                    from ..store.placements import Publisher

                    own = [file for record in (*earlier, *records) for file in record.own]
                    Publisher(self.folder, self.manifest.run_id, cwd).try_now(node.program, node.paths, own)
            expected += results_of(name, out, cwd, records)
        return expected

    def prerequisite_fault(self, chunk: int) -> str | None:
        """Say which file of the chunk's prerequisites is not as they left it. One may only be late to show here."""
        manifest = self.manifest
        expected = list(manifest.partners.get(str(chunk), ()))
        awaited = {other for row in manifest.awaited if row[4] for other in Awaited(*row).partners_of(chunk)}
        for position, (name, out) in manifest.folders.items() if awaited else ():
            records = self._records.get(int(position), {})
            own = [records[other] for other in awaited if other in records]
            own += [TaskFiles(*record.shared) for record in own if record.shared]
            expected += results_of(name, out, manifest.cwd, own) if own else ()
        while fault := first_fault([*self._expected, *expected], manifest.cwd):
            # Another element may have passed the check meanwhile, and used files up.
            if self._is_first_check and os.path.exists(self.folder.job_ready(self.job)):
                self._expected, self._is_first_check = self._folders(), False
            elif not self._wait_in_grace():
                break
        if self._is_first_check and not fault:
            self._expected, self._is_first_check = self._folders(), False
            if self._size > 1:
                files.create(self.folder.job_ready(self.job), "")
        return fault

    def values(self, chunk: int) -> dict[str, str]:
        linked = self.manifest.values
        return {**self.node.chunk_values(chunk), **linked.get("", {}), **linked.get(str(chunk), {})}

    def checks(self, chunk: int) -> TaskChecks:
        checks = TaskChecks(*self.manifest.checks.get(str(chunk), ()))
        return checks._replace(written={**(checks.written or {}), **self._written.get(chunk, {})})

    def _unsucceeded(self, awaited: Awaited, chunks: set[int]) -> set[int]:
        """Those of the awaited job's `chunks` that neither it nor their retries show as succeeded."""
        unsucceeded: set[int] = set()
        for index, pack in enumerate(parse_elements(awaited.job_chunks, awaited.job_pack)):
            if wanted := chunks.intersection(pack):
                unsucceeded |= self._unsucceeded_in(awaited.job, index, wanted)
                if unsucceeded and not awaited.each:
                    break
        return unsucceeded

    def _unsucceeded_in(self, job: int, index: int, wanted: set[int]) -> set[int]:
        """Read an element's journals, allowing for one from another host that is late to show here."""
        while True:
            history = read_element(self.folder, job, index)
            for node, chunk, record in (entry for reader in history.readers for entry in reader.take_files()):
                if record.attempt and chunk in wanted:
                    self._records.setdefault(node, {})[chunk] = record
            wanted = {
                chunk for chunk in wanted if not (chunk in history.attempts and history.attempts[chunk].succeeded)
            }
            # The scheduler may have been told to wait for a retry in place of the job in the manifest.
            retried = {chunk: place for chunk in wanted if (place := self._next_place(job, chunk))}
            complete = history.finished or all(_is_final(history.attempts.get(c)) for c in wanted - retried.keys())
            if complete or not self._wait_in_grace():
                places = set(retried.values())
                left = (self._unsucceeded_in(*place, {c for c in retried if retried[c] == place}) for place in places)
                return (wanted - retried.keys()).union(*left)

    def _next_place(self, job: int, chunk: int) -> tuple[int, int] | None:
        """The first later job, and its element, that has a chunk of this job."""
        jobs = self._work_jobs
        later = (other for other in jobs.values() if other.number > job and other.node == jobs[job].node)
        places = ((other.number, i) for other in later for i, pack in enumerate(other.elements) if chunk in pack)
        return next(places, None)

    @cached_property
    def _work_jobs(self) -> Mapping[int, Job]:
        from ..store.ledger import JobsPlanned, read_events

        planned = (event.jobs for event in read_events(self.folder) if isinstance(event, JobsPlanned))
        return {job.number: job for jobs in planned for job in jobs if job.kind == "work"}

    def _wait_in_grace(self) -> bool:
        """Wait a moment, unless the grace period is over or the runner must stop."""
        if self._grace_left_s <= 0 or not self._pause(CHECK_INTERVAL_S):
            return False
        self._grace_left_s -= CHECK_INTERVAL_S
        return True

    def attempt_number(self, chunk: int) -> int:
        return self.manifest.attempts.get(str(chunk), 1)

    def exit_code(self) -> int:
        succeeded = sum(attempt.succeeded or attempt.reason == "skipped" for attempt in self.results.values())
        return 0 if succeeded == len(self.chunks) or (succeeded and self.manifest.hides_failures) else 1

    def should_resize_dependents(self) -> bool:
        """Whether this element's exit is likely to release a job that can be resized."""
        first = self.manifest.resize_from
        if self.exit_code() or first is None or self.index < first:
            return False
        return any(all(self._finished(job, size) for job, size in others) for others in self.manifest.resize_after)

    def should_advance(self) -> bool:
        """Whether this is the job's last element to end, and the run then needs a decision."""
        if self.manifest.advances == "never" or not (histories := self._finished(self.job, self._size)):
            return False
        reasons = {attempt.reason for history in histories for attempt in history.attempts.values()}
        return self.manifest.advances == "always" or bool(reasons - {None, "skipped"})

    def should_notify(self) -> bool:
        """Whether this may be the run's first failure, which must not wait for the end of a large array."""
        reasons = {attempt.reason for attempt in self.results.values()} - {None, "skipped", "checkpointed"}
        return self.manifest.notifies and bool(reasons) and not os.path.exists(f"{self.folder.notices}/failure")

    def _finished(self, job: int, size: int) -> list[ElementHistory]:
        """The histories of a job's elements if all have finished, and otherwise none."""
        histories = []
        # From the end, so that one look is enough for all but the last elements to start.
        for index in reversed(range(size)):
            histories.append(read_element(self.folder, job, index))
            if not histories[-1].finished:
                return []
        return histories

"""A run's state: its plan, brought up to date with its ledger (decisions) and journals (what runners saw)."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..collector import collector_paused
from ..errors import InputError, report_damage
from ..names import some_of, suggest
from ..planning.chunks import Chunks, link_to
from ..planning.paths import table_file
from ..planning.plan import InputFile, Plan, PlannedNode
from ..planning.program import PYTHON, NodeManifest, nodes_named, placeholders_in, render
from ..planning.selection import select, split_selector
from ..ranges import parse_ranges
from . import files, ledger
from .journal import Attempt, JournalReader, TaskRecord
from .layout import VOID, RunFolder, out_folder
from .left_out import update_left_out
from .lookup import Header, read_header
from .node_state import NodeState, Origin
from .run_records import RunRecords

logger = logging.getLogger(__name__)


class Conflict(Exception):
    """The ledger has moved on since a decision was made, usually by another process. Read and decide again."""


class RunState:
    def __init__(self, folder: RunFolder, header: Header, plan: Plan) -> None:
        self.folder, self.header, self.plan = folder, header, plan
        self.nodes = [
            NodeState(one, [plan.nodes[other].name for other in one.needs_each], is_repeat=bool(header.repeats))
            for one in plan.nodes
        ]
        self.journals: dict[str, JournalReader] = {}
        self.own_journals: set[str] = set()
        """The names of those that are not read, because their workers report to this process."""
        self.spare: dict[int, dict[str, Any]] = {}
        """By node and identity: the stored rows of results that this run only keeps for later ones."""
        self._has_read_repeated_run = not header.repeats
        self._early_records: list[TaskRecord] = []
        """Of chunks that are not known yet: a fan-out can start after we read the ledger and before the journals."""
        self.later_inputs: dict[int, Mapping[str, Sequence[Any]]] = {}
        """By node whose table was read after planning: its entries for `inputs`."""
        self._decided_records: dict[int, Any] = {}
        self.entries = 0
        """How many ledger entries have been applied. Their events, in `ledger`, explain the attributes below."""
        self.jobs: dict[int, ledger.Job] = {}
        self.paused = False
        self.cancelled = False
        self.closed: ledger.FinalState | None = None
        self.closed_at: float | None = None
        self.final_exit_code: int | None = None
        self.publish_error: str | None = None
        self.spans: list[ledger.Span | None] = []
        self.driver: ledger.DriverProcesses | None = None
        self.learned_cap: int | None = None
        self.bad_hosts: dict[str, int] = {}
        self.jobs_before_bad_host = self.jobs_known_ended = 0
        """How many jobs there were when a bad host was last found, and when the run last closed or gave its jobs up."""
        self.unfinished_follow_ups = self.idle_guards = 0
        self.note: str | None = None
        self.fruitless_bundles: dict[int, int] = {}
        self.unbundled_because: str | None = None
        self.releases: list[float] = []
        self.actions: list[ledger.Action] = []
        self.priority = self.niceness = 0
        self.last_control = 0
        """The number of the last entry that retried, skipped or updated anything."""
        self.jobs_before_control = self.jobs_before_priority = self.jobs_before_skip = 0
        """How many jobs there were then, at the last change of `niceness`, and at the last confirmed skip."""
        self.may_leave_out = plan.may_leave_out
        """Whether the run can succeed with tasks that are skipped or have failed."""

    @classmethod
    @collector_paused()
    def load(cls, folder: RunFolder, *, journals: bool = True) -> RunState:
        header = read_header(folder)
        # The run's jobs are given the path that it was submitted with, which the workers are known to have.
        if header.work and header.work != folder.work and files.is_same_file(header.work, folder.work):
            folder = RunFolder.numbered(header.work, header.number)
        with report_damage(folder.plan):
            state = cls(folder, header, Plan.from_json(files.read_json(folder.plan)))
            for position, inherited in (files.read_json(folder.inherited) or {}).items():
                state._load_reused(int(position), inherited)
        state.read_ledger()
        if journals:
            state.read_journals()
        else:
            state.update_left_out()
        return state

    def _load_reused(self, position: int, inherited: dict[str, Any]) -> None:
        node = self.nodes[position]
        node.not_reused_because = inherited.get("fresh_because")
        node.remade, self.spare[position] = dict(inherited.get("remade", ())), inherited.get("spare", {})
        node.asked_again = parse_ranges(inherited.get("asked_again", ""))
        was_deferred, node.deferred = node.deferred is not None, inherited.get("deferred")
        node.is_only_reused = inherited.get("only_reused", False)
        if node.deferred is not None:
            node.chunks = None
        elif "items" in inherited:
            self.expand(position, inherited["items"])
        elif "chunks" in inherited:
            self.set_chunks(position, Chunks(*inherited["chunks"]))
            node.input_stamps = inherited["input_stamps"]
            self.add_inputs(position, inherited["inputs"])
        elif was_deferred:
            self.set_chunks(position, node.planned.chunks)
        for row in inherited["results"]:
            node.reused[row[0]] = Origin(*row[1:4])
            node.results[row[0]] = Attempt(*row[4:])

    def update_left_out(self) -> None:
        """Work out anew which chunks the run goes on without. Reading the ledger or the journals does so too."""
        for position in range(len(self.nodes) if self.may_leave_out else 0):
            update_left_out(self.nodes, position)

    @property
    def all_succeeded(self) -> bool:
        """Whether the ledger alone shows that every task has succeeded, so that no journal need be read."""
        return self.closed == "succeeded" and not self.may_leave_out

    @cached_property
    def records(self) -> RunRecords:
        """The files of the results whose journals have been read."""
        return RunRecords(self.folder, self.nodes, self.journals, self._decided_records)

    def drop_records(self) -> None:
        """Forget `records` until they are next used, so that showing progress does not have to parse them."""
        # A journal's records can be taken only once, so they must be kept if any journal has been read.
        if not self.journals:
            vars(self).pop("records", None)

    @cached_property
    def inputs(self) -> Mapping[str, Sequence[InputFile]]:
        """The files of each entry of `inputs`, as they were at submission."""
        with report_damage(self.folder.inputs):
            stored = {} if self.plan.input_files else files.read_json(self.folder.inputs) or {}
            for later in self.later_inputs.values():
                stored.update(later)
            return {**self.plan.input_files, **{name: [InputFile(*r) for r in rows] for name, rows in stored.items()}}

    def add_inputs(self, position: int, entries: Mapping[str, Sequence[Any]]) -> None:
        self.later_inputs[position] = entries
        vars(self).pop("inputs", None)

    @cached_property
    def original(self) -> str | None:
        """Where the run was made, if it has since been moved or copied. Its jobs and commands name that place."""
        work, plan = self.header.work, self.plan
        if work is not None:
            then, now = work, self.folder.work
        elif plan.file and self.header.file:
            then, now = plan.file, os.path.normpath(f"{self.folder.work}/{self.header.file}")
            if not os.path.exists(now):
                return None
        else:
            return None
        return None if then == now or files.is_same_file(then, now) else then

    @property
    def is_copy(self) -> bool:
        """Whether the run is still at its original place too, where its jobs and processes belong."""
        return self.original is not None and os.path.exists(self.original)

    def refresh(self) -> None:
        self.read_ledger()
        self.read_journals()

    def read_ledger(self) -> bool:
        """Apply the ledger's new entries, and return whether there were any."""
        before = self.entries
        while (events := ledger.read_entry(self.folder, self.entries + 1)) is not None:
            with report_damage(self.folder.entry(self.entries + 1)):
                self._apply_entry(events)
        for job in self.jobs.values():
            if job.id is None:
                job.id = files.read_json(self.folder.job_binding(job.number), fresh=True)
        if self.entries > before:
            self.update_left_out()
        return self.entries > before

    @collector_paused()
    def read_journals(self) -> bool:
        """Take in the journals' new lines, and return whether any task has started or ended."""
        if not self._has_read_repeated_run:
            self._read_repeated_run()
        totals = [node.total for node in self.nodes]
        records, self._early_records = self._early_records, []
        self._record(records, totals)
        has_news = len(self._early_records) < len(records)
        # A requeued element's later journal sorts after its earlier one.
        for name in sorted(files.list_names(self.folder.journals), key=lambda name: (len(name), name)):
            if name in self.own_journals:
                continue
            if name not in self.journals:
                self.journals[name] = JournalReader(f"{self.folder.journals}/{name}")
            if (reader := self.journals[name]).end is None and (records := reader.read()):
                self._record(records, totals)
                has_news = True
        if "records" in vars(self):
            self.records.refresh()
        self.update_left_out()
        return has_news

    def _read_repeated_run(self) -> None:
        other = RunState.load(RunFolder.numbered(self.folder.work, self.header.repeats or 0))
        for node in self.nodes:
            theirs = other.nodes[position := other.plan.positions[node.planned.name]]
            node.results = theirs.results
            node.reused = {c: theirs.reused.get(c) or Origin(other.header.number, position, c) for c in theirs.results}
        self._has_read_repeated_run = True

    def damage_notes(self) -> list[str]:
        """Name the journals, among those that have been read, with lines that could not be."""
        damaged = [reader.path for reader in self.journals.values() if reader.is_damaged]
        return [f"Damaged lines in {some_of(damaged)} were passed over. Their tasks count as not done."] * bool(damaged)

    def _record(self, records: list[TaskRecord], totals: list[int]) -> None:
        for position, chunk, attempt in records:
            if 0 <= position < len(totals) and 0 <= chunk < totals[position]:
                self.nodes[position].record(chunk, attempt)
            else:
                self._early_records.append(TaskRecord(position, chunk, attempt))

    def element_journals(self, job: int, element: int) -> list[JournalReader]:
        """The array element's journals, one for each time that the scheduler has started it."""
        readers: list[JournalReader] = []
        while reader := self.journals.get(os.path.basename(self.folder.element_journal(job, element, len(readers)))):
            readers.append(reader)
        return readers

    def commit(self, *events: ledger.Event) -> None:
        """Add a decision to the ledger. Raises Conflict if another was added since this state was read."""
        text = ledger.encode_entry(events)
        if not files.create(self.folder.entry(self.entries + 1), text):
            raise Conflict
        self._apply_entry(list(events))
        self.update_left_out()
        logger.info("run %s, ledger entry %d: %.1000s", self.header.id, self.entries, text)

    def commit_regardless(self, *events: ledger.Event) -> None:
        """Add events that hold whatever others have decided meanwhile."""
        while True:
            try:
                return self.commit(*events)
            except Conflict:
                self.read_ledger()

    def _apply_entry(self, events: list[ledger.Event]) -> None:
        for event in events:
            self._apply(event)
        self.entries += 1

    def _apply(self, event: ledger.Event) -> None:
        match event:
            case ledger.ActionNoted(action):
                self.actions.append(action)
            case (
                ledger.TasksRetried() | ledger.SkipsRequested() | ledger.RequestsUpdated() | ledger.RunPriorityChanged()
            ):
                self._apply_control(event)
            case ledger.SkipsConfirmed():
                self._confirm_skips(event)
            case ledger.FailuresAllowed(positions):
                for position in positions:
                    self.nodes[position].allowed_in_ledger = True
            case ledger.JobsPlanned(jobs):
                self.jobs.update({job.number: job for job in jobs})
            case ledger.JobsAbandoned(numbers):
                for number in numbers:
                    self.jobs[number].id = VOID
            case ledger.ElementsSettled(elements):
                for number, indices in elements.items():
                    self.jobs[number].settled |= indices
            case ledger.ElementsFenced(elements):
                for number, indices in elements.items():
                    self.jobs[number].fenced |= indices
            case ledger.ElementsRelinked(rows):
                for number, ranges, awaited in rows:
                    self.jobs[number].relinked.update({index: set(awaited) for index in parse_ranges(ranges)})
            case ledger.BundleRetiring(number):
                self.jobs[number].is_retiring = True
            case ledger.FruitlessBundlesCounted((kind, count)):
                self.fruitless_bundles[kind] = count
            case ledger.TasksUnbundled(tasks, because):
                self.unbundled_because = because or self.unbundled_because
                for position, ranges in tasks:
                    self.nodes[position].unbundled.update(parse_ranges(ranges))
            case ledger.IdleGuardsCounted():
                self.idle_guards = event.idle_guards
            case ledger.HoldsChanged(holds):
                for number, held in holds.items():
                    self.jobs[number].held = held
            case ledger.AttemptsJudged(verdicts):
                for verdict in verdicts:
                    self.nodes[verdict.node].judge(verdict)
            case ledger.RunResumed(last_failures):
                self._resume(last_failures)
            case ledger.ItemListsRead(lists):
                for position, items in lists.items():
                    self.expand(position, items)
            case ledger.ReuseDecided(entries):
                self._load_decided(entries)
            case ledger.ResumeTimeNoted(moment):
                self.releases.append(moment)
            case ledger.PauseChanged():
                self.paused = event.paused
            case ledger.RunCancelled():
                self.cancelled = event.cancelled
            case ledger.HiddenJobsGivenUp():
                self.jobs_known_ended = len(self.jobs)
            case ledger.RunClosed():
                self.closed, self.final_exit_code, self.spans = event
                self.jobs_known_ended = len(self.jobs)
            case ledger.CloseTimeNoted():
                self.closed_at = event.closed_at
            case ledger.PublishingFailed():
                self.publish_error = event.publish_error
            case ledger.DriverChanged():
                self.driver = event.driver
            case ledger.CapLearned():
                self.learned_cap = event.learned_cap
            case ledger.BadHostsFound(hosts):
                self.bad_hosts.update(hosts)
                self.jobs_before_bad_host = len(self.jobs)
            case ledger.FollowUpsCounted():
                self.unfinished_follow_ups = event.unfinished_follow_ups
            case ledger.NoteChanged():
                self.note = event.note

    def _apply_control(
        self, event: ledger.TasksRetried | ledger.SkipsRequested | ledger.RequestsUpdated | ledger.RunPriorityChanged
    ) -> None:
        self.last_control, self.jobs_before_control = self.entries + 1, len(self.jobs)
        match event:
            case ledger.TasksRetried(retried, restarted):
                for position, chunk, number in retried:
                    self.nodes[position].count_retries_anew(chunk, number)
                for position, chunk, number in restarted:
                    self.nodes[position].restarted_by[chunk, number] = self.actions[-1]["user"]
                for position, chunk, _ in {*map(tuple, retried), *map(tuple, restarted)}:
                    (node := self.nodes[position]).controlled_at.setdefault(chunk, []).append(self.actions[-1]["time"])
                    if node.planned.max_parallel:  # The retry must not wait behind all of the node's other jobs.
                        node.jobs_before_reordering = len(self.jobs)
            case ledger.SkipsRequested(tasks):
                self.may_leave_out = True
                for position, ranges in tasks:
                    self._request_skip(self.nodes[position], ranges, self.actions[-1])
            case ledger.RequestsUpdated(rows):
                self._update(rows)
            case ledger.RunPriorityChanged():
                self.jobs_before_priority = self.jobs_before_priority if event[1] == self.niceness else len(self.jobs)
                self.priority, self.niceness = event

    @staticmethod
    def _request_skip(node: NodeState, ranges: str | None, action: ledger.Action) -> None:
        if ranges is None:
            node.all_skipped_by, node.error = action["user"], None
        for chunk in parse_ranges(ranges or ""):
            node.skipped_by[chunk] = action["user"]
            node.unconfirmed_skips.add(chunk)
            node.controlled_at.setdefault(chunk, []).append(action["time"])

    def _confirm_skips(self, event: ledger.SkipsConfirmed) -> None:
        self.jobs_before_skip = len(self.jobs) if event.skipped else self.jobs_before_skip
        for position, ranges in (*event.skipped, *event.too_late):
            self.nodes[position].unconfirmed_skips.difference_update(parse_ranges(ranges))
        for position, ranges in event.too_late:
            for chunk in parse_ranges(ranges):
                del self.nodes[position].skipped_by[chunk]

    def _update(self, rows: list[tuple[int, str | None, dict[str, Any]]]) -> None:
        niceness = self.niceness_by_node()
        for position, ranges, values in rows:
            self.nodes[position].update(None if ranges is None else parse_ranges(ranges), values, len(self.jobs))
        self.plan = replace(self.plan, nodes=[node.planned for node in self.nodes])
        for node, before, now in zip(self.nodes, niceness, self.niceness_by_node(), strict=True):
            node.jobs_before_reordering = node.jobs_before_reordering if before == now else len(self.jobs)
        # A task that a job has must not also fit a bundle once it asks for less.
        for job in self.work_jobs() if self.plan.bundles else ():
            self.nodes[job.node].unbundled.update(chunk for pack in job.elements for chunk in pack)

    def niceness_by_node(self) -> list[int]:
        """How far each node's priority is below the highest in the run, plus the run's own `niceness`."""
        top = max(node.priority for node in self.plan.nodes)
        return [self.niceness + top - node.priority for node in self.plan.nodes]

    def _load_decided(self, entries: Mapping[int, dict[str, Any]]) -> None:
        for position, entry in entries.items():
            if "error" in entry:
                self.nodes[position].error = entry["error"]
            else:
                self._load_reused(position, entry)
                self._decided_records[position] = entry["records"]
        if "records" in vars(self):
            self.records.refresh()

    def _resume(self, last_failures: list[tuple[int, int, int]]) -> None:
        for position, chunk, number in last_failures:
            self.nodes[position].count_retries_anew(chunk, number)
        for node in self.nodes:
            if node.chunks is None:
                node.error = None
        self.paused = self.cancelled = False
        self.closed = self.closed_at = self.note = self.final_exit_code = self.publish_error = None
        self.unfinished_follow_ups = 0

    def item_list_path(self, position: int) -> str:
        """The file that a fan-out's `from` or `table` names."""
        planned = self.plan.nodes[position]
        source, folder = planned.source or (), os.path.join(self.plan.cwd, planned.program.folder)
        values = self.out_placeholders(nodes_named(placeholders_in([source])))
        return table_file(source, values, folder) if planned.rule else os.path.join(folder, render(source, values))

    def expand(self, position: int, items: list[str] | str) -> None:
        """Give a fan-out its items, or the reason why it has none."""
        if isinstance(items, str):
            self.nodes[position].error = items
        else:
            self.set_chunks(position, Chunks.of_items(items))

    def set_chunks(self, position: int, chunks: Chunks | None) -> None:
        """Give a node its chunks. Nodes that copy them through `needs_each` get them too."""
        self.nodes[position].chunks, changed = chunks, [position]
        for one in changed:
            for index in (one, *self.plan.dependents[one]):
                node = self.nodes[index]
                partners = [self.nodes[other] for other in node.planned.needs_each]
                copies = not (node.planned.has_own_chunks or node.planned.rule or node.deferred is not None)
                if node.chunks is None and copies and (copied := partners[0].chunks):
                    node.chunks = copied._replace(links=None, resources=None)
                    changed.append(index)
                for partner in (other for other in partners if link_to(node.chunks, other.planned.name) is None):
                    if node.chunks and partner.chunks and node.total != partner.total:
                        node.error = f"it has {node.total} chunks, but {partner.planned.name!r} has {partner.total}"

    def locate(self, node: str, chunk: int | None, place: str = "") -> int:
        """Return the position of a node that the user has named, and check that it has the chunk."""
        positions = self.plan.positions
        if node not in positions:
            raise InputError(f"run {self.header.id} has no node {node!r}", suggest(node, positions))
        total = self.nodes[positions[node]].total
        if chunk is not None and self.nodes[positions[node]].chunks is None:
            raise InputError(f"the chunks of {node!r} are not known yet", "Name the node alone.", place=place)
        if chunk is not None and not 0 <= chunk < total:
            raise InputError(f"{node!r} has no chunk {chunk}", f"It has {total}, numbered from 0.", place=place)
        return positions[node]

    def select(self, text: str, chunk: int | None = None) -> tuple[int, list[int] | None]:
        """Find the node and the chunks that the user has named, as `NODE`, `NODE@ITEMS`, or a node and a number."""
        node, items = split_selector(text, self.plan.positions)
        if items is None:
            return self.locate(node, chunk), None if chunk is None else [chunk]
        position = self.locate(node, None)
        return position, select(node, self.nodes[position].chunks, items)

    def out(self, position: int) -> str:
        planned = self.plan.nodes[position]
        return out_folder(self.folder.work, planned.name, planned.key)

    def out_placeholders(self, names: Iterable[str]) -> dict[str, str]:
        """The value of `nodes.X.out` for each of these nodes."""
        return {f"nodes.{name}.out": self.out(self.plan.positions[name]) for name in names}

    def node_manifest(self, position: int) -> NodeManifest:
        node = self.nodes[position]
        paths = self.out_placeholders(nodes_named(node.planned.program.uses))
        paths.update({"out": self.out(position), PYTHON: self.plan.python})
        if node.planned.program.call:
            paths["pickles"] = self.folder.pickles
        return NodeManifest(position, node.planned.name, node.planned.program, node.chunks or Chunks(0), paths)

    def log_path(self, position: int, chunk: int, attempt: int) -> str:
        node = self.nodes[position]
        if origin := node.reused.get(chunk):
            folder = RunFolder.numbered(self.folder.work, origin.run)
            return folder.log(origin.node, node.planned.name, origin.chunk, attempt)
        return self.folder.log(position, node.planned.name, chunk, attempt)

    def planned_for(self, job: ledger.Job) -> PlannedNode:
        """A work job's node, with the resources that its chunks' items ask for. All of them ask for the same."""
        if job.kind == "bundle":
            return self.plan.bundle_node(job.bundle)
        return self.nodes[job.node].planned_for(job.elements[0][0])

    def work_jobs(self) -> list[ledger.Job]:
        """The jobs that run one node's tasks, except those that were never submitted."""
        return [job for job in self.jobs.values() if job.kind == "work" and not job.is_void]

    def open_bundles(self) -> list[ledger.Job]:
        """The bundles that have been submitted, and have not been judged."""
        return [job for job in self.jobs.values() if job.kind == "bundle" and not job.is_void and not job.settled]

    def open_elements(self, job: ledger.Job) -> list[int]:
        """A work job's array elements that have not been judged, and have a chunk with no result."""
        node = self.nodes[job.node]
        return [
            index
            for index, chunks in enumerate(job.elements)
            if index not in job.settled and not all(c in node.results or node.was_told_to_skip(c) for c in chunks)
        ]

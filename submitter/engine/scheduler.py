"""The base class of cluster engines, and the types that it exchanges with the core."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from ..planning.plan import PlannedNode
from ..planning.program import Mpi
from ..planning.resources import Resources
from ..ranges import parse_spans
from ..store import files
from ..store.layout import RunFolder
from ..store.ledger import Condition, Link, Owner
from .base import Engine, Presets
from .site import MAX_ELEMENTS, Host, Site

Phase = Literal["waiting", "queued", "held", "never", "parked", "running", "ended"]
"""A job's state in the queue. A `waiting` job waits for a dependency or a scheduling pass, and a `queued` one for room.
`never` means that its dependency cannot be met. `parked` means that the scheduler holds it after an error, like Eqw."""


@dataclass(frozen=True)
class Capabilities:
    """What the scheduler can do. The core works around the rest, or tells the user."""

    dependencies: Literal["full", "batch", "none"] = "full"
    """Which jobs a job can depend on: any, only those of the same `submit` call, or none."""
    follow_ups: Literal["any", "all", "timer"] = "any"
    """Whether a follow-up job starts when any of its dependencies is met, when all are, or only after a delay."""
    slot_ranges: Literal["native", "resize", "none"] = "none"
    """Whether a job can ask for a range of slots, can be resized while it is pending, or just gets the minimum."""
    spans_hosts: bool = False
    """Whether one job can have several hosts. Its script then passes `hosts` and `launcher` to the runner."""
    holds: bool = True
    """Whether `hold` and `release` work. Without them, a pause takes pending jobs out of the queue."""
    parks_silently: bool = False
    """Whether a job that is held after an error triggers no follow-up job. Follow-ups on a timer then find it."""
    ignores: Collection[str] = ()
    """The settings that it cannot honour: `priority`, or fields of `Resources`. Planning warns of them."""
    submits_one_by_one: bool = True
    """Whether `submit` sends jobs one at a time, so that those after a failed one are known not to be queued."""
    verifies: bool = False
    """Whether `verify` works. The scheduler then has the last word on a request that seems to fit no host."""
    picks_queue: bool = False
    """Whether the scheduler itself finds a queue that fits a job. `init --profile` then lists no `queues`."""
    relinks: Literal["none", "jobs", "elements"] = "none"
    """Whether `relink` works, for whole jobs or for single array elements too. If not, dependents are resubmitted."""
    workers_submit: bool = False
    """Whether a work job can use this engine as a follow-up job does. That saves the follow-up's wait in the queue."""
    mails: bool = False
    """Whether `mail_directives` works. Without it, a profile's `notify.mail` gets a warning."""


@dataclass(frozen=True)
class SchedulerNodeOptions:
    """The options that both a node and a profile can set. `directives` are in the scheduler's own syntax."""

    account: str | None = None
    directives: Sequence[str] = ()

    def __post_init__(self) -> None:
        for value in vars(self).values():
            for text in value if isinstance(value, (list, tuple)) else [value]:
                if isinstance(text, str) and text not in getattr(self, "setup", ()) and re.search(r"[\x00-\x1f]", text):
                    raise ValueError(f"{text!r} is more than one line. Give a list, with one entry for each.")


@dataclass(frozen=True)
class SchedulerOptions(SchedulerNodeOptions):
    """The options of every cluster engine. docs/profiles.md describes each one."""

    queue: str | None = None
    drop_directives: Sequence[str] = ()
    setup: Sequence[str] = ()
    templates: Mapping[str, str] = field(default_factory=dict)
    """Replacement templates by name. A profile gives each one's path, and the plan stores its text."""
    python: str | None = None
    max_queued: int | None = None
    max_array: int | None = None
    check_hosts: bool = True
    elastic: bool = True
    grace_s: float | None = None
    poll_s: float = 5.0
    timeout_s: float = 60.0
    follow_up: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Settings for follow-up jobs, which the core applies to their requests. Times are in seconds and memory in MB."""
    mpi_launcher: Sequence[str] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, minimum in (("max_queued", 4), ("max_array", 1), ("grace_s", 0), ("poll_s", 0), ("timeout_s", 1)):
            if (value := getattr(self, name)) is not None and value < minimum:
                raise ValueError(f"{name} is {value}. Give {minimum} or more.")


@dataclass(frozen=True)
class JobRequest:
    """A job to submit: either an array that runs tasks, or a follow-up job."""

    number: int
    name: str
    """The job's unique name. It needs no quoting, and ends in `RUN_ID.NUMBER`, which `job_number` looks for."""
    comment: str
    folder: RunFolder
    command: Sequence[str]
    """What the job runs. An array's script appends the job id, host and so on as `name=value` arguments."""
    resources: Resources
    size: int | None = None
    """The array's length. None for a follow-up job."""
    links: Sequence[Link] = ()
    """The job's dependencies. An array waits for all of them. For a follow-up job, see `Capabilities.follow_ups`."""
    delay_s: int = 0
    held: bool = False
    max_parallel: int | None = None
    niceness: int = 0
    """How far the job's priority is below the highest in the run."""
    options: Any = field(default_factory=SchedulerNodeOptions)
    site: Site | None = None
    """None in a dry run without the scheduler."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The profile's options that differ for this job. `SchedulerEngine.options_for` applies them."""
    mpi: Mpi | None = field(default=None, kw_only=True)
    """For a node with `mpi`: its `ranks`, and the `slots` of each. The script may pass `mpi_launcher` to the runner."""
    notice_s: int | None = field(default=None, kw_only=True)
    """For a node with `checkpoint`: how long before the job is ended the runner would like SIGUSR1 or SIGUSR2."""
    may_be_relinked: bool = field(default=False, kw_only=True)
    """A job that it waits for may be retried, so the scheduler should keep it if that job fails. See `relink`."""

    @property
    def script(self) -> str:
        return self.folder.job_script(self.number)


class Submission(NamedTuple):
    """The files to write for a job, as text by path, and the command that then submits it."""

    files: Mapping[str, str]
    command: Sequence[str]


class Seen(NamedTuple):
    """A row of the queue: the state that some of a job's array elements share. A follow-up job has only element 0."""

    job: int
    id: str
    elements: Sequence[int]
    phase: Phase
    reason: str | None = None
    """Why it ended or was parked: out_of_memory, timeout, cancelled, preempted, lost, parked, or never (as `Phase`).
    For a `queued` job, `unfit` says that it can never start as it is, and `detail` what to change."""
    detail: str | None = None
    slots: int | None = None
    host: str | None = None
    time_s: int | None = None
    name: str | None = None
    """The name to show, where `element_name` would be wrong."""

    @staticmethod
    def parse_elements(text: str, first: int = 0) -> list[int]:
        """Parse `1-9:2,12`, counted from `first`, into elements counted from 0. Raise ValueError if it is invalid."""
        spans = parse_spans(text) if re.fullmatch(r"[0-9,:-]+", text) else []
        in_bounds = all(first <= span.start and span.stop <= first + MAX_ELEMENTS for span in spans)
        if not in_bounds or not 0 < sum(map(len, spans)) <= MAX_ELEMENTS:
            raise ValueError(f"{text!r} is not a list of array elements")
        return [index - first for span in spans for index in span]


class Target(NamedTuple):
    """The array elements of a job to cancel, hold, release or resize. None stands for the whole job."""

    id: str
    elements: Sequence[int] | None = None


class Prerequisite(NamedTuple):
    """A job, or some of its array elements, that a pending job is to wait for."""

    condition: Condition
    """As in `Link`, and never `failed`. With `each`, `target` is a whole job."""
    target: Target


class Choice(NamedTuple):
    """A value that one of the profile's options could take at this site, for `init --profile` and `doctor` to try."""

    option: str
    value: Any
    is_default: bool = False
    """Whether it is what the user's jobs get without the option."""
    time_s: int | None = None
    """The limits for one job that come with an account or a QOS."""
    slots: int | None = None
    max_queued: int | None = None


class SiteFault(NamedTuple):
    """Something in the site's set-up that would keep jobs from running, for `doctor` to report."""

    check: str
    detail: str
    fix: str
    options: Mapping[str, Any] = {}
    """The profile's options that cure it, if any do."""


def job_number(run_id: str, *texts: str) -> int | None:
    """Read a job's number from its name or comment: None for another run's job, and ValueError if the texts differ."""
    # Only the last run id counts: the label and the node's name, which come before it, may contain another run's id.
    tag = re.compile(rf"(?<![0-9]){re.escape(run_id)}\.(?!.*[0-9]-[a-z0-9]{{6}}\.[0-9])([0-9]{{1,9}})")
    numbers = {int(match[1]) for text in texts if (match := tag.search(text))}
    if len(numbers) > 1:
        raise ValueError(f"{texts} name different jobs")
    return min(numbers, default=None)


class SchedulerEngine(Engine, ABC):
    """An engine that submits jobs to a scheduler. See docs/writing-an-engine.md.

    Methods raise SchedulerUnreachable if the outcome is unknown, QueueFull at a job limit, and else SchedulerError.
    """

    Options: ClassVar[type[Any]] = SchedulerOptions
    NodeOptions: ClassVar[type[Any]] = SchedulerNodeOptions
    capabilities: ClassVar[Capabilities] = Capabilities()

    def shortcomings(self, node: PlannedNode) -> Iterator[str]:
        resources = node.resources
        requested = {**vars(resources), "priority": node.priority, "gpus": resources.gpus[1]}
        if node.program.roles and not self.capabilities.spans_hosts:
            yield "runs all of a node's roles on one host"
        if node.program.mpi and resources.hosts > 1 and not self.capabilities.spans_hosts:
            yield "runs all of a node's MPI ranks on one host"
        for key in filter(requested.get, self.capabilities.ignores):
            yield f"cannot honour {key.removesuffix('_mb').removesuffix('_s')}"
        if self.capabilities.slot_ranges == "none" and "slots" in resources.outright and len(set(resources.slots)) > 1:
            yield "has no slot ranges, and gives the minimum"

    def presets(self, node_options: Mapping[str, Any]) -> Presets:
        return Presets(limits_hosts=bool(self.options.directives or node_options.get("directives")))

    @abstractmethod
    def site(self) -> Site:
        """Ask the scheduler for its hosts and limits."""

    @abstractmethod
    def prepare(self, request: JobRequest, ids: Mapping[int, str]) -> Submission:
        """Build a job's files and command, and change nothing. `ids` maps job numbers to the scheduler's ids."""

    @abstractmethod
    def send(self, request: JobRequest, submission: Submission) -> str:
        """Submit one job, whose files are already written, and return its id. Never retry: it might run twice."""

    @abstractmethod
    def query(self, run_id: str, folder: RunFolder) -> list[Seen]:
        """List all of the run's jobs in one call, matching them by name. A job that is left out counts as ended."""

    @abstractmethod
    def cancel(self, targets: Sequence[Target]) -> None:
        """Cancel the targets, which are ordered with dependents first. One that has already ended is no error."""

    @abstractmethod
    def element_name(self, job_id: str, element: int) -> str:
        """Name an array element as the scheduler's own tools do, such as `17_3`."""

    def submit(self, requests: Sequence[JobRequest], ids: Mapping[int, str]) -> Iterator[tuple[int, str]]:
        """Submit the jobs in order, and yield each one's number and id as soon as the scheduler accepts it."""
        known = dict(ids)
        for request in requests:
            submission = self.prepare(request, known)
            for path, text in submission.files.items():
                files.replace(path, text, mode=0o777)
            known[request.number] = self.send(request, submission)
            yield request.number, known[request.number]

    def preview(self, requests: Sequence[JobRequest]) -> list[Submission]:
        ids = {request.number: f"JOB{request.number}" for request in requests}
        return [self.prepare(request, ids) for request in requests]

    def verify(self, request: JobRequest, submission: Submission) -> None:
        """Raise what `send` would, or SchedulerError if no host could ever run the job. Leave nothing in the queue."""
        raise NotImplementedError("an engine that states `verifies=True` implements this")

    def owner(self) -> Owner:
        """Name the user and the scheduler that jobs from this process belong to. Each job's owner is recorded."""
        return Owner(str(os.getuid()))

    def query_owners(self, run_id: str, folder: RunFolder, owners: Collection[Owner]) -> list[Seen]:
        """Do as `query`, for a run whose jobs have these owners. Override it if the scheduler lists jobs by user."""
        return self.query(run_id, folder)

    def why_hidden(self, owner: Owner) -> str | None:
        """Say why a query from this process may leave out that owner's live jobs, or return None if it cannot."""
        return None

    def follow_up_directives(self) -> Sequence[str]:
        """Return the profile's directives without those that choose a task's size, time or queue."""
        directives: Sequence[str] = self.options.directives
        return directives

    def mail_directives(self, address: str) -> Sequence[str]:
        """Return the directives that make the scheduler send one mail, with the job's name, when a small job ends.

        `address` needs no quoting, and can be several, joined by commas. If it is empty, the mail is for the user.
        """
        raise NotImplementedError("an engine that states `mails=True` implements this")

    def options_for(self, request: JobRequest) -> Any:
        """Return the profile's options as they apply to this job."""
        return replace(self.options, **request.overrides) if request.overrides else self.options

    def choices(self) -> list[Choice]:
        """List the user's accounts and the like, and the spellings that some sites insist on."""
        return []

    def max_memory_mb(self, host: Host) -> int:
        """Return the most that one job can have on a host. Its queue may allow less than all."""
        return host.memory_mb

    def site_faults(self) -> Iterator[SiteFault]:
        return iter(())

    def hold(self, targets: Sequence[Target]) -> None:
        raise NotImplementedError("implement this, or state `holds=False`")

    def release(self, targets: Sequence[Target]) -> None:
        raise NotImplementedError("implement this, or state `holds=False`")

    def resize(self, target: Target, slots: int) -> None:
        raise NotImplementedError('an engine that states `slot_ranges="resize"` implements this')

    def resize_to(self, target: Target, resources: Resources) -> None:
        """Do as `resize`. Override it if other amounts, such as memory, are counted per slot."""
        self.resize(target, resources.slots[0])

    def relink(self, target: Target, prerequisites: Sequence[Prerequisite]) -> None:
        """Replace all that a pending job waits for, even if one of its dependencies has failed. The list may be empty.

        Raise SchedulerError if the scheduler refuses. The core then submits the job again.
        """
        raise NotImplementedError("an engine that states `relinks` implements this")

    def output_path(self, folder: RunFolder, job: int, element: int) -> str:
        return folder.job_output(job, element)

    def diagnose(self, output: str) -> str | None:
        """Find why a job ended, such as `timeout`, in the last part of its output. Return None if it does not say."""
        return None

    def render(self, template: str, request: JobRequest, **values: Any) -> str:
        from ..planning.job_templates import render_template

        options = self.options_for(request)
        return render_template(
            self.template_package, options.templates, template, job=request, options=options, **values
        )

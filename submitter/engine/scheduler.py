"""What a cluster engine implements: build a request, parse the reply, state what the scheduler can do."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from ..planning.plan import PlannedNode, Resources
from ..ranges import parse_spans
from ..store import files
from ..store.layout import RunFolder
from ..store.ledger import Link
from .base import Engine
from .site import MAX_ELEMENTS, Site

Phase = Literal["waiting", "queued", "held", "never", "parked", "running", "ended"]
"""`waiting`: for a dependency, or not yet considered. `queued`: considered, and there was no room.
`never`: its dependency cannot be met. `parked`: the scheduler put it aside after an error."""


@dataclass(frozen=True)
class Capabilities:
    """What the scheduler can do. The core works around the rest, or tells the user."""

    dependencies: Literal["full", "batch", "none"] = "full"
    """Which jobs work can be linked to: any, those of the same `submit` call, or none."""
    follow_ups: Literal["any", "all", "timer"] = "any"
    """A follow-up starts when any of its links is met, when all are, or only ever after its delay."""
    slot_ranges: Literal["native", "resize", "none"] = "none"
    """`resize`: it has no range of its own, but `resize` changes a pending job. `none`: tasks get the minimum."""
    spans_hosts: bool = False
    """One job can have several hosts. Its script then passes the facts `hosts` and `launcher`."""
    holds: bool = True
    """Without `hold` and `release`, a pause takes pending jobs out of the queue."""
    parks_silently: bool = False
    """A parked job meets no link, so that only a follow-up on a timer can find it."""
    ignores: Collection[str] = ()
    """Keys that it cannot honour, which planning warns of: `priority`, or those of `Resources`."""
    submits_one_by_one: bool = True
    """When `submit` raises, the requests after the first unanswered one were never sent."""


@dataclass(frozen=True)
class SchedulerNodeOptions:
    account: str | None = None
    directives: Sequence[str] = ()
    """Added to the job script, in the scheduler's own syntax."""

    def __post_init__(self) -> None:
        for value in vars(self).values():
            for text in value if isinstance(value, (list, tuple)) else [value]:
                if isinstance(text, str) and text not in getattr(self, "setup", ()) and re.search(r"[\x00-\x1f]", text):
                    raise ValueError(f"{text!r} is more than one line. Give a list, with one entry for each.")


@dataclass(frozen=True)
class SchedulerOptions(SchedulerNodeOptions):
    queue: str | None = None
    drop_directives: Sequence[str] = ()
    setup: Sequence[str] = ()
    """Shell lines that every job runs before it starts Python."""
    templates: Mapping[str, str] = field(default_factory=dict)
    """By a template's name: a file in the profile, and that file's text in the plan."""
    python: str | None = None
    max_queued: int | None = None
    max_array: int | None = None
    check_hosts: bool = True
    elastic: bool = True
    grace_s: float | None = None
    poll_s: float = 5.0
    timeout_s: float = 60.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in (("max_queued", 4), ("max_array", 1), ("grace_s", 0), ("poll_s", 0), ("timeout_s", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise ValueError(f"{name} is {value}. Give {least} or more.")


@dataclass(frozen=True)
class JobRequest:
    """One array of work, or one follow-up."""

    number: int
    name: str
    """Safe characters only. It ends in the token that `job_number` finds."""
    comment: str
    folder: RunFolder
    command: Sequence[str]
    """For work, the script adds the scheduler's facts as `name=value` arguments."""
    resources: Resources
    size: int | None = None
    """The array's length. None for a follow-up."""
    links: Sequence[Link] = ()
    """Work waits for all of them, and a follow-up as `Capabilities.follow_ups` says."""
    delay_s: int = 0
    held: bool = False
    max_parallel: int | None = None
    niceness: int = 0
    """How far below the run's highest priority."""
    options: Any = field(default_factory=SchedulerNodeOptions)
    site: Site | None = None
    """None in a dry run without the scheduler."""

    @property
    def script(self) -> str:
        return self.folder.job_script(self.number)


class Submission(NamedTuple):
    files: Mapping[str, str]
    """Text by path."""
    command: Sequence[str]


class Seen(NamedTuple):
    """The scheduler's word on some elements of a job. A follow-up is element 0."""

    job: int
    id: str
    elements: Sequence[int]
    phase: Phase
    reason: str | None = None
    """Why it ended or was parked: out_of_memory, timeout, cancelled, preempted, lost, parked, or never."""
    detail: str | None = None
    slots: int | None = None
    host: str | None = None
    time_s: int | None = None

    @staticmethod
    def parse_elements(text: str, first: int = 0) -> list[int]:
        """Reads `1-9:2,12`, of an array that starts at `first`. Raises ValueError for what no array of ours holds."""
        spans = parse_spans(text) if re.fullmatch(r"[0-9,:-]+", text) else []
        in_bounds = all(first <= span.start and span.stop <= first + MAX_ELEMENTS for span in spans)
        if not in_bounds or not 0 < sum(map(len, spans)) <= MAX_ELEMENTS:
            raise ValueError(f"{text!r} is not a list of array elements")
        return [index - first for span in spans for index in span]


class Target(NamedTuple):
    id: str
    elements: Sequence[int] | None = None
    """None for the whole job."""


def job_number(run_id: str, *texts: str) -> int | None:
    """Which job of the run a scheduler's name or comment belongs to. An id alone is never trusted.

    Raises ValueError if they disagree.
    """
    # Only the last token counts: a label or a node's name, which come before it, may hold another run's id.
    token = re.compile(rf"(?<![0-9]){re.escape(run_id)}\.(?!.*[0-9]-[a-z0-9]{{6}}\.[0-9])([0-9]{{1,9}})")
    numbers = {int(match[1]) for text in texts if (match := token.search(text))}
    if len(numbers) > 1:
        raise ValueError(f"{texts} name different jobs")
    return min(numbers, default=None)


class SchedulerEngine(Engine, ABC):
    """Methods raise SchedulerUnreachable when a retry may help, QueueFull at a cap, and else SchedulerError."""

    Options: ClassVar[type[Any]] = SchedulerOptions
    NodeOptions: ClassVar[type[Any]] = SchedulerNodeOptions
    capabilities: ClassVar[Capabilities] = Capabilities()

    def shortcomings(self, node: PlannedNode) -> Iterator[str]:
        asked = {**vars(node.resources), "priority": node.priority, "gpus": node.resources.gpus[1]}
        if node.program.roles and not self.capabilities.spans_hosts:
            yield "runs all of a node's roles on one host"
        for key in filter(asked.get, self.capabilities.ignores):
            yield f"cannot honour {key.removesuffix('_mb').removesuffix('_s')}"
        if (
            self.capabilities.slot_ranges == "none"
            and "slots" in node.resources.outright
            and len(set(node.resources.slots)) > 1
        ):
            yield "has no slot ranges, and gives the minimum"

    @abstractmethod
    def site(self) -> Site: ...

    @abstractmethod
    def prepare(self, request: JobRequest, ids: Mapping[int, str]) -> Submission:
        """Pure. `ids` holds the scheduler's ids of the linked jobs."""

    @abstractmethod
    def send(self, request: JobRequest, submission: Submission) -> str:
        """Queue one job, whose files are written, and return its id. Never repeat a request."""

    @abstractmethod
    def query(self, run_id: str, folder: RunFolder) -> list[Seen]:
        """Every job that carries the run's token, in one call. A job that is left out has ended."""

    @abstractmethod
    def cancel(self, targets: Sequence[Target]) -> None:
        """Dependents come first. Jobs that have already ended are no error."""

    @abstractmethod
    def element_name(self, job_id: str, element: int) -> str:
        """As the scheduler's own tools print it."""

    def submit(self, requests: Sequence[JobRequest], ids: Mapping[int, str]) -> Iterator[tuple[int, str]]:
        """Queue all ready and dependent work, in order, and yield each job's number and id once accepted."""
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

    def hold(self, targets: Sequence[Target]) -> None:
        raise NotImplementedError("implement this, or state `holds=False`")

    def release(self, targets: Sequence[Target]) -> None:
        raise NotImplementedError("implement this, or state `holds=False`")

    def resize(self, target: Target, slots: int) -> None:
        raise NotImplementedError('an engine that states `slot_ranges="resize"` implements this')

    def output_path(self, folder: RunFolder, job: int, element: int) -> str:
        return folder.job_output(job, element)

    def diagnose(self, output: str) -> str | None:
        """A reason that shows only in the end of a job's output."""
        return None

    def render(self, template: str, request: JobRequest, **values: Any) -> str:
        from ..planning.job_templates import render_template

        return render_template(
            self.template_package, self.options.templates, template, job=request, options=self.options, **values
        )

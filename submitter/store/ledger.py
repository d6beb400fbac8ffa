"""The ledger: every decision about a run, as typed events.

An entry is one numbered JSON file that holds one or more events. An event's fields are its keys in that file.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from ..errors import report_damage
from ..planning.chunks import parse_elements
from ..processes import ProcessId
from ..ranges import format_ranges, parse_ranges
from . import files
from .journal import Reason
from .layout import VOID, RunFolder

FinalState = Literal["succeeded", "failed", "cancelled"]
Condition = Literal["succeeded", "each", "ended", "failed"]
JobKind = Literal["work", "bundle", "follow-up", "guard"]
ActionName = Literal["pause", "resume", "cancel", "retry", "skip", "update"]
Elements = dict[int, set[int]]
"""Array elements, by job number."""
Span = tuple[float, float]
"""The first start and the last end of some attempts."""
_OPTIONAL_JOB_FIELDS = ("owner", "avoid", "queue", "overrides", "bundle", "gpus", "calls_advance")


class Link(NamedTuple):
    """A dependency on another job. `each` joins two arrays of one size, element by element."""

    condition: Condition
    job: int


class Owner(NamedTuple):
    """Whose job it is, and in which scheduler, as the engine names them."""

    user: str
    """A name, or a numeric user id."""
    scheduler: str = ""
    """Such as a Slurm cluster's name. Empty if it is not known."""


@dataclass
class Job:
    """A scheduler job. Work waits for all of its links; a follow-up waits for any one of them, or for its delay."""

    number: int
    kind: JobKind
    links: list[Link] = field(default_factory=list)
    delay_s: int = 0
    node: int = -1
    chunks: str = ""
    pack: int = 1
    attempts: dict[str, int] = field(default_factory=dict)
    """The attempt number of each chunk that is past its first."""
    slots: int = 1
    memory_mb: int | None = None
    time_s: int | None = None
    held: bool = False
    owner: Owner | None = None
    """Format 1 has neither this nor the fields below."""
    avoid: list[str] = field(default_factory=list)
    """Hosts to keep off, because tasks have failed there."""
    queue: str | None = None
    """A follow-up's queue."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """The options in which a follow-up differs from the profile."""
    bundle: int = 0
    """A bundle's kind, as a position in `Plan.bundles`."""
    gpus: int = 0
    """A bundle's GPUs."""
    calls_advance: bool = False
    """Whether it calls `advance` itself as it ends, if there is something to do."""

    def __post_init__(self) -> None:
        self.owner = self.owner and Owner(*self.owner)
        self.links = [Link(*link) for link in self.links]
        self.id: str | None = None
        """The scheduler's id once it is known, or VOID."""
        self.settled: set[int] = set()
        """The array elements that have ended and been judged."""
        self.fenced: set[int] = set()
        """The array elements that must exit at once if they start."""
        self.relinked: dict[int, set[int]] = {}
        """By array element whose links have been replaced: the jobs that it now waits for."""
        self.is_retiring = False

    def to_json(self) -> dict[str, Any]:
        row = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value for name, value in row.items() if value or name not in _OPTIONAL_JOB_FIELDS}

    @property
    def runs_tasks(self) -> bool:
        return self.kind in ("work", "bundle")

    @property
    def is_void(self) -> bool:
        return self.id == VOID

    @cached_property
    def elements(self) -> list[list[int]]:
        """The chunks of each array element."""
        return parse_elements(self.chunks, self.pack)

    @cached_property
    def linked(self) -> set[int]:
        return {link.job for link in self.links}

    def waits_for(self, index: int) -> set[int]:
        """The jobs that a pending array element waits for now."""
        return self.relinked.get(index, self.linked)

    def attempt(self, chunk: int) -> int:
        return self.attempts.get(str(chunk), 1)


class Verdict(NamedTuple):
    """Why an attempt ended, where its runner could not record that."""

    node: int
    chunk: int
    attempt: int
    reason: Reason
    detail: str | None = None
    time_s: int | None = None
    host: str | None = None


class DriverProcesses(TypedDict):
    process: ProcessId
    owner: ProcessId | None
    """The process that an attached run ends with."""


class Action(TypedDict):
    """Something that a person did to a run."""

    time: float
    user: str
    host: str
    action: ActionName
    text: str


class ActionNoted(NamedTuple):
    action: Action
    """Who caused the other events of this entry."""


class JobsPlanned(NamedTuple):
    jobs: list[Job]
    """Recorded before they are submitted."""


class JobsAbandoned(NamedTuple):
    void: list[int]
    """Jobs that were recorded, and never sent to the scheduler."""


class ElementsSettled(NamedTuple):
    settled: Elements
    """They have ended and been judged, so another job may take their chunks."""


class ElementsFenced(NamedTuple):
    withdrawn: Elements
    """They exit at once if they start."""


class ElementsRelinked(NamedTuple):
    relinked: list[tuple[int, str, list[int]]]
    """A job, some of its pending array elements as ranges, and the jobs that the scheduler now makes them wait for."""


class BundleRetiring(NamedTuple):
    retiring: int
    """A bundle that will not start some ready task soon, so that another is needed for it."""


class FruitlessBundlesCounted(NamedTuple):
    fruitless: tuple[int, int]
    """A kind of bundle, and how many of those in a row have failed without starting a task."""


class TasksUnbundled(NamedTuple):
    unbundled: list[tuple[int, str]]
    """A node, and as ranges the chunks that are jobs of their own from now on."""
    unbundled_because: str | None = None
    """For the user, if all of a kind's tasks have left their bundles."""


class HoldsChanged(NamedTuple):
    held: dict[int, bool]


class AttemptsJudged(NamedTuple):
    verdicts: list[Verdict]


class RunResumed(NamedTuple):
    resumed: list[tuple[int, int, int]]
    """A node, a chunk and its last failed attempt. Retries count from there."""


class TasksRetried(NamedTuple):
    retried: list[tuple[int, int, int]]
    """A node, a chunk and its last attempt. Retries count from there."""
    restarted: list[tuple[int, int, int]]
    """A node, a chunk and its running attempt, which is to be ended."""


class SkipsRequested(NamedTuple):
    to_skip: list[tuple[int, str | None]]
    """A node, and as ranges the chunks that are to be ended and not started. None is a node with no chunks yet."""


class SkipsConfirmed(NamedTuple):
    skipped: list[tuple[int, str]]
    """Chunks that were to be skipped, and that nothing can be running any more. The run goes on without them."""
    too_late: list[tuple[int, str]]
    """Those that succeeded first. A host that has yet to see their results must not go on without them."""


class FailuresAllowed(NamedTuple):
    allowed: list[int]
    """The nodes whose dependents may have gone on without their failed chunks, so that it is too late to retry."""


class RequestsUpdated(NamedTuple):
    updated: list[tuple[int, str | None, dict[str, Any]]]
    """A node, its chunks as ranges or None for all, and new values for `Resources`, `retries` or `priority`.

    Beside `retries`, `kept` has the chunks that keep their old number until they are retried or resumed.
    """


class RunPriorityChanged(NamedTuple):
    priority: int
    niceness: int
    """How far that is below the highest priority among the user's runs."""


class ItemListsRead(NamedTuple):
    expanded: dict[int, list[str] | str]
    """By node: its items, or why they could not be read."""


class ReuseDecided(NamedTuple):
    decided: dict[int, dict[str, Any]]
    """By deferred node: its entry as in `inherited.json` with its `records`, or an `error` in its place."""


class ResumeTimeNoted(NamedTuple):
    released_at: float
    """When it was resumed. Only reports use this."""


class PauseChanged(NamedTuple):
    paused: bool


class RunCancelled(NamedTuple):
    cancelled: bool = True


class HiddenJobsGivenUp(NamedTuple):
    given_up: bool = True
    """The user has said to treat all jobs so far that cannot be seen as ended."""


class RunClosed(NamedTuple):
    closed: FinalState
    final_exit_code: int | None
    """Of the `finally` command."""
    spans: list[Span | None]
    """By node, if the run succeeded. With these its status needs no journal."""


class CloseTimeNoted(NamedTuple):
    closed_at: float
    """Only reports and notices use this."""


class PublishingFailed(NamedTuple):
    publish_error: str
    """Why a run whose tasks have all succeeded closes as failed."""


class DriverChanged(NamedTuple):
    driver: DriverProcesses | None


class CapLearned(NamedTuple):
    learned_cap: int
    """How many queued jobs the site seems to allow."""


class BadHostsFound(NamedTuple):
    bad_hosts: dict[str, int]
    """By host: how many tasks failed there and then succeeded elsewhere. The rest of the run avoids it."""


class FollowUpsCounted(NamedTuple):
    unfinished_follow_ups: int
    """How many follow-up jobs in a row have started and not finished."""


class IdleGuardsCounted(NamedTuple):
    idle_guards: int
    """How many guard jobs in a row have found no grown job to shrink."""


class NoteChanged(NamedTuple):
    note: str | None
    """Tells the user why the run cannot go on by itself."""


# The events of one entry apply in this order.
Event = (
    ActionNoted
    | JobsPlanned
    | JobsAbandoned
    | ElementsSettled
    | ElementsFenced
    | ElementsRelinked
    | BundleRetiring
    | FruitlessBundlesCounted
    | TasksUnbundled
    | HoldsChanged
    | AttemptsJudged
    | RunResumed
    | TasksRetried
    | SkipsRequested
    | SkipsConfirmed
    | FailuresAllowed
    | RequestsUpdated
    | RunPriorityChanged
    | ItemListsRead
    | ReuseDecided
    | ResumeTimeNoted
    | PauseChanged
    | RunCancelled
    | HiddenJobsGivenUp
    | RunClosed
    | CloseTimeNoted
    | PublishingFailed
    | DriverChanged
    | CapLearned
    | BadHostsFound
    | FollowUpsCounted
    | IdleGuardsCounted
    | NoteChanged
)

# These fields have another form in JSON.
_TO_JSON: dict[str, Callable[[Any], Any]] = {
    "jobs": lambda jobs: [job.to_json() for job in jobs],
    "verdicts": lambda verdicts: [verdict if verdict.host else verdict[:-1] for verdict in verdicts],
    **dict.fromkeys(("settled", "withdrawn"), lambda jobs: {n: format_ranges(jobs[n]) for n in jobs}),
}
_FROM_JSON: dict[str, Callable[[Any], Any]] = {
    "jobs": lambda rows: [Job(**row) for row in rows],
    "verdicts": lambda rows: [Verdict(*row) for row in rows],
    **dict.fromkeys(("settled", "withdrawn"), lambda jobs: {int(n): set(parse_ranges(jobs[n])) for n in jobs}),
    **dict.fromkeys(("held", "expanded", "decided"), lambda values: {int(key): values[key] for key in values}),
}


def encode_entry(events: Iterable[Event]) -> str:
    fields = (item for event in events for item in event._asdict().items())
    return files.encode({key: _TO_JSON[key](value) if key in _TO_JSON else value for key, value in fields})


def read_entry(folder: RunFolder, number: int) -> list[Event] | None:
    """The events of an entry, or None if there is no such entry yet."""
    with report_damage(folder.entry(number)):
        if (entry := files.read_json(folder.entry(number), fresh=True)) is None:
            return None
        fields = {key: _FROM_JSON[key](value) if key in _FROM_JSON else value for key, value in entry.items()}
        return [kind(*(fields[key] for key in kind._fields)) for kind in get_args(Event) if kind._fields[0] in fields]


def read_events(folder: RunFolder) -> Iterator[Event]:
    number = 1
    while (events := read_entry(folder, number)) is not None:
        yield from events
        number += 1


def has_ended(folder: RunFolder) -> bool:
    """Whether the last entry closes the run. This is quick, but misses a closed run that has a later entry."""
    last = read_entry(folder, len(files.list_names(folder.ledger)))
    return any(isinstance(event, RunClosed) for event in last or ())

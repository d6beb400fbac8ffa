"""A driver carries a run forward. There are two: one for this machine and one for clusters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from ..planning.plan import Plan, PlannedNode
from .run_state import RunState

if TYPE_CHECKING:
    from .status import Status

Warn = Callable[[str], None]
RESUME_HINT = "`submit resume` carries on from the finished tasks."

SUBMIT_AGAIN = "Submit the pipeline again: it reuses every result that still holds."


class Placement(NamedTuple):
    """The scheduler job that holds a chunk."""

    job: str
    phase: Literal["pending", "held", "running"]
    detail: str | None = None
    is_stuck: bool = False
    """Whether it cannot start unless someone acts. `detail` then says why."""


@dataclass
class Activity:
    """What a driver knows of a run beyond its folder."""

    driven: bool
    """Whether a process or a job exists that will carry the run on."""
    placements: dict[int, dict[int, Placement]] | None = None
    """By node and chunk. None where there is no scheduler, or its jobs cannot be seen."""
    notes: list[str] = field(default_factory=list)


class Driver(Protocol):
    is_attached: bool = False
    """Whether work that this object started ends with this process."""
    has_queue: bool = False
    """Whether tasks wait in a scheduler's queue, along with those of other runs."""

    def admit(self, plan: Plan, work: str, warn: Warn, *, dry_run: bool) -> Plan:
        """Refuse what can never run here, and fit the rest of the plan to the site."""

    def preview(self, state: RunState) -> str:
        """Return the exact scripts and commands that `advance` would start with."""

    def advance(self, state: RunState, *, attached: bool = False, first: bool = False) -> None:
        """Do whatever the run needs now. Safe to call at any time, from anywhere.

        `attached` ties local work to this process. With `first`, a scheduler's refusal is raised, not recorded.
        """

    def carry_out_controls(self, state: RunState) -> None:
        """Do as `advance`, and wait a while for the tasks to end that a user has just retried or skipped."""
        self.advance(state)

    def check_update(self, plan: Plan, updated: Sequence[PlannedNode], work: str, warn: Warn) -> None:
        """Raise InputError if a node could never run here with its new resources."""

    def judge(self, state: RunState) -> None:
        """Record how the attempts of a stalled run ended, and start nothing."""

    def require_visible(self, state: RunState) -> None:
        """Raise JobsHidden if this user may not be able to see the run's jobs. Call it before changing a run."""
        return

    def give_up_hidden_jobs(self, state: RunState) -> None:
        """Cancel the run, tell the runners of jobs that cannot be seen to stop, and wait as long as that may take."""
        return

    def observe(self, state: RunState, *, fresh: bool = False) -> Activity:
        """Bring the state up to date, and change nothing in the run."""

    def wait(self, state: RunState, status: Status, seconds: float) -> bool:
        """Wait for up to `seconds`, and return False once there is nothing left to wait for."""

    def kill(self, state: RunState) -> None:
        """End the run's jobs or processes without writing anything, for when the disk is full."""

    def survivors(self, state: RunState) -> list[str]:
        """After a cancel, wait a while for the run's jobs or processes to end, and name those that have not."""

"""What the rest of the core needs from whatever carries a run forward."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from ..planning.plan import Plan
from .run_state import RunState
from .status import Activity, Status

Warn = Callable[[str], None]


class Driver(ABC):
    is_attached = False
    """Whether work that this object started ends with this process."""

    @abstractmethod
    def admit(self, plan: Plan, work: str, warn: Warn, *, dry_run: bool) -> Plan:
        """Refuse what can never run here, and settle what depends on the site."""

    @abstractmethod
    def preview(self, state: RunState) -> str:
        """The exact scripts and commands that `advance` would start with."""

    @abstractmethod
    def advance(self, state: RunState, *, attached: bool = False, first: bool = False) -> None:
        """Do whatever the run needs now. Safe to call at any time, from anywhere.

        `attached` ties local work to this process. With `first`, a scheduler's refusal is raised, not recorded.
        """

    @abstractmethod
    def settle(self, state: RunState) -> None:
        """Record how the attempts of a stalled run ended, and start nothing."""

    @abstractmethod
    def observe(self, state: RunState, *, fresh: bool = False) -> Activity:
        """Bring the state up to date, and change nothing in the run."""

    @abstractmethod
    def attend(self, state: RunState, status: Status, seconds: float) -> bool:
        """Let up to `seconds` pass for a caller that waits. False once there is nothing left to wait for."""

    @abstractmethod
    def survivors(self, state: RunState) -> list[str]:
        """After a cancel: wait a while for the run's jobs or processes to go, and name those that have not."""

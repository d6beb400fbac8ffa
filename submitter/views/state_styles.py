"""How each state is shown in the terminal, the pages and the metrics. A new state needs a name and a row here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..names import some_of
from ..spec.units import format_time

if TYPE_CHECKING:
    from ..store.readiness import TaskState
    from ..store.status import Status

# Spelt out, so that mypy fails wherever a state is shown that is not listed here.
ShownState = Literal[
    "succeeded",
    "skipped",
    "running",
    "queued",
    "waiting",
    "paused",
    "failed",
    "blocked",
    "cancelled",
    "stalled",
    "cancelling",
]


class StateStyle(NamedTuple):
    symbol: str  # so that colour is never the only sign of a state
    terminal: str  # a style of the `rich` library
    light: str  # the colour on a light page
    dark: str  # the colour on a dark page
    strip_rank: int  # where several chunks share a cell of the dashboard's strip, the lowest rank is shown
    live_rank: int  # where the live table is too tall for the terminal, the lowest ranks are kept


# States are listed in this order wherever they are counted.
STATE_STYLES: dict[ShownState, StateStyle] = {
    "succeeded": StateStyle("✓", "green", "#23794b", "#5cc68c", strip_rank=7, live_rank=4),
    "skipped": StateStyle("»", "dim", "#3d7470", "#83b8b3", strip_rank=8, live_rank=4),
    "running": StateStyle("▶", "cyan", "#1f66d1", "#6aa9ff", strip_rank=1, live_rank=0),
    "queued": StateStyle("◔", "", "#66728a", "#9aa8c2", strip_rank=4, live_rank=2),
    "waiting": StateStyle("○", "dim", "#6b7583", "#8d98a7", strip_rank=6, live_rank=3),
    "paused": StateStyle("‖", "magenta", "#7a55c2", "#b79bf0", strip_rank=5, live_rank=4),
    "failed": StateStyle("✕", "bold red", "#c4312b", "#ff7d75", strip_rank=0, live_rank=1),
    "blocked": StateStyle("⊘", "yellow", "#96620f", "#dfae58", strip_rank=3, live_rank=4),
    "cancelled": StateStyle("■", "yellow", "#6f6a63", "#aca69c", strip_rank=2, live_rank=4),
    "stalled": StateStyle("!", "bold yellow", "#a85a00", "#ffb057", strip_rank=9, live_rank=4),
    "cancelling": StateStyle("□", "yellow", "#6f6a63", "#aca69c", strip_rank=10, live_rank=4),
}
# Only a run can be in the other two.
TASK_STATES: list[TaskState] = [state for state in STATE_STYLES if state != "stalled" and state != "cancelling"]


def format_counts(counts: Mapping[TaskState, int], *, without: str = "") -> str:
    """Write task counts as "3 succeeded, 1 failed"."""
    return ", ".join(f"{counts[state]:,} {state}" for state in TASK_STATES if counts.get(state) and state != without)


def format_remaining(status: Status) -> str:
    """Say how long a run has to go, as in "about 5m left". Empty if the run is not going on."""
    if status.shown_state not in ("running", "queued"):
        return ""
    seconds, untimed = status.estimate.seconds, status.estimate.untimed
    if seconds is None or (untimed and seconds < 1):
        return "cannot tell yet how long is left"
    # An estimate is not good to the second.
    step = 1 if seconds < 60 else 10 if seconds < 600 else 60 if seconds < 36_000 else 3600
    amount = format_time(max(1, round(seconds / step)) * step)
    return f"at least {amount} left; cannot tell yet for {some_of(untimed, 3)}" if untimed else f"about {amount} left"

"""Which events a run reports, and to whom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

NoticeEvent = Literal["failure", "end"]
Channel = Literal["webhook", "mail"]


@dataclass(frozen=True)
class Notify:
    events: Sequence[NoticeEvent] = ()
    channels: Sequence[Channel] = ()
    addresses: dict[Channel, str] = field(default_factory=dict, repr=False, compare=False)
    """Secret, so a stored plan lacks them: see `store.notices`. An empty one is the scheduler's own for the user."""

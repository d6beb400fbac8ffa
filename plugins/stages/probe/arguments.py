"""The probe's roles and arguments."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from submitter.stage import StageArgs

PING, ECHO = "ping", "echo"


class ProbeArgs(StageArgs):
    budget_s: float = Field(10, gt=0, le=3600, description="Seconds of measuring, for all transports and sizes")
    transports: tuple[Literal["zeromq", "mpi"], ...] = Field((), description="Empty means all that are installed")

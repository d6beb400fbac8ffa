"""The probe's roles and arguments."""

from __future__ import annotations

from typing import Final, Literal

from pydantic import Field

from submitter.stage import StageArgs

PING, ECHO = "ping", "echo"
TCP: Final = "zeromq"
"""The name of our TCP transport in arguments and reports. Scripts rely on it, though it uses plain sockets."""


class ProbeArgs(StageArgs):
    budget_s: float = Field(10, gt=0, le=3600, description="Seconds of measuring, for all transports and sizes")
    transports: tuple[Literal["zeromq", "mpi"], ...] = Field((), description="Empty means all that are installed")

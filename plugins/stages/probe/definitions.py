"""The probe's stage. Planning imports this, so heavy libraries load inside `run`."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from submitter.stage import Stage, StageArgs, Task

from ..definitions import INSTALL_HINT

PING, ECHO = "ping", "echo"


class ProbeArgs(StageArgs):
    budget_s: float = Field(10, gt=0, le=3600, description="Seconds of measuring, for all transports and sizes")
    transports: tuple[Literal["zeromq", "mpi"], ...] = Field((), description="Empty means all that are installed")


class Probe(Stage[ProbeArgs]):
    """Time messages from the role `ping` to the role `echo` and back."""

    args = ProbeArgs
    uses = ()
    requires = ("numpy", "zmq")
    install_hint = INSTALL_HINT

    def run(self, args: ProbeArgs, task: Task) -> None:
        from .roles import play

        play(args, task)

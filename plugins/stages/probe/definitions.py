"""The probe's stage and pipeline. Planning imports this, so heavy libraries load inside `run`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from submitter import Pipeline
from submitter.stage import Stage, StageArgs, Task

from ..definitions import INSTALL_HINT

NODE, PING, ECHO = "probe", "ping", "echo"
_START_UP_S = 600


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


def probe_pipeline(args: ProbeArgs, ping_wrapper: Sequence[str] = (), echo_wrapper: Sequence[str] = ()) -> Pipeline:
    def role(slots: int, wrapper: Sequence[str]) -> dict[str, Any]:
        stage = {"stage": "probe", "args": args.model_dump(), "resources": {"slots": slots, "memory": "512M"}}
        return {**stage, "wrapper": wrapper} if wrapper else stage

    # Both MPI ranks run beside `ping`, and each spins while it waits.
    ping_slots = 1 if args.transports == ("zeromq",) else 2
    node = {
        "roles": {PING: role(ping_slots, ping_wrapper), ECHO: role(1, echo_wrapper)},
        "resources": {"hosts": 2, "time": f"{math.ceil(args.budget_s) + _START_UP_S}s"},
        "reuse": False,
    }
    return Pipeline.from_dict({"name": "probe", "nodes": {NODE: node}})

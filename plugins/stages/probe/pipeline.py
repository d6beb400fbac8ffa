"""The probe as a pipeline of one node with two roles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from submitter import Pipeline

from .arguments import ECHO, PING, ProbeArgs

NODE = "probe"
_START_UP_S = 600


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

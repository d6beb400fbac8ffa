"""The two tasks of the probe: `ping` measures and reports, and `echo` answers until it is told to stop."""

from __future__ import annotations

import os

from submitter import InputError, SubmitError
from submitter.stage import Meeting, Task

from ..task_helpers import log
from ..transport import TIMEOUT_S, Client, Server
from . import mpi
from .arguments import ECHO, PING, TCP, ProbeArgs
from .report import JSON_FILE, PLOT_FILE, Endpoint, Measurement, Report, placement_warnings, probe_svg
from .timing import Payload, measure


def run_role(args: ProbeArgs, task: Task) -> None:
    if task.meeting is None or task.meeting.roles != {PING: 1, ECHO: 1}:
        raise InputError(f"the probe needs the roles {PING} and {ECHO}, with one rank each", "Run `submit probe`.")
    if task.role == ECHO:
        echo(task.meeting)
        return
    report = ping(args, task.meeting)
    (task.out / JSON_FILE).write_text(report.model_dump_json(indent=1), encoding="utf-8")
    (task.out / PLOT_FILE).write_text(probe_svg(report.measurements), encoding="utf-8")
    log("\n".join([report.table(), *(f"warning: {warning}" for warning in report.warnings)]))


def echo(meeting: Meeting) -> None:
    with Server(meeting, f"{ECHO}.0") as server:
        log(f"echoing on {server.ip}:{server.port}")
        while request := server.receive():
            if request.header.get("stop"):
                request.reply(_own_endpoint(meeting, ECHO).model_dump())
                return
            request.reply(arrays=request.arrays)
    raise SubmitError(f"nothing from {PING} reached {server.ip}:{server.port} within {TIMEOUT_S:g} s")


def ping(args: ProbeArgs, meeting: Meeting) -> Report:
    transports, warnings = usable_transports(args)
    budget_s = args.budget_s / len(transports)
    with Client(meeting, f"{ECHO}.0") as client:

        def round_trip(payload: Payload) -> Payload:
            return client.call(arrays={"payload": payload}).arrays["payload"]

        rows = measure(round_trip, budget_s) if TCP in transports else []
        here, there = _own_endpoint(meeting, PING), Endpoint(**client.call({"stop": True}).header)
    route = f"TCP from {here.host} to {there.host} at {client.address}"
    measurements = [Measurement(transport=TCP, route=route, rows=rows)] if rows else []
    if "mpi" in transports:
        route = f"shared memory between two ranks on {here.host}"
        measurements.append(Measurement(transport="mpi", route=route, rows=mpi.measure_under_mpiexec(budget_s)))
        if len(os.sched_getaffinity(0)) < 2:
            warnings.append("the two MPI ranks took turns on one core, which inflates their times")
    return Report(
        layout=[here, there],
        same_host=here.host == there.host,
        measurements=measurements,
        warnings=placement_warnings(here, there) + warnings,
    )


def usable_transports(args: ProbeArgs) -> tuple[set[str], list[str]]:
    """Return the transports to measure, and warnings. The task decides, since the submitting host may differ."""
    wanted: set[str] = set(args.transports or (TCP, "mpi"))
    if "mpi" not in wanted or not (reason := mpi.why_unavailable()):
        return wanted, []
    if args.transports:
        raise InputError(f"MPI cannot be measured: {reason}")
    return {TCP}, [f"MPI was not measured: {reason}"]


def _own_endpoint(meeting: Meeting, role: str) -> Endpoint:
    return Endpoint(role=role, host=meeting.host_of(role, 0), address=meeting.address, pid=os.getpid())

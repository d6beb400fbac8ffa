"""The `submit probe` command."""

from __future__ import annotations

import json
import math
import shlex
import textwrap
from pathlib import Path
from typing import Any

import click

NODE = "probe"
_START_UP_S = 600


def _split_command(_context: click.Context, _option: click.Parameter, command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _check_budget(_context: click.Context, _option: click.Parameter, seconds: float) -> float:
    if not 0 < seconds <= 3600:
        raise click.BadParameter("it must be above 0 and at most 3600")
    return seconds


@click.command()
@click.option("--engine", metavar="NAME|FILE", help="An engine, or a site profile. Default: local.")
@click.option(
    "--budget", metavar="SECONDS", default=10.0, callback=_check_budget, help="Time to measure for. Default: 10."
)
@click.option(
    "--transport",
    type=click.Choice(["tcp", "zeromq", "mpi"]),
    help="Only this one; zeromq is another name for tcp. Default: all that are installed.",
)
@click.option(
    "--ping-wrapper", metavar="COMMAND", default="", callback=_split_command, help="A prefix for the measuring task."
)
@click.option("--echo-wrapper", metavar="COMMAND", default="", callback=_split_command, help="A prefix for its peer.")
@click.option("--work", metavar="DIR", help="Where state is kept. Default: .submit here.")
@click.option("--wait", is_flag=True, expose_value=False, help="Changes nothing: the probe always waits.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def probe(
    engine: str | None,
    budget: float,
    transport: str | None,
    ping_wrapper: list[str],
    echo_wrapper: list[str],
    work: str | None,
    as_json: bool,
) -> None:
    """Measure latency and throughput between two tasks."""
    from submitter import Pipeline, Run, RunFailed, Status
    from submitter.commands import warn

    from .report import JSON_FILE, PLOT_FILE, Report

    shown = set()

    def show_each_state_once(status: Status) -> None:
        if not status.is_final and (state := status.nodes[NODE].state) not in shown:
            shown.add(state)
            click.echo(f"run {status.run}: {state}", err=True)

    def warn_except_about_one_host(message: str) -> None:
        if "one machine" not in message:  # the report has its own, more useful warning about that
            warn(message)

    node = _probe_node(budget, transport, ping_wrapper, echo_wrapper)
    pipeline = Pipeline.from_dict({"name": "probe", "nodes": {NODE: node}})
    status = pipeline.run(engine=engine, work=work, warn=warn_except_about_one_host, progress=show_each_state_once)
    for task in status.failures():
        log = Run.open(status.run, work=work).log(NODE)
        raise RunFailed(f"the probe failed: {task.detail or task.reason}\n{textwrap.indent(log, '  | ')}".rstrip())
    out = Path(status.check().nodes[NODE].out)
    report = Report.model_validate_json((out / JSON_FILE).read_bytes())
    if as_json:
        click.echo(json.dumps({"run": status.run, **report.model_dump(), "plot": str(out / PLOT_FILE)}))
    else:
        click.echo(f"{report.table()}\n\nJSON: {out / JSON_FILE}\nPlot: {out / PLOT_FILE}")
    for message in report.warnings:
        warn(message)


def _probe_node(
    budget_s: float, transport: str | None, ping_wrapper: list[str], echo_wrapper: list[str]
) -> dict[str, Any]:
    """Describe the probe's only node, with its two roles, as a pipeline file would."""
    from .arguments import ECHO, PING, TCP, ProbeArgs

    transport = TCP if transport == "tcp" else transport
    args = ProbeArgs.model_validate({"budget_s": budget_s, "transports": [transport] if transport else []})

    def role(slots: int, wrapper: list[str]) -> dict[str, Any]:
        stage = {"stage": "probe", "args": args.model_dump(), "resources": {"slots": slots, "memory": "512M"}}
        return {**stage, "wrapper": wrapper} if wrapper else stage

    # Both MPI ranks run in the `ping` task, and each keeps a core busy while it waits.
    ping_slots = 1 if transport == TCP else 2
    return {
        "roles": {PING: role(ping_slots, ping_wrapper), ECHO: role(1, echo_wrapper)},
        "resources": {"hosts": 2, "time": f"{math.ceil(budget_s) + _START_UP_S}s"},
        "reuse": False,
    }

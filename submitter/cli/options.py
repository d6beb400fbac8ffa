"""Arguments and flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from ..errors import InputError


def _assignments(_context: click.Context, _option: click.Parameter, entries: tuple[str, ...]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise InputError(f"{entry!r} has no value", f"Write it as {entry}=VALUE.", place="--set")
    return dict(entry.split("=", 1) for entry in entries)


run_argument = click.argument("target", metavar="[RUN]", required=False)
task_arguments = click.argument("words", metavar="[RUN] [NODE [CHUNK]]", nargs=-1)
work = click.option("--work", metavar="DIR", help="Where state is kept. Default: .submit beside the pipeline.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
engine = click.option("--engine", metavar="NAME|FILE", help="An engine, or a site profile. Default: local.")
params = click.option("--set", "params", metavar="P=V", multiple=True, callback=_assignments, help="Set a parameter.")
targets = click.option("--to", metavar="NODE", multiple=True, help="Only this node and what it needs.")
slots = click.option("--slots", type=click.IntRange(min=1), metavar="N", help="Slots to use on this machine.")
wait = click.option("--wait", is_flag=True, help="On a cluster, stay until the run ends.")
detach = click.option("--detach", is_flag=True, help="On this machine, run in the background.")


def run_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """The flags of `submit PIPELINE`."""
    flags = (
        engine,
        slots,
        params,
        targets,
        click.option("--force", is_flag=True, help="Reuse nothing."),
        click.option(
            "--redo", metavar="NODE[:3,7-9]", multiple=True, help="Run these again, and what depends on them."
        ),
        click.option("--label", metavar="TEXT", help="The run's name. Default: {projectName}, the file's stem."),
        click.option("--paused", is_flag=True, help="Start nothing until `submit resume`."),
        work,
        wait,
        detach,
        click.option("--dry-run", is_flag=True, help="Print the exact scripts and commands, and run nothing."),
        as_json,
    )
    for flag in reversed(flags):
        command = flag(command)
    return command

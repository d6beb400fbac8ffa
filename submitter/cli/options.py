"""Arguments and flags that several commands share."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from ..errors import InputError

if TYPE_CHECKING:
    from ..api.run import Run

VERBOSE_FLAGS = ("-v", "--verbose")
COMPLETION_VARIABLE = "_SUBMIT_COMPLETE"  # a shell's completion script sets it to SHELL_complete


def _parse_assignments(_context: click.Context, _option: click.Parameter, entries: tuple[str, ...]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise InputError(f"{entry!r} has no value", f"Write it as {entry}=VALUE.", place="--set")
    return dict(entry.split("=", 1) for entry in entries)


task_arguments = click.argument("words", metavar="[RUN] [NODE[@ITEMS] | NODE CHUNK]", nargs=-1)
work = click.option("--work", metavar="DIR", help="Where state is kept. Default: .submit beside the pipeline.")
works = click.option(
    "--work", "works", metavar="DIR", multiple=True, help="A work folder; can be given several times. Default: .submit."
)
everywhere = click.option("--all", "everywhere", is_flag=True, help="Show your runs in every work folder.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
engine = click.option("--engine", metavar="NAME|FILE", help="An engine, or a site profile. Default: local.")
params = click.option(
    "--set", "params", metavar="P=V", multiple=True, callback=_parse_assignments, help="Set a parameter."
)
targets = click.option("--to", metavar="NODE[@ITEMS]", multiple=True, help="Run only this node and what it needs.")
force = click.option("--force", is_flag=True, help="Run everything again, reusing no results.")
redo = click.option(
    "--redo", metavar="NODE[@ITEMS|:3,7-9]", multiple=True, help="Rerun these, and what depends on them."
)
slots = click.option("--slots", type=click.IntRange(min=1), metavar="N", help="Slots to use on this machine.")
bundle = click.option("--bundle/--no-bundle", default=None, help="On a cluster, let many tasks share a few jobs.")
wait = click.option("--wait", is_flag=True, help="On a cluster, wait until the run ends.")
detach = click.option("--detach", is_flag=True, help="On this machine, run in the background.")


def run_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags of `submit PIPELINE` to a command."""
    flags = (
        engine,
        slots,
        bundle,
        params,
        targets,
        force,
        redo,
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


def pass_run(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `[RUN]` and `--work` to a command, and pass it the opened run as its first argument."""

    @wraps(command)
    def with_run(target: str | None, work: str | None, **flags: Any) -> Any:
        return command(open_runs(target, work, latest_only=True)[0], **flags)

    return click.argument("target", metavar="[RUN]", required=False)(work(with_run))


def pass_runs(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the `[RUN]` argument and `--work`, and pass the command all the runs that they name."""

    @wraps(command)
    def with_runs(target: str | None, work: str | None, **flags: Any) -> Any:
        return command(open_runs(target, work), **flags)

    return click.argument("target", metavar="[RUN]", required=False)(work(with_runs))


def open_runs(target: str | None, work: str | None, *, latest_only: bool = False) -> list[Run]:
    """Open the run that `[RUN]` names. A host application's project names all of its runs, newest first."""
    from ..api.run import Run
    from ..store.lookup import is_run_id

    # A file that has been renamed still names its runs.
    file = target if target and (os.path.isfile(target) or not (os.path.isdir(target) or is_run_id(target))) else None
    try:
        latest = Run.open(target, work=work)
    except InputError:
        from ..registry import installed

        is_project = (
            file and os.path.isfile(file) and os.path.splitext(file)[1].lower().removeprefix(".") in installed("reader")
        )
        if file and is_project and (runs := _runs_of_project(file, work)):
            return runs
        raise
    return _runs_of_project(file, work) if file and "host_nodes" in latest.metadata and not latest_only else [latest]


def _runs_of_project(file: str, work: str | None) -> list[Run]:
    from ..hosts.project_runs import runs_of_project

    return runs_of_project(file, work)


def runs_to_control(runs: list[Run], *, with_awaited: bool = False) -> list[Run]:
    """Of the runs from `open_runs`, choose those that a command for a whole run acts on."""
    if len(runs) == 1:
        return runs
    from ..hosts import project_runs

    return project_runs.runs_to_control(runs, with_awaited=with_awaited)


def open_task(words: tuple[str, ...], work: str | None) -> tuple[Run, str | None, int | None]:
    """Parse `[RUN] [NODE [CHUNK]]` for a command that acts on one run. Of several runs, it takes the latest."""
    runs, node, chunk = open_tasks(words, work)
    return runs[0], node, chunk


def open_tasks(words: tuple[str, ...], work: str | None) -> tuple[list[Run], str | None, int | None]:
    """Parse `[RUN] [NODE [CHUNK]]`, and open the runs. `NODE:CHUNK` means the same as `NODE CHUNK`.

    `NODE@ITEMS` is returned as it is, for `Run.select`. With a node, there is only the run that has its tasks.
    """
    from ..planning.selection import split_selector
    from ..store.lookup import is_run_id

    rest = list(words)
    # A file without an extension is taken for a node, because a script may have the name of the node that runs it.
    is_file = bool(rest) and os.path.isfile(rest[0]) and bool(os.path.splitext(rest[0])[1])
    if len(selectors := [word for word in rest[is_file:] if "@" in word]) > 1:
        remedy = "Name one node at a time, with commas between its items, as in render@3,7."
        raise InputError(f"{selectors[1]} comes after {selectors[0]}", remedy)
    runs = open_runs(rest.pop(0) if len(rest) > 2 or is_file or (rest and is_run_id(rest[0])) else None, work)
    if rest and len(runs) > 1:
        from ..hosts.project_runs import run_with_tasks

        runs = [run_with_tasks(runs, re.sub(r":[0-9]+$", "", rest[0]))]
    run = runs[0]
    if (
        len(rest) == 1
        and split_selector(rest[0], run.node_names)[0] not in run.node_names
        and rest[0].rpartition(":")[0]
    ):
        rest = rest[0].rsplit(":", 1)
    if len(rest) > 2 or (len(rest) == 2 and not (rest[1].isascii() and rest[1].isdigit() and len(rest[1]) < 10)):
        raise InputError(f"{' '.join(rest[1:])!r} is not a chunk's number", "Give a node, and then a number from 0.")
    if len(rest) == 2 and "@" in rest[0] and rest[0] not in run.node_names:
        raise InputError(f"{rest[0]} names its items already", "Leave the chunk's number out.")
    return runs, rest[0] if rest else None, int(rest[1]) if len(rest) == 2 else None

"""Commands that only look at runs."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from ..errors import InputError
from . import options

if TYPE_CHECKING:
    from ..api.run import Run


@click.command()
@options.run_argument
@click.option("--watch", is_flag=True, help="Keep it up to date until the run ends. Only looks, unlike `wait`.")
@options.work
@options.as_json
def status(target: str | None, watch: bool, work: str | None, as_json: bool) -> None:
    """Show the state of a run's nodes and tasks."""
    from ..api.run import Run
    from .output import report

    found = Run.open(target, work=work)
    if watch:
        from .following import look_on

        look_on(found)
    report(found, found.status(), as_json, failures_to_stdout=True)


@click.command()
@options.run_argument
@click.option("--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Give up waiting, with exit code 124.")
@options.work
@options.as_json
def wait(target: str | None, timeout: float | None, work: str | None, as_json: bool) -> int:
    """Wait for a run to end. Exits 0 only if it succeeded."""
    from ..api.run import Run
    from .following import follow

    return follow(Run.open(target, work=work), as_json, timeout=timeout)


@click.command()
@options.task_arguments
@click.option("--attempt", type=click.IntRange(min=1), metavar="N", help="Default: the latest.")
@click.option("--role", metavar="ROLE[.RANK]", help="Only these processes of a node with roles.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the tasks have ended.")
@options.work
def logs(words: tuple[str, ...], attempt: int | None, role: str | None, follow: bool, work: str | None) -> None:
    """Print tasks' logs. Without a node: those of the failed tasks or, if none failed, of all."""
    from .logs import print_logs

    print_logs(*open_task(words, work), attempt, role, follow=follow)


@click.command()
@options.task_arguments
@options.work
def explain(words: tuple[str, ...], work: str | None) -> None:
    """Say why tasks wait, failed or will run again."""
    from .output import printable

    found, node, chunk = open_task(words, work)
    click.echo(printable(found.explain(node, chunk)))


@click.command()
@click.argument("pipeline", required=False)
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Only the latest N.")
@options.work
@options.as_json
def runs(pipeline: str | None, limit: int | None, work: str | None, as_json: bool) -> None:
    """List the runs here, or those of one pipeline, from the newest."""
    from itertools import islice

    from ..api.run import Run
    from .output import print_json, print_table
    from .tables import runs_table

    summaries = [found.status().summary() for found in islice(Run.all(pipeline, work=work), limit)]
    if as_json:
        print_json({"runs": summaries})
    elif summaries:
        print_table(runs_table(summaries))
    else:
        click.echo("There are no runs here.", err=True)


def open_task(words: tuple[str, ...], work: str | None) -> tuple[Run, str | None, int | None]:
    """Reads `[RUN] [NODE [CHUNK]]`. `NODE:CHUNK` means the same as `NODE CHUNK`."""
    from ..api.run import Run
    from ..store.lookup import is_run_id

    rest = list(words)
    # A script may well share its name with the node that runs it.
    is_file = bool(rest) and os.path.isfile(rest[0]) and bool(os.path.splitext(rest[0])[1])
    found = Run.open(rest.pop(0) if len(rest) > 2 or is_file or (rest and is_run_id(rest[0])) else None, work=work)
    if len(rest) == 1 and rest[0] not in found.node_names and rest[0].rpartition(":")[0]:
        rest = rest[0].rsplit(":", 1)
    if len(rest) > 2 or (len(rest) == 2 and not (rest[1].isascii() and rest[1].isdigit() and len(rest[1]) < 10)):
        raise InputError(f"{' '.join(rest[1:])!r} is not a chunk's number", "Give a node, and then a number from 0.")
    return found, rest[0] if rest else None, int(rest[1]) if len(rest) == 2 else None


COMMANDS = [status, wait, logs, explain, runs]

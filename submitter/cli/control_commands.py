"""Commands that act on single nodes and tasks of a run."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from ..errors import InputError
from ..names import some_of
from . import options
from .output import print_json, printable, warn

if TYPE_CHECKING:
    from ..api.controls import Effect, Tasks
    from ..api.run import Run


def _control(metavar: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command with the arguments that all three controls share."""

    def decorate(function: Callable[..., None]) -> click.Command:
        dry_run = click.option("--dry-run", is_flag=True, help="Say what it would do, and do nothing.")
        words = click.argument("words", metavar=metavar, nargs=-1)
        return click.command()(words(dry_run(options.work(options.as_json(function)))))

    return decorate


def _open(words: tuple[str, ...], work: str | None) -> tuple[list[Run], Tasks | None]:
    runs, node, chunk = options.open_tasks(words, work)
    return runs, node if node is None or chunk is None else {node: [chunk]}


def _open_named(words: tuple[str, ...], work: str | None) -> tuple[Run, Tasks]:
    (run, *_), tasks = _open(words, work)
    if tasks is None:
        raise InputError("no node is named", f"Add one of: {some_of(run.node_names, 20)}.")
    return run, tasks


def _print(run: Run, effect: Effect, dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json({"run": run.id, **effect._asdict(), "dry_run": dry_run})
    else:
        click.echo(printable(effect.summary) + "\nNothing has been done. Leave --dry-run out to do it." * dry_run)


def _carry_on_later_runs(run: Run, dry_run: bool) -> None:
    if "host_nodes" in run.metadata and not dry_run:
        from ..hosts import retry_dependent_runs

        retry_dependent_runs(run, warn)


@_control("[RUN] NODE[@ITEMS]")
def retry(words: tuple[str, ...], work: str | None, dry_run: bool, as_json: bool) -> None:
    """Try failed or running tasks again now, while the rest of the run goes on.

    If a node that is named without items has failed tasks, its running ones are left alone.
    """
    run, tasks = _open_named(words, work)
    _print(run, run.retry(tasks, dry_run=dry_run, warn=warn), dry_run, as_json)
    _carry_on_later_runs(run, dry_run)


@_control("[RUN] NODE[@ITEMS]")
def skip(words: tuple[str, ...], work: str | None, dry_run: bool, as_json: bool) -> None:
    """Have the run go on without these tasks, and end those that are running."""
    run, tasks = _open_named(words, work)
    _print(run, run.skip(tasks, dry_run=dry_run, warn=warn), dry_run, as_json)
    _carry_on_later_runs(run, dry_run)


@_control("[RUN] [NODE[@ITEMS]]")
@click.option("--memory", metavar="SIZE", help="Memory for each task, such as 16G.")
@click.option("--time", metavar="DURATION", help="The time limit for each chunk, such as 2h.")
@click.option("--slots", metavar="N|MIN-MAX", help="CPU slots for each task.")
@click.option("--queue", metavar="NAME", help="The queue or partition.")
@click.option("--retries", type=int, metavar="N", help="How often a failed task is tried again.")
@click.option("--priority", type=int, metavar="N", help="Higher starts first. Without a node: among your runs.")
def update(words: tuple[str, ...], work: str | None, dry_run: bool, as_json: bool, **values: Any) -> None:
    """Change what tasks ask for that have not started. Without a node, all nodes change."""
    runs, tasks = _open(words, work)
    run, *others = options.runs_to_control(runs)
    _print(run, run.update(tasks, dry_run=dry_run, warn=warn, **values), dry_run, as_json)
    for other in others:
        summary = other.update(dry_run=dry_run, warn=warn, **values).summary
        click.echo(printable(f"In run {other.id} of this project: {summary}"), err=True)


@click.command()
@options.pass_run
@options.as_json
def history(run: Run, as_json: bool) -> None:
    """List who has paused, resumed, cancelled, retried, skipped or updated what."""
    actions = run.history()
    if as_json:
        return print_json({"run": run.id, "history": actions})
    for action in actions:
        moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(action["time"]))
        click.echo(printable(f"{moment}  {action['user']} on {action['host']}  {action['text']}"))
    return None if actions else click.echo(f"Nobody has acted on run {run.id}.", err=True)


COMMANDS = [retry, skip, update, history]

"""Commands that change runs."""

from __future__ import annotations

import click

from . import options


@click.command()
@options.run_argument
@options.work
@options.as_json
def cancel(target: str | None, work: str | None, as_json: bool) -> None:
    """Stop a run. Finished tasks are kept."""
    from ..api.run import Run
    from .output import report

    found = Run.open(target, work=work)
    report(found, found.cancel(), as_json)


@click.command()
@options.run_argument
@options.work
@options.as_json
def pause(target: str | None, work: str | None, as_json: bool) -> None:
    """Start no more of a run's tasks. Running ones finish."""
    from ..api.run import Run
    from .output import report

    found = Run.open(target, work=work)
    report(found, found.pause(), as_json)


@click.command()
@options.run_argument
@options.work
@options.wait
@options.detach
@options.as_json
def resume(target: str | None, work: str | None, wait: bool, detach: bool, as_json: bool) -> int:
    """Release a paused run, or rerun what failed, was cancelled or stalled."""
    from ..api.run import Run
    from .following import see_off

    found = Run.open(target, work=work)
    found.resume(attach=not detach)
    return see_off(found, wait, as_json)


@click.command()
@click.argument("pipeline", required=False)
@click.option("--yes", is_flag=True, help="Remove them. Without this, they are only listed.")
@click.option(
    "--keep", type=click.IntRange(min=1), default=1, metavar="N", help="Latest runs to keep of each pipeline."
)
@options.work
@options.as_json
def clean(pipeline: str | None, yes: bool, keep: int, work: str | None, as_json: bool) -> None:
    """List, or remove, the old runs and results of a work folder that no live or latest run uses."""
    from ..api import cleaning
    from ..spec.units import format_memory
    from ..store.lookup import runs_of
    from .output import print_json

    garbage = cleaning.clean(runs_of(pipeline, work)[0], keep=keep, remove=yes)
    if as_json:
        return print_json(
            {"removed": yes, "runs": list(garbage.runs), "results": garbage.results, "bytes": garbage.size_bytes}
        )
    for path in (*garbage.runs.values(), *garbage.results):
        click.echo(path)
    size = format_memory(garbage.size_bytes / 2**20)
    amount = f"{len(garbage.runs)} runs and {len(garbage.results)} result folders ({size})"
    if not garbage.runs and not garbage.results:
        return click.echo("There is nothing to remove.", err=True)
    return click.echo(f"Removed {amount}." if yes else f"Would remove {amount}. Add --yes to do it.", err=True)


COMMANDS = [cancel, pause, resume, clean]

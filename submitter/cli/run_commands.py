"""Commands that plan, start and change runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TextIO

import click

from ..errors import InputError
from ..spec.units import format_size
from . import options, tables
from .output import print_json, print_status, print_table, warn

if TYPE_CHECKING:
    from ..api.run import Run


@click.command()
@click.argument("pipeline")
@options.run_flags
def run(pipeline: str, **flags: Any) -> int:
    """Run a pipeline. The word `run` can be left out."""
    from ..api.pipeline import Pipeline
    from .progress import submit_and_follow

    return submit_and_follow(Pipeline.load(pipeline), **flags)


@click.command()
@click.argument("pipeline")
@options.engine
@options.slots
@options.bundle
@options.params
@options.targets
@options.force
@options.redo
@options.work
@options.as_json
def plan(pipeline: str, as_json: bool, **flags: Any) -> None:
    """Show what would run and why, with its order and resources. Runs and writes nothing."""
    from ..api.pipeline import Pipeline

    summary = Pipeline.load(pipeline).plan(warn=warn, **flags)
    print_json(summary) if as_json else print_table(tables.plan_table(summary))


@click.command()
@click.argument("graph", type=click.File(encoding="utf-8-sig"), default="-")
@options.engine
@click.option("--label", metavar="TEXT", help="The run's name. Default: {projectName}.")
@options.work
def host(graph: TextIO, **flags: Any) -> None:
    """Submit a node-graph application's graph. Reads a JSON file or standard input, and prints the run's id."""
    from ..hosts import HostPipeline, read_graph, read_json

    run = HostPipeline(read_graph(read_json(graph), graph.name)).submit_if_needed(warn=warn, **flags)
    print_json({"run": run and run.id})


@click.command()
@options.pass_runs
@click.option("--abandon", is_flag=True, help="Give up the run's jobs even if the scheduler hides them from you.")
@options.as_json
def cancel(runs: list[Run], abandon: bool, as_json: bool) -> None:
    """Stop a run. Finished tasks are kept."""
    run, *others = options.runs_to_control(runs)
    status = run.cancel(abandon=abandon)
    for other in runs:
        if other in others:
            click.echo(f"Run {other.id} of this project is {other.cancel(abandon=abandon).state} too.", err=True)
        elif other is not run and other.status().is_live:
            warn(f"run {other.id} of another project shares nodes, and goes on. `submit cancel {other.id}` stops it.")
    print_status(run, status, as_json)


@click.command()
@options.pass_runs
@options.as_json
def pause(runs: list[Run], as_json: bool) -> None:
    """Start no more of a run's tasks. Running ones finish."""
    run, *others = options.runs_to_control(runs)
    for other in others:
        click.echo(f"Run {other.id} of this project is {other.pause().state} too.", err=True)
    print_status(run, run.pause(), as_json)


@click.command()
@options.pass_runs
@options.wait
@options.detach
@options.as_json
def resume(runs: list[Run], wait: bool, detach: bool, as_json: bool) -> int:
    """Continue a paused, failed, cancelled or stalled run. Finished tasks are kept."""
    from .progress import follow_or_return

    run, *others = options.runs_to_control(runs, with_awaited=True)
    for other in reversed(others):
        try:
            other.resume(warn=warn)
        except InputError as error:
            warn(error.cause)
    run.resume(attach=not detach, warn=warn)
    return follow_or_return(run, wait, as_json)


@click.command()
@click.argument("pipeline", required=False)
@click.option("--yes", is_flag=True, help="Remove them. Without this, they are only listed.")
@click.option("--keep", type=click.IntRange(min=1), default=1, metavar="N", help="Keep each pipeline's latest N runs.")
@options.work
@options.as_json
def clean(pipeline: str | None, yes: bool, keep: int, work: str | None, as_json: bool) -> None:
    """List or remove old runs and results. Active and kept runs stay, and so does each node's last success."""
    from ..api import cleaning

    garbage = cleaning.clean(pipeline, work, keep=keep, remove=yes)
    if as_json:
        return print_json(
            {
                "removed": yes,
                "runs": list(garbage.runs),
                "results": garbage.results,
                "leftovers": garbage.leftovers,
                "bytes": garbage.size_bytes,
            }
        )
    for path in garbage.paths:
        click.echo(path)
    size = format_size(garbage.size_bytes)
    amount = f"{len(garbage.runs)} runs and {len(garbage.results)} result folders"
    if not garbage.paths:
        return click.echo("There is nothing to remove.", err=True)
    return click.echo(
        f"Removed {amount}, which freed {size}."
        if yes
        else f"Would remove {amount}, and free {size}. Add --yes to do it.",
        err=True,
    )


COMMANDS = [run, plan, cancel, pause, resume, clean, host]

"""Commands that take a pipeline file."""

from __future__ import annotations

from typing import Any

import click

from . import options


@click.command()
@click.argument("pipeline")
@options.run_flags
def run(pipeline: str, **flags: Any) -> int:
    """Run a pipeline. The word `run` can be left out."""
    from ..api.pipeline import Pipeline
    from .following import submit_and_follow

    return submit_and_follow(Pipeline.load(pipeline), **flags)


@click.command()
@click.argument("pipeline")
@options.engine
@options.slots
@options.params
@options.targets
@options.work
@options.as_json
def plan(pipeline: str, as_json: bool, **flags: Any) -> None:
    """Show the order, task counts and resources. Runs and writes nothing."""
    from ..api.pipeline import Pipeline
    from .output import print_json, print_table, warn
    from .tables import plan_table

    summary = Pipeline.load(pipeline).plan(warn=warn, **flags)
    print_json(summary) if as_json else print_table(plan_table(summary))


@click.command()
def schema() -> None:
    """Print the JSON Schema of pipeline files, for editors."""
    from ..spec.schema import pipeline_schema
    from .output import print_json

    print_json(pipeline_schema(), indent=2)


COMMANDS = [run, plan, schema]

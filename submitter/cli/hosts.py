"""The command that a node-graph application calls."""

from __future__ import annotations

from typing import Any, TextIO

import click

from . import options


@click.command()
@click.argument("graph", type=click.File(encoding="utf-8-sig"), default="-")
@options.engine
@click.option("--label", metavar="TEXT", help="The run's name. Default: {projectName}.")
@options.work
def host(graph: TextIO, **flags: Any) -> None:
    """Submit a node-graph application's graph, from a JSON file or standard input, and print the run's id."""
    from ..hosts import HostPipeline, read_graph, read_json
    from .output import print_json, warn

    run = HostPipeline(read_graph(read_json(graph), graph.name)).submit_if_needed(warn=warn, **flags)
    print_json({"run": run and run.id})


COMMANDS = [host]

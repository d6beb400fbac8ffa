"""The `submit meshroom` commands."""

from __future__ import annotations

import json
import shlex
import sys
from typing import TextIO

import click

from . import SHIM_FOLDER


@click.group()
def meshroom() -> None:
    """Set up the submitter inside Meshroom."""


@meshroom.command()
def env() -> None:
    """Print the shell lines that install it: eval "$(submit meshroom env)"."""
    folder = shlex.quote(str(SHIM_FOLDER))
    lines = (
        f'case ":${{MESHROOM_NODES_PATH:-}}:" in *:{folder}:*) ;;',
        f'  *) MESHROOM_NODES_PATH="${{MESHROOM_NODES_PATH:+$MESHROOM_NODES_PATH:}}"{folder} ;;',
        "esac;",
        'MESHROOM_DEFAULT_SUBMITTER="${MESHROOM_DEFAULT_SUBMITTER:-DagSubmitter}";',
        f"SUBMIT_PYTHON={shlex.quote(sys.executable)};",
        # Meshroom's launcher, or Rez, may change these two for its own Python and libraries.
        'SUBMIT_PYTHONPATH="${PYTHONPATH:-}"; SUBMIT_LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-}";',
        "export MESHROOM_NODES_PATH MESHROOM_DEFAULT_SUBMITTER SUBMIT_PYTHON SUBMIT_PYTHONPATH SUBMIT_LD_LIBRARY_PATH",
    )
    click.echo("\n".join(lines))


@meshroom.command(hidden=True)
@click.argument("graph", type=click.File(encoding="utf-8"), default="-")
@click.option("--label")
@click.option("--already-marked", is_flag=True)
def accept(graph: TextIO, label: str | None, already_marked: bool) -> None:
    """Submit the graph that the shim inside Meshroom sends."""
    from submitter.hosts import read_json

    from .meshroom_pipeline import MeshroomPipeline

    pipeline = MeshroomPipeline.from_description(read_json(graph), "Meshroom's graph")
    with pipeline.unmarking_on_refusal(already_marked):
        run = pipeline.submit_if_needed(label=label, warn=lambda message: click.echo(message, err=True))
    click.echo(json.dumps({"run": run and run.id}))


@meshroom.command(hidden=True)
@click.argument("work")
def refresh(work: str) -> None:
    """Bring the colours and notes of a work folder's live runs up to date. An open window calls it now and then."""
    from .repair import update_live_runs

    update_live_runs(work)


@meshroom.command(hidden=True)
@click.argument("action", type=click.Choice(["stop", "skip", "restart"]))
@click.argument("project")
@click.argument("uid")
@click.argument("iteration", type=int)
def control(action: str, project: str, uid: str, iteration: int) -> None:
    """Carry out one of newer Meshroom's buttons for a chunk or a node."""
    from .job_control import control_chunks

    control_chunks(action, project, uid, iteration)

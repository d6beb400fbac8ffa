"""Commands that draw a run."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import click

from ..errors import InputError
from . import options

DEFAULT_PORT = 8765


@contextmanager
def _writing(path: str) -> Iterator[TextIO]:
    try:
        with open(path, "w", encoding="utf-8", errors="replace", newline="") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", "Name another file.", file=path) from None


@click.command()
@options.run_argument
@click.option("--html", metavar="FILE", help="Also write one self-contained page.")
@click.option("--csv", metavar="FILE", help="Also write a row for each task.")
@options.work
@options.as_json
def report(target: str | None, html: str | None, csv: str | None, work: str | None, as_json: bool) -> None:
    """Show what each node used against its request, and what would have fitted."""
    from ..api.run import Run
    from ..views.timeline import Timeline
    from ..views.usage import usage_of
    from .output import print_json, print_table
    from .tables import usage_table

    run = Run.open(target, work=work)
    status = run.status()
    timeline = Timeline(status)
    usages = usage_of(status, timeline)
    if html:
        from ..views.pages import render

        with _writing(html) as file:
            file.write(
                render(
                    "views/report.html.j2", status=status, timeline=timeline, usages=usages, explanation=run.explain()
                )
            )
    if csv:
        from ..views.task_table import write_csv

        with _writing(csv) as file:
            write_csv(status, timeline, file)
    if as_json:
        path = [step._asdict() for step in timeline.critical_path]
        print_json({**status.summary(), "nodes": [used._asdict() for used in usages], "critical_path": path})
    else:
        print_table(usage_table(status, usages))


@click.command()
@click.argument("target", metavar="[PIPELINE|RUN]", required=False)
@click.option("--format", "form", type=click.Choice(["dot", "mermaid", "svg"], case_sensitive=False), default="dot")
@options.engine
@options.params
@options.targets
@options.work
def graph(
    target: str | None, form: str, engine: str | None, params: dict[str, str], to: tuple[str, ...], work: str | None
) -> None:
    """Print the graph of a pipeline, or of a run with its states."""
    from ..store.lookup import is_run_id
    from ..views.graph import as_dot, as_mermaid

    if target and not is_run_id(target) and not os.path.isdir(target):
        from ..api.pipeline import Pipeline, frozen_plan
        from .output import warn

        status = None
        plan = frozen_plan(Pipeline.load(target), engine=engine, params=params, to=to, work=work, warn=warn)
    else:
        from ..api.run import Run

        status = Run.open(target, work=work).status()
        plan = status.plan
    if form == "svg":
        from ..views.pages import render

        click.echo(render("views/graph.svg.j2", plan=plan, status=status).strip())
    else:
        click.echo({"dot": as_dot, "mermaid": as_mermaid}[form](plan, status))


@click.command()
@click.argument("pipeline", required=False)
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help=f"Default: {DEFAULT_PORT}, or a free one.")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen. Default: loopback.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Another name by which browsers reach it.")
@click.option("--token-file", metavar="FILE", help="A lasting token, as for Prometheus. It is made if it is missing.")
@options.work
def dashboard(
    pipeline: str | None,
    port: int | None,
    host: str,
    allow_host: tuple[str, ...],
    token_file: str | None,
    work: str | None,
) -> None:
    """Serve the runs here to a browser, and to Prometheus."""
    from ..store.lookup import runs_of
    from .output import warn

    try:
        from ..dashboard.app import make_app, serve
        from ..dashboard.guards import LOOPBACK_NAMES, read_token
    except ModuleNotFoundError as error:
        from ..registry import install_hint

        raise InputError(f"the dashboard needs {error.name}", install_hint("dashboard")) from None
    token = read_token(token_file)
    name = os.uname().nodename if host in ("0.0.0.0", "::") else host
    app = make_app(runs_of(pipeline, work)[0], token, (name, *allow_host))
    if host not in LOOPBACK_NAMES:
        warn("beyond loopback the token travels unencrypted. An SSH tunnel is safer.")
    for candidate in (DEFAULT_PORT, 0) if port is None else (port,):
        try:
            return serve(
                app,
                host,
                candidate,
                lambda bound: click.echo(f"http://{f'[{name}]' if ':' in name else name}:{bound}/?token={token}"),
            )
        except (OSError, ValueError) as error:
            failure = f"cannot listen on {host}, port {candidate}: {error}"
    raise InputError(failure, "Choose another with --port or --host.")


COMMANDS = [report, graph, dashboard]

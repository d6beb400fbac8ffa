"""Commands that show runs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any, TextIO

import click

from ..errors import InputError, SubmitError, storage_errors
from ..names import some_of
from . import options, tables
from .output import print_json, print_status, print_table, printable, warn

if TYPE_CHECKING:
    from ..api.listing import WorkFolders
    from ..api.run import Run
    from ..store.layout import RunFolder

DEFAULT_PORT = 8765


@click.command()
@options.pass_run
@click.option("--watch", is_flag=True, help="Keep updating until the run ends. Unlike `wait`, this submits nothing.")
@options.as_json
def status(run: Run, watch: bool, as_json: bool) -> None:
    """Show the state of a run's nodes and tasks."""
    if watch:
        from .progress import watch_progress

        watch_progress(run)
    print_status(run, run.status(), as_json, failures_to_stdout=True)


@click.command()
@options.pass_run
@click.option("--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Give up waiting, with exit code 124.")
@options.as_json
def wait(run: Run, timeout: float | None, as_json: bool) -> int:
    """Wait for a run to end. Exits 0 only if it succeeded."""
    from .progress import follow

    return follow(run, as_json, timeout=timeout)


@click.command()
@options.task_arguments
@click.option("--attempt", type=click.IntRange(min=1), metavar="N", help="Print this attempt. Default: the latest.")
@click.option("--role", metavar="ROLE[.RANK]", help="For a node with roles, print only this role or rank.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the tasks have ended.")
@options.work
def logs(words: tuple[str, ...], attempt: int | None, role: str | None, follow: bool, work: str | None) -> None:
    """Print tasks' logs. Without a node, print those of the failed tasks, or of all tasks if none failed."""
    from .logs import print_logs

    print_logs(*options.open_task(words, work), attempt, role, follow=follow)


@click.command()
@options.task_arguments
@options.work
def explain(words: tuple[str, ...], work: str | None) -> None:
    """Say why tasks are waiting, have failed or will run again."""
    run, node, chunk = options.open_task(words, work)
    click.echo(printable(run.explain(node, chunk)))


@click.command()
@click.argument("file")
@options.work
@options.as_json
def why(file: str, work: str | None, as_json: bool) -> None:
    """Say which task made a file: its node, item, run, host, command, parameters and inputs."""
    from ..views import provenance

    with storage_errors():
        answer = provenance.why(file, work)
    print_json(answer) if as_json else click.echo(printable(provenance.format_answer(answer)))


def _work_folders(pipeline: str | None, works: Sequence[str], everywhere: bool) -> WorkFolders:
    from ..api.listing import WorkFolders
    from ..store.lookup import runs_of, work_folder

    if pipeline and not os.path.exists(pipeline) and everywhere:
        raise InputError("there is no such file or folder", "To search by name, use --label.", file=pipeline)
    beside_pipeline = [runs_of(pipeline, None)[0]] if pipeline or not everywhere else []
    named = [*map(work_folder, works)] or beside_pipeline
    for folder in named if works[1:] or (works and everywhere) else ():
        if not os.path.isdir(f"{folder}/runs"):
            warn(f"{folder} is no work folder, and is passed over. A work folder has `runs` in it, as .submit does.")
    return WorkFolders(named, everywhere)


@click.command()
@click.argument("pipeline", required=False)
@options.everywhere
@click.option("--label", metavar="TEXT", multiple=True, help="Only runs with this in their label or pipeline's name.")
@click.option("--state", metavar="STATE", multiple=True, help="Only runs in one of these states.")
@click.option("--param", metavar="P[=V]", multiple=True, help="Only runs with these parameters and values.")
@click.option("--since", metavar="WHEN", multiple=True, help="Only runs from this date or age on: 2026-03-31, 2d.")
@click.option("--until", metavar="WHEN", multiple=True, help="Only runs up to this date or age.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="List only the latest N.")
@options.works
@options.as_json
def runs(
    pipeline: str | None, everywhere: bool, limit: int | None, works: Sequence[str], as_json: bool, **typed: list[str]
) -> None:
    """List this folder's runs, one pipeline's, or all of yours, newest first."""
    from ..api.listing import Search, find_runs

    search, folders = Search.parse(typed, "--"), _work_folders(pipeline, works, everywhere)

    def pass_over(place: RunFolder | str, error: OSError | SubmitError) -> None:
        if folders.is_single and (isinstance(place, str) or isinstance(error, InputError)):
            raise error
        if isinstance(place, str):
            warn(f"{place} cannot be read, and is passed over")
        elif isinstance(error, InputError):
            warn(str(error))
        elif not pipeline and not limit:
            run = os.path.basename(place.path) + ("" if folders.is_single else f" in {place.work}")
            warn(f"run {run} is damaged, and is passed over. `submit clean` can remove it.")

    with storage_errors():
        summaries = list(islice(find_runs(folders, search, pipeline, pass_over), limit))
    if as_json:
        print_json({"runs": summaries})
    elif summaries:
        table = tables.runs_table(summaries)
        places = ["" if folders.is_single else run["work"].removesuffix("/.submit") for run in summaries]
        rows = [[*row, printable(place)] for row, place in zip(table.rows, places, strict=True)]
        print_table(tables.Table(None, [*table.headings, "FOLDER"], rows))
    elif search.typed:
        click.echo("No run matches.", err=True)
    else:
        click.echo("You have no runs." if everywhere else "There are no runs here. Try `submit runs --all`.", err=True)


@contextmanager
def _writing(path: str) -> Iterator[TextIO]:
    try:
        with open(path, "w", encoding="utf-8", errors="replace", newline="") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", "Name another file.", file=path) from None


@click.command()
@options.pass_run
@click.option("--html", metavar="FILE", help="Also write the report as one self-contained page.")
@click.option("--csv", metavar="FILE", help="Also write a row for each task.")
@options.as_json
def report(run: Run, html: str | None, csv: str | None, as_json: bool) -> None:
    """Compare what each node used with what it requested. Also suggests a request that would have fitted."""
    from ..views.failures import failures_json
    from ..views.timeline import Timeline
    from ..views.usage import bundle_advice, bundle_usage, task_rows, usage_of, write_rows

    status = run.status()
    timeline = Timeline(status)
    usages, bundles, advice = usage_of(status, timeline), bundle_usage(status), bundle_advice(status, timeline)
    if html:
        from ..views.rendering import render

        page = render("views/report.html.j2", run=run, status=status, timeline=timeline, usages=usages, advice=advice)
        with _writing(html) as file:
            file.write(page)
    if csv:
        with _writing(csv) as file:
            write_rows(task_rows(status, timeline), file)
    if as_json:
        path = [step._asdict() for step in timeline.critical_path]
        more = {"bundles": [used._asdict() for used in bundles], "advice": advice, "failures": failures_json(status)}
        print_json({**status.summary(), "nodes": [u._asdict() for u in usages], "critical_path": path, **more})
        return
    print_table(tables.usage_table(status, usages))
    if bundles:
        click.echo()
        print_table(tables.bundle_table(bundles))
    if advice:
        click.echo(f"\n{advice}")


@click.command()
@click.argument("words", metavar="[RUN] NODE[@ITEMS]", nargs=-1, required=True)
@click.option("--sort", metavar="[-]COLUMN", help="Sort by this column, falling if its name follows a minus.")
@click.option("--csv", metavar="FILE", help="Also write the table to this file.")
@options.work
@options.as_json
def results(words: tuple[str, ...], sort: str | None, csv: str | None, work: str | None, as_json: bool) -> None:
    """Show a row for each of a node's chunks: its fields, and its metrics.json or return value."""
    from ..views.results import ranked_rows, sorted_rows
    from ..views.usage import write_rows

    run, node, chunk = options.open_task(words, work)
    if node is None:
        raise InputError("no node is named", f"Add one of: {some_of(run.node_names, 20)}.")
    rows = run.results(node, chunk, warn=warn)
    rows = sorted_rows(rows, sort) if sort else rows
    if csv:
        with _writing(csv) as file:
            write_rows([*map(list, rows[:1]), *(row.values() for row in rows)], file)
    if as_json:
        print_json({"run": run.id, "node": run.select(node)[0], "rows": rows})
    elif rows:
        plan = run.status().plan
        rows = rows if sort else ranked_rows(rows, plan.nodes[plan.positions[run.select(node)[0]]].ranked_by)
        print_table(tables.results_table(rows, printable))
    else:
        click.echo(printable(f"{node} has no chunks, so there are no results."), err=True)


@click.command()
@click.argument("target", metavar="[PIPELINE|RUN]", required=False)
@click.option("--format", "form", type=click.Choice(["dot", "mermaid", "svg"], case_sensitive=False), default="dot")
@options.engine
@options.params
@options.targets
@options.work
def graph(target: str | None, form: str, work: str | None, **flags: Any) -> None:
    """Print the graph of a pipeline, or of a run with its states."""
    from ..store.lookup import is_run_id
    from ..views.graph import as_dot, as_mermaid

    if target and not is_run_id(target) and not os.path.isdir(target):
        from ..api.pipeline import Pipeline, frozen_plan

        status = None
        plan = frozen_plan(Pipeline.load(target), work=work, warn=warn, **flags)
    else:
        from ..api.run import Run

        status = Run.open(target, work=work).status()
        plan = status.plan
    if form == "svg":
        from ..views.rendering import render

        click.echo(render("views/graph.svg.j2", plan=plan, status=status).strip())
    else:
        click.echo({"dot": as_dot, "mermaid": as_mermaid}[form](plan, status))


@click.command()
@click.argument("pipeline", required=False)
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help=f"Default: {DEFAULT_PORT}, or a free one.")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen. Default: loopback.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Also accept this host name in URLs.")
@click.option("--token-file", metavar="FILE", help="Keep the token in this file, which is created if missing.")
@options.everywhere
@options.works
def dashboard(port: int | None, host: str, allow_host: list[str], token_file: str | None, **places: Any) -> None:
    """Serve this folder's runs, or all of yours, to a browser and to Prometheus."""
    try:
        from ..dashboard.access import LOOPBACK_NAMES, read_token
        from ..dashboard.app import make_app, serve
    except ModuleNotFoundError as error:
        from ..registry import install_hint

        raise InputError(f"the dashboard needs {error.name}", install_hint("dashboard")) from None
    token = read_token(token_file)
    name = os.uname().nodename if host in ("0.0.0.0", "::") else host
    app = make_app(_work_folders(**places), token, (name, *allow_host))
    if host not in LOOPBACK_NAMES:
        warn("the token will cross the network unencrypted. An SSH tunnel is safer.")

    def print_url(bound_port: int) -> None:
        click.echo(f"http://{f'[{name}]' if ':' in name else name}:{bound_port}/?token={token}")

    for candidate in (DEFAULT_PORT, 0) if port is None else (port,):
        try:
            return serve(app, host, candidate, print_url)
        except (OSError, ValueError) as error:
            failure = f"cannot listen on {host}, port {candidate}: {error}"
    raise InputError(failure, "Choose another with --port or --host.")


COMMANDS = [status, wait, logs, explain, why, runs, results, report, graph, dashboard]

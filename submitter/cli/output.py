"""Prints results to standard output, and warnings and the `-v` log to standard error."""

from __future__ import annotations

import json
import re
import shlex
import sys
import textwrap
from functools import cache
from typing import TYPE_CHECKING

import click

from .tables import Table, attention_lines, status_table

if TYPE_CHECKING:
    from ..api.run import Run
    from ..store.status import Status

MAX_DRAWN_ROWS = 300  # a longer table is printed as plain text, because rich would be slow to lay it out
MAX_FAILURES_SHOWN = 3
LOG_LINES_SHOWN = 12


def print_json(value: object, indent: int | None = None) -> None:
    print(json.dumps(value, indent=indent, check_circular=False), flush=True)


def print_table(table: Table) -> None:
    table = table.without_empty_columns()
    if sys.stdout.isatty() and len(table.rows) <= MAX_DRAWN_ROWS:
        from .terminal import draw

        draw(table)
    else:
        print(table, flush=True)


def warn(message: str) -> None:
    click.echo(f"warning: {printable(message)}", err=True)


def printable(text: str) -> str:
    """Remove escape sequences, so that a log, an item or a scheduler's reply cannot act on the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", click.unstyle(text))


class _LogStream:
    """Writes to the current `sys.stderr`, which the live table replaces so that lines appear above it."""

    def write(self, text: str) -> None:
        sys.stderr.write(printable(text))


@cache  # -v can be given twice
def show_debug_log() -> None:
    """Send the log of the core and the plugins to standard error. Other libraries' loggers are left alone."""
    import logging

    handler = logging.StreamHandler(_LogStream())
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
    for logger in map(logging.getLogger, ("submitter", "submitter_plugins")):
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)


def print_status(run: Run, status: Status, as_json: bool, *, failures_to_stdout: bool = False) -> None:
    """Print the status as a table or as JSON, and then the run's failures and notes."""
    if as_json:
        for piece in status.json_pieces():
            print(piece, end="")
        print(flush=True)
    else:
        print_table(status_table(status))
    if not (as_json and failures_to_stdout):
        stuck = "\n".join(attention_lines(status))
        for paragraph in filter(None, (stuck, *_describe_failures(run, status), *status.notes)):
            click.echo(f"\n{printable(paragraph)}", err=not failures_to_stdout)


def _describe_failures(run: Run, status: Status) -> list[str]:
    """Return a paragraph for each of the first failures, with its cause, the end of its log and a remedy."""
    from ..views.explain import describe_failure, remedy_for
    from ..views.log_file import log_tail

    paragraphs = [f"{node.name} failed: {node.error}" for node in status.nodes.values() if node.error]
    failures = status.failures()
    for task in failures[:MAX_FAILURES_SHOWN]:
        host = f" on {task.host}" if task.host else ""
        attempts = f" after {task.attempts} attempts" if task.attempts > 1 else ""
        cause = describe_failure(task.reason, task.exit_code, task.detail)
        lines = [f"{task.name}{host} failed{attempts} ({task.reason}): {cause}"]
        log = run.log_path(task.node, task.chunk)
        if task.reason != "cannot_start" and (tail := log_tail(str(log), LOG_LINES_SHOWN)):
            lines += [textwrap.indent(tail, "  | ", lambda _: True), f"  log: {log}"]
        remedy = textwrap.indent(remedy_for(task.reason, status.plan), "  ")
        paragraphs.append("\n".join([*lines, *filter(None, [remedy])]))
    if (not_shown := len(failures) - MAX_FAILURES_SHOWN) > 0:
        paragraphs.append(f"{not_shown:,} more failed. `submit explain {status.run}` lists them.")
    if (
        status.state == "failed"
        and (failures or paragraphs)
        and all(task.reason != "changed_input" for task in failures)
    ):
        paragraphs.append(
            f"`submit resume {status.run}` reruns what failed. After an edit to the pipeline, submit it again."
        )
    elif failures and status.is_live and status.shown_state != "cancelling":
        paragraphs.append(
            f"`submit retry {status.run} {shlex.quote(failures[0].node)}` tries that node's failed tasks again now, "
            f"and `submit skip {status.run} NODE@ITEMS` goes on without some."
        )
    return paragraphs

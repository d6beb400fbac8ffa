"""Results go to standard output; progress, warnings and errors to standard error."""

from __future__ import annotations

import json
import sys
import textwrap
from collections import Counter
from typing import TYPE_CHECKING

import click

from .. import files

if TYPE_CHECKING:
    from ..run import Run
    from ..runs.status import Status

MOST_FAILURES_SHOWN = 3
LOG_LINES_SHOWN = 12


def print_json(value: object, indent: int | None = None) -> None:
    sys.stdout.write(json.dumps(value, indent=indent) + "\n")
    sys.stdout.flush()


def warn(message: str) -> None:
    click.echo(f"warning: {message}", err=True)


def tally(counts: Counter[str], *, without: str = "") -> str:
    from ..runs.status import STATE_ORDER

    return ", ".join(f"{counts[state]:,} {state}" for state in STATE_ORDER if counts[state] and state != without)


def report(run: Run, status: Status, as_json: bool, *, failures_to_stdout: bool = False) -> None:
    if as_json:
        print_json(status.to_json())
    else:
        from .tables import print_status

        print_status(status)
    if not (as_json and failures_to_stdout):
        for paragraph in (*_failures(run, status), *status.notes):
            click.echo(f"\n{_printable(paragraph)}", err=not failures_to_stdout)


def _failures(run: Run, status: Status) -> list[str]:
    from ..runs.explain import describe_failure, remedy_for

    paragraphs = [f"{node.name} failed: {node.error}" for node in status.nodes.values() if node.error]
    failures = status.failures()
    for task in failures[:MOST_FAILURES_SHOWN]:
        where = "".join([f" ({task.item})" if task.item else "", f" on {task.host}" if task.host else ""])
        attempts = f" after {task.attempts} attempts" if task.attempts > 1 else ""
        cause = describe_failure(task.reason, task.exit_code, task.detail)
        lines = [f"{task.node}[{task.chunk}]{where} failed{attempts} ({task.reason}): {cause}"]
        log = run.log_path(task.node, task.chunk)
        if task.reason != "cannot_start" and (tail := files.last_lines(str(log), LOG_LINES_SHOWN)):
            lines += [textwrap.indent(tail, "  | ", lambda _: True), f"  log: {log}"]
        paragraphs.append("\n".join([*lines, *filter(None, [textwrap.indent(remedy_for(task.reason), "  ")])]))
    if len(failures) > MOST_FAILURES_SHOWN:
        paragraphs.append(
            f"{len(failures) - MOST_FAILURES_SHOWN:,} more failed. `submit explain {status.run}` lists them."
        )
    if status.state == "failed":
        paragraphs.append(
            f"`submit resume {status.run}` reruns what failed. After an edit to the pipeline, submit it again."
        )
    return paragraphs


def _printable(text: str) -> str:
    """A log's escape sequences must not act on the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in click.unstyle(text))

"""Results go to standard output; progress, warnings and errors to standard error."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from ..api.run import Run
    from ..store.status import Status
    from .tables import Table

MAX_DRAWN_ROWS = 300
"""Past this, rich's layout takes longer than the planning did."""


def print_json(value: object, indent: int | None = None) -> None:
    import json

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


def report(run: Run, status: Status, as_json: bool, *, failures_to_stdout: bool = False) -> None:
    from .failures import describe_failures
    from .tables import status_table

    print_json(status.to_json()) if as_json else print_table(status_table(status))
    if not (as_json and failures_to_stdout):
        for paragraph in (*describe_failures(run, status), *status.notes):
            click.echo(f"\n{printable(paragraph)}", err=not failures_to_stdout)


def printable(text: str) -> str:
    """Escape sequences in a log, an item or a scheduler's reply must not act on the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", click.unstyle(text))

"""Writing results as CSV, in which users' text stays text for a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from .storage import replacing

PREDICTIONS_FILE = "predictions.csv"
FORMULA = re.compile(r"\s*(=|[-+@].*[(|!])", re.DOTALL)
"""Text that a spreadsheet would run. Ids such as -1 and @name do not match, so they still join with the user's data."""


def write_columns(path: Path, columns: Mapping[str, Iterable[object]]) -> None:
    """Write a CSV file with a header."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(map(_as_cell, columns))
        writer.writerows(zip(*(map(_as_cell, column) for column in columns.values()), strict=True))
        text.detach()  # flushes, and leaves the file open for `replacing`


def _as_cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value

"""Reading a click log, and finding out which column holds the clicks and which hold categories."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

import numpy as np

from submitter.stage import InputError

from ..arrays import Floats
from ..reading.columns import Column, parse_columns, plain_cell
from ..reading.graph_folder import TEXT_ENDINGS
from ..reading.layout import Layout, find_delimiter, plain_heading, sample_lines, split_line, usual_width
from ..reading.lines import Lines, read_lines
from ..task_helpers import log
from .clicks import SPLITS, Clicks, Impressions, keys_of
from .settings import DataSettings

LABEL_HEADINGS = ("click", "clicked", "isclick", "clk", "label", "target", "y")
OUTCOMES = {
    **dict.fromkeys(("0", "-1", "false", "no"), 0),
    **dict.fromkeys(("1", "true", "yes"), 1),
}
UNKNOWN = -1
FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
FEW_VALUES = 100
IDENTIFIER_SHARE = 0.95
NAME_THE_LABEL = "Name the column of 0s and 1s `click`, or give its name as `sampler.label`."


def read_clicks(settings: DataSettings) -> Clicks:
    """Read the click log that the settings name, and split its rows."""
    path = _find_file(Path(settings.data))
    lines = read_lines(path)
    layout, label = _find_layout(lines, settings.label, path)
    columns = parse_columns(lines, layout, path)
    clicked = _read_outcomes(columns.pop(label))
    names = _named_columns(settings.columns, columns, path) if settings.columns else _categorical_columns(columns)
    if not names:
        raise InputError("no column holds categories", "Name the columns to use in `sampler.columns`.", file=path)
    log(f"{path.name}: {len(clicked):,} rows, {int(clicked.sum()):,} clicks in {label!r}, from {', '.join(names)}")
    keys = [keys_of(name, columns[name].values)[columns[name].codes] for name in names]
    return Clicks.split(names, Impressions(np.stack(keys, axis=1), clicked), settings.seed)


def _find_file(data: Path) -> Path:
    remedy = "Set `data` to a CSV file of impressions, or to a folder that holds just one."
    if not data.exists():
        raise InputError("no such file or folder", remedy, file=data.absolute())
    if not data.is_dir():
        return data
    tables = sorted(path for path in data.glob("[!.]*") if path.name.lower().endswith(TEXT_ENDINGS))
    # If there are other tables, a .txt file is probably a README or a licence.
    tables = [path for path in tables if path.suffix.lower() != ".txt"] or tables
    if len(tables) != 1:
        found = ", ".join(path.name for path in tables) or "none"
        raise InputError(f"expected one table here, and found {found}", remedy, file=data)
    return tables[0]


def _find_layout(lines: Lines, label: str, path: Path) -> tuple[Layout, str]:
    """Find the table's layout and the name of its label column.

    The header is the row that names the label. Without a header, the columns are called 1, 2, ... and the first holds
    the clicks.
    """
    sample = sample_lines(lines)
    headings = [plain_heading(label)] if label else LABEL_HEADINGS
    delimiter = find_delimiter(sample, lambda row: any(plain_heading(cell) in headings for cell in row))
    if delimiter is None:
        raise InputError("found no table", "Give it a column of clicks, and columns of categories.", file=path)
    rows = [split_line(line, delimiter) for line in sample]
    width = usual_width(rows)
    numbered = [str(number + 1) for number in range(width)]
    position = label or "1"
    first_full = next((start for start, row in enumerate(rows) if len(row) >= width and _is_filled(row)), None)
    for start, row in enumerate(rows):
        if start == first_full and position in numbered and _outcome(row[int(position) - 1]) != UNKNOWN:
            return Layout(delimiter, start, width, _positions(numbered, path)), position
        plain = [plain_heading(cell) for cell in row]
        if _is_filled(row) and (found := [row[plain.index(heading)] for heading in headings if heading in plain]):
            return Layout(delimiter, start + 1, len(row), _positions(row, path)), found[0]
    raise InputError(f"no column is called {label or 'click'!r}", NAME_THE_LABEL, file=path)


def _is_filled(row: list[str]) -> bool:
    """Tell a row from a title, which has only one filled cell even if a spreadsheet has padded it."""
    return sum(map(bool, row)) > 1


def _positions(header: list[str], path: Path) -> dict[str, int]:
    """Map each heading to its position. A column with no heading is a data frame's index or padding, so skip it."""
    for name, count in Counter(name.lower() for name in header if name).items():
        if count > 1:
            raise InputError(f"{count} columns are called {name!r}", "Give each its own name.", file=path)
    return {name: position for position, name in enumerate(header) if name}


def _outcome(text: str) -> int:
    return OUTCOMES.get(plain_cell(text.replace(",", ".")).lower(), UNKNOWN)


def _read_outcomes(column: Column) -> Floats:
    clicked = column.decode(map(_outcome, column.values))
    remedy = f"Write 1 for a click and 0 for none. If this is the wrong column: {NAME_THE_LABEL}"
    column.refuse(clicked == UNKNOWN, "{!r} does not say whether there was a click".format, remedy)
    if {"0", "-1"} <= set(column.values):
        unclear = column.decode(value == "-1" for value in column.values) == 1
        column.refuse(unclear, "{} beside 0 could mean no click, or no record".format, remedy)
    misses, hits = np.bincount(clicked, minlength=2)
    if min(misses, hits) < len(SPLITS):
        cause = f"{hits} rows have a click and {misses} have none"
        raise InputError(cause, "Training, validation and test each need a row of both kinds.", file=column.path)
    return clicked.astype(np.float32)


def _named_columns(wanted: tuple[str, ...], columns: dict[str, Column], path: Path) -> list[str]:
    known = {plain_heading(name): name for name in columns}
    for name in wanted:
        if plain_heading(name) not in known:
            remedy = f"Choose `sampler.columns` from {', '.join(columns)}."
            raise InputError(f"{name!r} is not a column to learn from", remedy, file=path)
    return list(dict.fromkeys(known[plain_heading(name)] for name in wanted))


def _categorical_columns(columns: dict[str, Column]) -> list[str]:
    """Choose the columns that hold categories, and log why each other one is left out."""
    names = []
    for name, column in columns.items():
        values = set(column.values)
        if len(values) == 1:
            log(f"leaving out {name!r}: it never changes")
        elif len(values) > max(FEW_VALUES, IDENTIFIER_SHARE * len(column.codes)):
            log(f"leaving out {name!r}: its values hardly ever repeat")
        elif 2 * sum(FRACTION.fullmatch(value) is not None for value in values) > len(values):
            log(f"leaving out {name!r}: it holds measurements")
        else:
            names.append(name)
    return names

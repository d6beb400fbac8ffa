"""Reading a click log: finding its table, its header, its clicks and the columns to learn from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from submitter.stage import InputError

from ..arrays import Floats, Int64s
from ..reading.cells import plain_cell
from ..reading.header import Layout, find_delimiter, plain_heading, split_line, usual_width
from ..reading.table_file import Column
from ..reading.tables import PARQUET_ENDINGS, TEXT_ENDINGS, open_table
from ..task_helpers import log
from .clicks import SPLITS, Clicks, Feature, NewClicks, Source, choose_splits
from .features import CODE_HEADING, choose_feature, encode, list_feature, log_features, number_feature, refuse_text
from .settings import DataSettings

LABEL_HEADINGS = ("click", "clicked", "isclick", "clk", "label", "target", "y")
OUTCOMES = {
    **dict.fromkeys(("0", "-1", "false", "no"), 0),
    **dict.fromkeys(("1", "true", "yes"), 1),
}
ID_HEADINGS = ("id", "impressionid", "rowid")
NAME_THE_LABEL = "Name the column of 0s and 1s `click`, or give its name as `sampler.label`."

HeaderFinder = Callable[[list[list[str]]], tuple[int, list[str]]]
"""Given a table's first rows, returns how many come before the data, and the names of the columns."""


def read_clicks(settings: DataSettings) -> Clicks:
    """Read the click log that the settings name, and split its rows."""
    path = _find_file(Path(settings.data))
    labels = [settings.label] if settings.label else LABEL_HEADINGS
    columns = _read_table(path, labels, partial(_find_header, settings.label, path))
    if (label := _first_of([*labels, "1"], columns)) is None:
        raise InputError(f"no column is called {labels[0]!r}", NAME_THE_LABEL, file=path)
    header, clicked = list(columns), _read_outcomes(columns.pop(label), path)
    log(f"{path.name}: {len(clicked):,} rows, {int(clicked.sum()):,} clicks in {label!r}")
    splits = choose_splits(clicked, settings.seed)
    features = _choose_features(settings, columns, np.flatnonzero(splits == SPLITS.index("train")), path)
    log_features(features)
    return Clicks.split(features, encode(features, columns, clicked), splits, _source(header, label, columns, features))


def read_new_clicks(settings: DataSettings, like: Path) -> NewClicks:
    """Read rows to predict, taking their columns as those in the prepared folder `like` were taken."""
    if not settings.data:
        raise InputError("`like` needs data to read", "Set `data` to a CSV file of impressions.")
    path, known = _find_file(Path(settings.data)), Clicks.load(like)
    labels = [name for name in (settings.label, known.source.label) if name] or LABEL_HEADINGS
    columns = _read_table(path, known.columns, partial(_find_new_header, known, settings.label, path))
    used = {}
    for feature in known.features:
        if (name := _first_of([feature.name], columns)) is None:
            remedy = f"Give it the columns that the model learned from: {', '.join(known.columns)}."
            raise InputError(f"no column is called {feature.name!r}", remedy, file=path)
        used[feature.name] = cells = columns.pop(name)
        if any(_first_of([dense], [name]) for dense in settings.dense):
            refuse_text(name, cells, "Write a number, or leave the cell empty.")
    label = _first_of(labels, columns) or ""
    clicked = _outcomes(columns.pop(label)) if label else np.full(len(cells.codes), np.nan, np.float32)
    log(f"{path.name}: {len(clicked):,} rows to predict")
    log_features(known.features)
    source = _source([], label, columns | used, known.features)
    return NewClicks(like, encode(known.features, used, clicked), source)


def _read_table(path: Path, expected: Sequence[str], find_header: HeaderFinder) -> dict[str, Column]:
    """Read a table's columns by name. Its header probably has one of the `expected` headings."""

    def find_layout(sample: list[str]) -> Layout:
        is_one_column = any(_first_of(expected, [line]) for line in sample)
        delimiter = "\t" if is_one_column else find_delimiter(sample, lambda row: bool(_first_of(expected, row)))
        if delimiter is None:
            raise InputError("found no table", "Give it a header, and a row for each impression.", file=path)
        skipped, header = find_header([split_line(line, delimiter) for line in sample])
        return Layout(delimiter, skipped, len(header), header)

    table = open_table(path, find_layout)
    positions = _positions(table.names, path)
    cells = table.read(dict.fromkeys(positions.values(), pa.string()))
    return {name: Column.of(table, cells.pop(position)) for name, position in positions.items()}


def _find_file(data: Path) -> Path:
    remedy = "Set `data` to a CSV or Parquet file of impressions, or to a folder that holds just one."
    if not data.exists():
        raise InputError("no such file or folder", remedy, file=data.absolute())
    if not data.is_dir() or data.name.lower().endswith(PARQUET_ENDINGS):
        return data
    files = sorted(data.glob("[!.]*"))
    texts, others = (
        [path for path in files if path.name.lower().endswith(kind)] for kind in (TEXT_ENDINGS, PARQUET_ENDINGS)
    )
    # If there are other tables, a .txt file is probably a README or a licence.
    tables = [path for path in texts if path.suffix.lower() != ".txt"] or others or texts
    if len(tables) != 1:
        found = ", ".join(path.name for path in tables) or "none"
        raise InputError(f"expected one table here, and found {found}", remedy, file=data)
    return tables[0]


def _first_of(wanted: Sequence[str], headings: Collection[str]) -> str | None:
    """Return the heading of the first wanted column that is there. Letter case and punctuation may differ."""
    plain = {plain_heading(heading): heading for heading in reversed(list(headings))}
    found = (name if name in headings else plain.get(plain_heading(name)) for name in wanted)
    return next(filter(None, found), None)


def _find_header(label: str, path: Path, rows: list[list[str]]) -> tuple[int, list[str]]:
    """Find the row that names the label. Without one, the columns are called 1, 2, ... and the clicks come first."""
    first_full, numbered = _numbered_columns(rows)
    position = label or "1"
    for start, row in enumerate(rows):
        if start == first_full and position in numbered and not np.isnan(_outcome(row[int(position) - 1])):
            return start, numbered
        if _is_filled(row) and _first_of([label] if label else LABEL_HEADINGS, row):
            return start + 1, row
    raise InputError(f"no column is called {label or 'click'!r}", NAME_THE_LABEL, file=path)


def _find_new_header(known: Clicks, label: str, path: Path, rows: list[list[str]]) -> tuple[int, list[str]]:
    """Find the row that names most of the known columns. If their file had no header, this one has none either."""
    label = known.source.label or label or "1"
    if not all(name.isdecimal() for name in (label, *known.columns)):
        named = [(sum(bool(_first_of([name], row)) for name in known.columns), _is_filled(row)) for row in rows]
        start = named.index(max(named))
        return start + 1, rows[start]
    first_full, numbered = _numbered_columns(rows)
    header = known.source.header or [str(n + 1) for n in range(max(map(int, (label, *known.columns))))]
    for names in (list(header), [name for name in header if name != label]):
        if len(names) == len(numbered):
            return first_full or 0, names
    cause = f"{len(numbered)} columns, where the model's data had {len(header)} and no header"
    raise InputError(
        cause, "Give it the same columns in the same order. That of the clicks may be left out.", file=path
    )


def _numbered_columns(rows: list[list[str]]) -> tuple[int | None, list[str]]:
    """Return the first full row and the names of the columns, supposing that there is no header."""
    width = usual_width(rows)
    first_full = next((start for start, row in enumerate(rows) if len(row) >= width and _is_filled(row)), None)
    return first_full, [str(number + 1) for number in range(width)]


def _is_filled(row: list[str]) -> bool:
    """Tell a row from a title, which has only one filled cell even if a spreadsheet has padded it."""
    return sum(map(bool, row)) > 1


def _positions(header: list[str], path: Path) -> dict[str, int]:
    """Map each heading to its position. A column with no heading is a data frame's index or padding, so skip it."""
    for name, count in Counter(name.lower() for name in header if name).items():
        if count > 1:
            raise InputError(f"{count} columns are called {name!r}", "Give each its own name.", file=path)
    return {name: position for position, name in enumerate(header) if name}


def _outcome(text: str) -> float:
    return OUTCOMES.get(plain_cell(text.replace(",", ".")).lower(), np.nan)


def _outcomes(cells: Column) -> Floats:
    """Return 1 for each row with a click, 0 for one without, and NaN if it does not say."""
    return np.array([_outcome(value) for value in cells.values], np.float32)[cells.codes]


def _read_outcomes(cells: Column, path: Path) -> Floats:
    clicked = _outcomes(cells)
    remedy = f"Write 1 for a click and 0 for none. If this is the wrong column: {NAME_THE_LABEL}"
    cells.refuse(np.isnan(clicked), "{!r} does not say whether there was a click".format, remedy)
    if {"0", "-1"} <= set(cells.values):
        unclear = np.array([value == "-1" for value in cells.values])[cells.codes]
        cells.refuse(unclear, "{} beside 0 could mean no click, or no record".format, remedy)
    hits = np.count_nonzero(clicked)
    misses = len(clicked) - hits
    if min(misses, hits) < len(SPLITS):
        cause = f"{hits} rows have a click and {misses} have none"
        raise InputError(cause, "Training, validation and test each need a row of both kinds.", file=path)
    return clicked


def _choose_features(settings: DataSettings, columns: Mapping[str, Column], train: Int64s, path: Path) -> list[Feature]:
    """Take the columns as the settings say, and work out the others."""
    wanted, dense, lists = (_named_columns(settings, key, columns, path) for key in ("columns", "dense", "lists"))
    features = []
    for name in dict.fromkeys([*(wanted or columns), *dense, *lists]):
        cells = columns[name]
        if name in dense and name in lists:
            cause = f"{name!r} is in both `sampler.dense` and `sampler.lists`"
            raise InputError(cause, "Take it out of one.", file=path)
        if name in dense:
            refuse_text(
                name, cells, "Write a number or leave the cell empty, or take the column out of `sampler.dense`."
            )
            features.append(number_feature(name, cells, train))
        elif name in lists:
            features.append(list_feature(name, cells))
        elif feature := choose_feature(name, cells, train, is_wanted=name in wanted):
            features.append(feature)
    if not features:
        remedy = "Name the columns to use in `sampler.columns`."
        raise InputError("no column holds categories, numbers or lists", remedy, file=path)
    return features


def _named_columns(settings: DataSettings, key: str, columns: Collection[str], path: Path) -> list[str]:
    names = []
    for wanted in getattr(settings, key):
        if (name := _first_of([wanted], columns)) is None:
            remedy = f"Choose `sampler.{key}` from {', '.join(columns)}."
            raise InputError(f"{wanted!r} is not a column to learn from", remedy, file=path)
        names.append(name)
    return names


def _source(header: list[str], label: str, columns: Mapping[str, Column], features: Sequence[Feature]) -> Source:
    """Find the column of the rows' own ids: one that is called so, or an unused code that never repeats."""
    used = {feature.name for feature in features}
    codes = (name for name in columns if name not in used and CODE_HEADING.search(name))
    unique = (name for name in codes if len(columns[name].values) == len(columns[name].codes))
    name = _first_of(ID_HEADINGS, columns) or next(unique, None)
    if name is None:
        return Source(header, label)
    values = columns[name].values
    return Source(header, label, name, Source.pack(values[code] for code in columns[name].codes.tolist()))

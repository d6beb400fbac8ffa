"""Reading the features, from a matrix, a table or a JSON map."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import compute

from submitter.stage import InputError

from ..arrays import Array
from ..data_settings import FeaturesFile, is_none
from ..task_helpers import log
from .cells import MISSING, TRUTH, as_numbers, plain_cell
from .feature_map import read_feature_map
from .header import Schema, plain_heading
from .ids import Ids, id_type
from .matrices import JSON_ENDINGS, SAVE_AS_MATRIX, FeatureColumns, Features, compact, is_sparse, open_data
from .node_index import NODE_HEADINGS, refuse_repeats
from .table_file import TableFile, join_blocks, numbers_in
from .tables import ArrayTable

FEATURES = Schema({"node": NODE_HEADINGS}, is_matrix=True)
NUMBERS = re.compile(r"[-+\u2212($€£]{0,2}\.?\d[\d.,'\s]*(e[-+]?\d+)?[-)%$€£]?")
"""What is meant as a number, in any spelling."""


class Targets(NamedTuple):
    """The columns that are no features, since they would give the labels away."""

    positions: Collection[int]
    """Where the labels are, if they come from the same file."""
    headings: Collection[str]


def read_features(
    path: Path, settings: FeaturesFile, ids: Ids, *, like: FeatureColumns | None, targets: Targets, scratch: Path
) -> Features:
    """Read a file of features. `scratch` is a folder to work in."""
    if path.name.lower().endswith(JSON_ENDINGS):
        features = read_feature_map(path, settings.lists, ids, like)
    else:
        schema = FEATURES.named({"node": None if is_none(settings.node) else settings.node})
        data = open_data(path, settings.array, "features", schema.find_layout)
        if not isinstance(data, TableFile) and (settings.columns or (settings.node and not is_none(settings.node))):
            data = ArrayTable(path, (data.toarray() if is_sparse(data) else data).T)
        if isinstance(data, TableFile):
            features = _read_table(data, settings, ids, like, targets, scratch)
        elif data.dtype.kind in "biuf":
            features = Features(compact(data) if is_sparse(data) else data, path)
            log(f"{path}: a matrix of {features.count:,} rows and {features.width:,} columns")
        else:
            raise InputError(f"holds {data.dtype} values of shape {data.shape}", SAVE_AS_MATRIX, file=path)
    if like and features.width != like.width:
        cause = f"{features.width:,} features, where the model was trained on {like.width:,}"
        raise InputError(cause, "Give the same columns, in the same order.", file=path)
    return _in_order_of_numbers(features)


def _in_order_of_numbers(features: Features) -> Features:
    """Sort the rows if their ids count from 0 or 1, so that they match those of any file without ids."""
    codes = features.ids
    if codes is None or codes.min() not in (0, 1) or codes.max() - codes.min() >= len(codes):
        return features
    order = np.argsort(codes)
    if features.is_sparse:
        return replace(features, matrix=features.matrix[order], ids=codes[order])
    return replace(features, order=order, ids=codes[order])


def _read_table(
    table: TableFile,
    settings: FeaturesFile,
    ids: Ids,
    like: FeatureColumns | None,
    targets: Targets,
    scratch: Path,
) -> Features:
    """Copy a table's numbers to a temporary file, since they need not fit in memory."""
    copies = (at for at, name in enumerate(table.header or ()) if plain_heading(name) in targets.headings)
    taken = {*targets.positions, *copies}
    wanted = settings.columns or (like.names if like and table.header else ())
    columns = [table.position(name, "features.columns") for name in wanted]
    node = _find_node_column(table, settings.node, [*taken, *columns])
    columns = columns or [at for at in table.others([*node, *taken]) if _holds_numbers(table, at)]
    if not columns or set(node) & set(columns):
        raise table.error(
            "no column besides the ids holds numbers", "Name some in `features.columns`, or set `features: none`."
        )
    types = dict.fromkeys(columns, pa.float64()) | {at: id_type(table, at) for at in node}
    columns, count, id_blocks = list(dict.fromkeys(columns)), 0, []
    widths: dict[int, int] = {}
    with TemporaryFile(dir=scratch) as file:
        for block in table.blocks(types):
            parts = [_numbers(table, at, cells, count, widths) for at, cells in zip(columns, block, strict=False)]
            np.concatenate(parts).T.copy().tofile(file)
            id_blocks += block[len(columns) :]
            count += len(block[0])
        file.flush()
        matrix = np.asarray(np.memmap(file, np.float64, "r", shape=(count, sum(widths.values()))))
    codes = ids.encode(join_blocks(id_blocks)) if node else None
    if codes is not None:
        refuse_repeats(ids, codes, table.path, table.place)
    table.log_columns(count, {"node": node, "features": columns})
    return Features(matrix, table.path, codes, [table.names[at] for at in columns] if table.header else [])


def _find_node_column(table: TableFile, name: str | None, taken: Collection[int]) -> list[int]:
    """Without a known heading, the first column holds the ids if they are distinct, and text or whole numbers."""
    if is_none(name):
        return []
    if found := table.find(FEATURES, {"node": name}, "features"):
        return [found["node"]]
    first = table.sample[0]
    has_fractions = any(
        NUMBERS.fullmatch(cell.lower()) and not cell.lstrip("-").isdecimal() for cell in map(plain_cell, first)
    )
    is_ids = table.width > 1 and 0 not in taken and len(set(first)) == len(first) and not has_fractions
    return [0] if is_ids and 0 not in table.list_columns else []


def _holds_numbers(table: TableFile, position: int) -> bool:
    """Tell whether most cells do. The others are then mistakes, which are refused."""
    cells = [cell.lower() for cell in table.sample[position] if cell.lower() not in MISSING]
    if position in table.list_columns:
        cells = [cell.partition("|")[0] for cell in cells]
    return 2 * sum(cell in TRUTH or bool(NUMBERS.fullmatch(cell)) for cell in cells) > len(cells)


def _numbers(table: TableFile, position: int, cells: pa.ChunkedArray, first_row: int, widths: dict[int, int]) -> Array:
    """Return a block of a column as rows of numbers: one, or one for each item if the cells are vectors."""
    name = table.names[position]
    if position in table.list_columns:
        lengths = compute.list_value_length(cells).fill_null(0).to_numpy()
        for row in np.flatnonzero(lengths != widths.setdefault(position, int(lengths[0])))[:1]:
            cause = f"{lengths[row]} values in column {name}, where the first row has {widths[position]}"
            raise table.error(cause, "Give every vector the same length.", first_row + row)
        numbers = as_numbers(compute.list_flatten(cells))[0]
    else:
        numbers, widths[position] = numbers_in(table, position, cells, first_row), 1
    for at in np.flatnonzero(np.isnan(numbers))[:1]:
        remedy = "Fill it in, or name the other columns in `features.columns`."
        raise table.error(f"a number is missing in column {name}", remedy, first_row + at // widths[position])
    return numbers.reshape(len(cells), -1).T

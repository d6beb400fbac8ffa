"""Reading the edges, from a table, an array of pairs or an adjacency matrix."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

from submitter.stage import InputError

from ..arrays import Array, Int32s
from ..data_settings import EdgesFile, is_none
from ..task_helpers import log
from .cells import plain_cell
from .header import Schema
from .ids import Ids, id_type
from .matrices import is_sparse, open_data
from .node_index import NodeIndex
from .splits import read_splits
from .table_file import Column, TableFile, join_blocks, some_of
from .tables import ArrayTable

EDGES = Schema(
    {
        "src": ("src", "source", "from", "srcid", "sourceid", "fromnodeid", "node1", "id1"),
        "dst": ("dst", "target", "to", "dest", "destination", "dstid", "targetid", "tonodeid", "node2", "id2"),
    }
)
LINK_COLUMNS = Schema({"split": ("split",), "label": ("label", "y")})
ONE_EDGE_A_LINE = "Save it with one edge a line, or save the array with numpy.save."


class Edges:
    """The edges as the file lists them. Their ids wait in `spool` until the nodes are numbered, to spare memory."""

    def __init__(self, path: Path, settings: EdgesFile, ids: Ids, spool: IO[bytes], *, for_links: bool) -> None:
        named = {"src": settings.src, "dst": settings.dst}
        data = open_data(path, settings.array, "edges", EDGES.named(named).find_layout)
        self._spool, self._block_count = spool, 0
        self.count = self.loops = 0
        self.table: TableFile
        self.splits: Array | None = None
        self.node_count: int | None = None
        """For an adjacency matrix, its size. Its edges are then between node numbers, whatever the nodes' ids."""
        if not isinstance(data, TableFile) and _is_adjacency(data, path):
            self.table, self.node_count = ArrayTable(path, []), data.shape[0]
            self._add(np.array(data.nonzero(), np.int32))
            log(f"{path}: an adjacency matrix with {self.count:,} edges from row to column")
            return
        self.table = table = data if isinstance(data, TableFile) else ArrayTable(path, _as_columns(data, path))
        extra = LINK_COLUMNS.match(table.header or []) if for_links else {}
        if "label" in extra and set(map(plain_cell, table.sample[extra["label"]])) == {"0", "1"}:
            remedy = "Remove the rows that are no edges. If all are edges, give the column another heading."
            raise table.error(f"a 0 in column {table.names[extra['label']]} may mean that there is no edge", remedy)
        split_name = settings.split or (table.names[extra["split"]] if "split" in extra else None)
        positions = _find_columns(table, {**named, "split": None if is_none(split_name) else split_name})
        ends = [positions["src"], positions["dst"]]
        self._read_ids(table.blocks({end: id_type(table, end) for end in ends}), ids)
        if (split := positions.get("split")) is not None:
            self.splits = read_splits(Column.of(table, table.read({split: pa.string()})[split]), "")
        table.log_columns(self.count, {role: [position] for role, position in positions.items()})

    def _read_ids(self, blocks: Iterator[list[pa.ChunkedArray]], ids: Ids) -> None:
        def add_waiting() -> None:
            self._add(ids.encode(join_blocks([ends[end] for end in (0, 1) for ends in waiting])).reshape(2, -1))
            waiting.clear()

        waiting: list[list[pa.ChunkedArray]] = []
        for block in blocks:
            waiting.append(block)
            # Each call of `encode` goes through all known texts, so it is given at least as many new ones.
            if sum(len(sources) for sources, _ in waiting) >= len(ids.texts):
                add_waiting()
        if waiting:
            add_waiting()

    def _add(self, codes: Int32s) -> None:
        np.save(self._spool, codes)
        self._block_count += 1
        self.count += codes.shape[1]

    def codes(self) -> Iterator[Int32s]:
        """Yield the codes of the ids, in arrays of shape (2, edges)."""
        self._spool.seek(0)
        return (np.load(self._spool, allow_pickle=False) for _ in range(self._block_count))

    def nodes(self, index: NodeIndex) -> Iterator[Int32s]:
        """Yield the node numbers likewise, and count the self-loops."""
        row = self.loops = 0
        for codes in self.codes():
            nodes = codes if self.node_count else index.nodes(codes, self.table, row)
            row += nodes.shape[1]
            self.loops += int(np.count_nonzero(nodes[0] == nodes[1]))
            yield nodes


def _is_adjacency(matrix: Any, path: Path) -> bool:
    rows, columns = matrix.shape
    if is_sparse(matrix) and rows != columns:
        cause = f"a sparse matrix of shape {matrix.shape} is not an adjacency matrix"
        raise InputError(cause, "Save a square matrix, with a row and a column for each node.", file=path)
    return is_sparse(matrix) or bool(rows == columns > 2 and matrix.dtype.kind in "biuf")


def _as_columns(array: Array, path: Path) -> Array:
    rows, columns = array.shape
    if rows == 2 and (columns != 2 or array[0, 1] == array[1, 0]):
        return array
    if rows != 2 and 2 <= columns <= max(rows, 2):
        return array.T
    remedy = "Save an array of shape (2, edges) or (edges, 2) with more than two edges, or a square adjacency matrix."
    raise InputError(f"cannot tell which edges an array of shape {array.shape} holds", remedy, file=path)


def _find_columns(table: TableFile, named: dict[str, str | None]) -> dict[str, int]:
    found, rows = table.find(EDGES, named, "edges"), len(table.sample[0])
    if table.width < 2:
        raise table.error("found only one column", "Give it columns src, dst, separated by commas, tabs or spaces.")
    if "src" not in found and "dst" not in found and table.width > 2:
        if 2 <= rows <= 3 and rows < len(table.others([])):
            raise table.error(
                f"{rows} rows of {table.width:,} values look like edges in two long rows", ONE_EDGE_A_LINE
            )
        if min(rows, table.width) > 3 and not table.header and len({*table.sample[0], *table.sample[1]}) <= 2:
            raise table.error("this looks like an adjacency matrix", ONE_EDGE_A_LINE)
    positions = table.complete(found, ("src", "dst"), table.others(found.values()))
    if positions is None:
        cause = f"cannot tell which of the columns {some_of(table.names)} to read"
        raise table.error(cause, "Name them in `edges.src` and `edges.dst`.")
    return positions

"""Sharded tables of float32 rows under uint64 keys. `server` and `client` spread them over the ranks of a run."""

from .keys import locate
from .local import RowSource, Table, rows_per_piece, write_table
from .shard import Embedding, MissingKey

__all__ = ["Embedding", "MissingKey", "RowSource", "Table", "locate", "rows_per_piece", "write_table"]

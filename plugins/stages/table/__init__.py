"""Sharded tables of float32 rows under uint64 keys. The modules `server` and `client` spread them over ranks."""

from .keys import locate
from .local import RowSource, Table
from .shard import Embedding, MissingKey
from .sparse import SparseRows
from .writing import rows_per_piece, write_table

__all__ = ["Embedding", "MissingKey", "RowSource", "SparseRows", "Table", "locate", "rows_per_piece", "write_table"]

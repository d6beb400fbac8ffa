"""The shards of a table that one process holds, in memory and on disk."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ..arrays import Array, Floats, Int64s, Keys
from ..storage import AnyPath, FolderReader, FolderWriter, reading, stamp_of
from .gather import Gatherer, other_ranks_shard
from .index import build_index
from .keys import as_keys, partition
from .shard import Embedding, MissingKey, Shard, SparseShard
from .sparse import SparseRows, merge_rows
from .writing import KIND, table_writer, write_table

CACHED_VALUES = 1 << 19
"""Rows are passed on in pieces of 2 MB, which are still in the processor's cache when they are sent or written."""
THREAD_VALUES = 1 << 20
"""How many values of a pull one thread copies at a time."""

ResultT = TypeVar("ResultT")


class RowSource(Protocol):
    """Anything that rows can be pulled from: a table in this process, or one on servers."""

    @property
    def width(self) -> int: ...

    def pull(self, keys: ArrayLike) -> Floats:
        """Return one row per key, in the order of `keys`."""


class Table:
    """The shards that one rank owns. Work on a shard is serial; shards run on up to `threads` threads."""

    def __init__(
        self,
        shards: Mapping[int, Shard | SparseShard],
        shard_count: int,
        width: int,
        threads: int = 1,
        embedding: Embedding | None = None,
        *,
        sparse: bool = False,
    ) -> None:
        self.shard_count = shard_count
        self.width = width
        self.embedding = embedding
        self.sparse = sparse
        """Whether the rows are stored as `SparseRows`, so that `pull_sparse` is the cheaper way to get them."""
        self.origin: dict[str, Any] | None = None
        """For loaded features: their `folder` and its `stamp`, by which a client on this host can map them too."""
        self._shards = shards
        self._map = map if threads == 1 else ThreadPoolExecutor(threads).map
        self._gatherer = None
        if embedding is None and not sparse:
            stored = {number: shard.snapshot() for number, shard in shards.items()}
            self._gatherer = Gatherer(
                {n: (each["slots"], each["rows"]) for n, each in stored.items()}, shard_count, width
            )

    def __len__(self) -> int:
        return sum(map(len, self._shards.values()))

    @property
    def facts(self) -> dict[str, Any]:
        """The description of the table, which is the same on all ranks."""
        embedding = self.embedding and asdict(self.embedding)
        return {"shards": self.shard_count, "width": self.width, "embedding": embedding, "sparse": self.sparse}

    @classmethod
    def from_rows(cls, keys: ArrayLike, rows: Array, shards: int = 1, threads: int = 1) -> Table:
        keys = as_keys(keys)
        if rows.ndim != 2 or len(rows) != len(keys):
            raise ValueError(f"{len(keys)} keys need as many rows, not an array of shape {rows.shape}")
        built = {
            number: Shard(build_index(keys[positions]), np.ascontiguousarray(rows[positions], np.float32))
            for number, positions in enumerate(partition(keys, shards))
        }
        return cls(built, shards, rows.shape[1], threads)

    @classmethod
    def of_embeddings(
        cls, embedding: Embedding, width: int, shards: int = 1, *, rank: int = 0, ranks: int = 1, threads: int = 1
    ) -> Table:
        """Create the shards that `rank` owns of an empty, trainable table."""

        def empty_shard() -> Shard:
            rows, state = (np.empty((0, columns), np.float32) for columns in (width, embedding.state_width(width)))
            return Shard(build_index(as_keys([])), rows, embedding, state)

        return cls({number: empty_shard() for number in range(rank, shards, ranks)}, shards, width, threads, embedding)

    @classmethod
    def load(cls, folder: AnyPath, *, rank: int = 0, ranks: int = 1, threads: int = 1) -> Table:
        """Memory-map the shards that `rank` owns. A shard is copied into memory when it first changes."""
        stamp = stamp_of(folder)
        stored = FolderReader(folder, KIND)
        count, width, sparse = stored.facts["shards"], stored.facts["width"], stored.facts.get("sparse", False)
        embedding = Embedding(**stored.facts["embedding"]) if stored.facts.get("embedding") else None

        def shard(n: int) -> Shard | SparseShard:
            slots = stored[f"slots-{n}"]
            if sparse:
                offsets, columns, values = (stored[f"{name}-{n}"] for name in ("offsets", "columns", "values"))
                return SparseShard(slots, SparseRows(offsets, columns, values, width))
            return Shard(slots, stored[f"rows-{n}"], embedding, stored[f"state-{n}"] if embedding else None)

        owned = {n: shard(n) for n in range(rank, count, ranks)}
        with reading(Path(folder)):
            table = cls(owned, count, width, threads, embedding, sparse=sparse)
        if embedding is None and stamp and stamp == stamp_of(folder):
            table.origin = {"folder": str(Path(folder).absolute()), "stamp": stamp}
        return table

    def save(self, folder: AnyPath) -> None:
        if len(self._shards) < self.shard_count:
            raise ValueError("only a table that holds all its shards can be saved")
        self.save_shards(folder).finish(**self.facts)

    def save_shards(self, folder: AnyPath) -> FolderWriter:
        """Write this rank's shards. The folder is complete only once some rank calls the writer's `finish`."""
        writer = table_writer(folder, sparse=self.sparse)
        for number, shard in self._shards.items():
            for name, array in shard.snapshot().items():
                writer.add(f"{name}-{number}", array)
        return writer

    def save_rows(self, folder: AnyPath, keys: ArrayLike) -> None:
        """Save the rows of some distinct keys as a table of features with one shard. It is sparse if this one is."""
        if self.sparse:
            write_table(folder, keys, self.pull_sparse, self.width, sparse=True)
        else:
            write_table(folder, keys, self.pull, self.width, piece_rows=cached_rows(self.width))

    def pull(self, keys: ArrayLike, width: int | None = None) -> Floats:
        """Return one row per key, in order, or only the first `width` columns of each. Raises `MissingKey`."""
        wanted = as_keys(keys)
        pulled = np.empty((len(wanted), self.checked_width(width)), np.float32)
        self.pull_into(pulled, wanted)
        return pulled

    def pull_sparse(self, keys: ArrayLike) -> SparseRows:
        """Return one row per key, in order, in sparse form. Raises `MissingKey`."""
        if not self.sparse:
            return SparseRows.from_dense(self.pull(keys))
        wanted = as_keys(keys)
        selections = self._on_shards(wanted, lambda shard, positions: shard.select(wanted[positions], positions))
        return merge_rows(selections, len(wanted), self.width)

    def pull_into(self, rows: Floats, keys: Keys) -> None:
        if len(rows) != len(keys):  # the kernel checks no bounds
            raise ValueError(f"{len(keys)} keys need as many rows, not {len(rows)}")
        self.checked_width(rows.shape[1])
        if self._gatherer is None:
            self._on_shards(keys, lambda shard, positions: shard.pull(keys[positions], rows, positions))
        elif rows.size <= THREAD_VALUES:
            self._gatherer.pull_into(rows, keys)
        else:
            pieces = -(-rows.size // THREAD_VALUES)
            list(self._map(self._gatherer.pull_into, np.array_split(rows, pieces), np.array_split(keys, pieces)))

    def preload(self, keys: ArrayLike) -> None:
        """Make the rows of these keys ready in memory, for later pulls."""
        wanted = as_keys(keys)
        self._on_shards(wanted, lambda shard, positions: shard.preload(wanted[positions]))

    def push(self, keys: ArrayLike, gradients: ArrayLike) -> None:
        """Apply one step of the optimiser to the rows of these keys."""
        if self.embedding is None:
            raise ValueError("a table of features takes no gradients")
        changed = as_keys(keys)
        rows = as_gradients(gradients, len(changed), self.width)
        self._on_shards(changed, lambda shard, positions: shard.push(changed[positions], rows[positions]))

    def checked_width(self, width: int | None) -> int:
        """Return `width` if the rows have that many columns. None means all of them."""
        if width is not None and not 0 <= width <= self.width:
            raise ValueError(f"the rows have {self.width} columns, so their width cannot be {width}")
        return self.width if width is None else width

    def _on_shards(self, keys: Keys, work: Callable[[Any, Int64s], ResultT]) -> list[ResultT]:
        shares = {number: share for number, share in enumerate(partition(keys, self.shard_count)) if len(share)}
        for number in shares.keys() - self._shards.keys():
            raise MissingKey(int(keys[shares[number][0]]), other_ranks_shard(number))
        return list(self._map(work, [self._shards[number] for number in shares], shares.values()))


def cached_rows(width: int) -> int:
    return max(1, CACHED_VALUES // max(1, width))


def as_gradients(gradients: ArrayLike, count: int, width: int) -> Floats:
    """Check the shape and values of gradients, and convert them to float32."""
    rows = np.ascontiguousarray(gradients, np.float32)
    if rows.shape != (count, width):
        raise ValueError(f"{count} keys need gradients of shape {(count, width)}, not {rows.shape}")
    if not np.isfinite(rows).all():
        raise ValueError("a gradient is not finite: training has diverged, so lower the learning rate")
    return rows

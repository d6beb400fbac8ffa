"""One rank's answers to table requests, whether they come from its own process or over the network."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Floats, Keys
from ..transport import Message
from .keys import as_keys
from .local import Table, cached_rows
from .shared_memory import ADDRESS_KEY, ROW_COUNT_KEY, BufferCache
from .sparse import SPARSE_PIECE_ROWS


class TableOwner:
    """Holds one rank's shards of some tables. Any number of threads may use it."""

    def __init__(self, tables: Mapping[str, Table], clients: int = 1) -> None:
        """`clients` is the number of clients that must send their keys before a pass is complete."""
        self._tables = tables
        self._clients = clients
        self._passes = PassTracker(clients)
        self._buffers = BufferCache()

    def answer(self, request: Message) -> Iterator[Message]:
        """Yield the parts of the reply. Raises `MissingKey`, or `ValueError` for a request that is refused."""
        header, arrays = request.header, request.arrays
        match header:
            case {"op": "describe"}:
                tables = {name: table.facts for name, table in self._tables.items()}
                yield Message({"tables": tables, "clients": self._clients})
            case {"op": "origin", "table": str(name)}:
                yield Message({"origin": self._table(name).origin})
            case {"op": "pull", "table": str(name)} if "keys" in arrays:
                table = self._table(name)
                buffer = self._buffers.open(header.get(ADDRESS_KEY))
                yield from _pieces(table, as_keys(arrays["keys"]), table.width, buffer)
            case {"op": "pull_sparse", "table": str(name)} if "keys" in arrays:
                yield from _sparse_pieces(self._table(name), as_keys(arrays["keys"]))
            case {"op": "push", "table": str(name)} if arrays.keys() == {"keys", "gradients"}:
                self._table(name).push(arrays["keys"], arrays["gradients"])
            case {"op": "pass_pull", "table": str(name), "client": int(client)} if "keys" in arrays:
                self._passes.report(self._pass(header), client, as_keys(arrays["keys"]), self._table(name).preload)
            case {"op": "await_pass", "timeout_s": int(timeout_s) | float(timeout_s)}:
                self._passes.wait(self._pass(header), timeout_s)
            case {"op": "take", "table": str(name), "width": int(width)}:
                keys = self._passes.take(self._pass(header))
                yield Message({}, {"keys": keys})
                yield from _pieces(self._table(name), keys, width)
            case {"op": "save", "table": str(name), "folder": str(folder)}:
                self._table(name).save_shards(folder)
            case _:
                raise ValueError("that is not a request for a table")

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            raise ValueError(f"there is no table {name!r}, only {', '.join(self._tables)}")
        return self._tables[name]

    def _pass(self, header: Mapping[str, Any]) -> PassName:
        match header:
            case {"table": str(name), "pass": int(number), "width": int(width)}:
                return PassName(name, number, self._table(name).checked_width(width))
        raise ValueError("a pass is named by its table, number and width")


def _pieces(table: Table, keys: Keys, width: int, buffer: Floats | None = None) -> Iterator[Message]:
    """Yield the rows of `keys` in pieces, so that one travels while the next is gathered.

    With a `buffer`, write them there and yield only their place in it.
    """
    step = cached_rows(width)
    for start in range(0, len(keys), step):
        piece = keys[start : start + step]
        if buffer is None:
            yield Message({"start": start}, {"rows": table.pull(piece, width)})
        else:
            table.pull_into(buffer[start * width :][: len(piece) * width].reshape(len(piece), width), piece)
            yield Message({"start": start, ROW_COUNT_KEY: len(piece)})


def _sparse_pieces(table: Table, keys: Keys) -> Iterator[Message]:
    for start in range(0, len(keys), SPARSE_PIECE_ROWS):
        rows = table.pull_sparse(keys[start : start + SPARSE_PIECE_ROWS])
        yield Message({"start": start}, {"offsets": rows.offsets, "columns": rows.columns, "values": rows.values})


class PassName(NamedTuple):
    """Identifies a pass."""

    table: str
    number: int
    width: int

    def __str__(self) -> str:
        return f"pass {self.number} of table {self.table!r} at width {self.width}"


class PassTracker:
    """Collects the keys that the clients need for each pass.

    Any number of passes may be open at once. Every client reports once for each pass, even if it needs no keys.
    """

    def __init__(self, clients: int) -> None:
        self._clients = range(clients)
        self._reports: defaultdict[PassName, dict[int, Keys | Exception]] = defaultdict(dict)
        self._taken: set[PassName] = set()
        self._changed = threading.Condition()

    def report(self, name: PassName, client: int, keys: Keys, load: Callable[[Keys], None]) -> None:
        """Load a client's keys, and then record them. If loading fails, the whole pass fails."""
        if client not in self._clients:
            raise ValueError(f"there is no client {client}: the table was set up for {len(self._clients)}")
        try:
            load(keys)
        except Exception as error:
            self._record(name, client, error)
            raise
        self._record(name, client, keys.copy())

    def wait(self, name: PassName, timeout_s: float) -> None:
        """Wait until every client has reported. Return at once if the pass has already been taken."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._missing_clients(name), timeout_s):
                late = ", ".join(f"client {client}" for client in self._missing_clients(name))
                raise ValueError(f"{name} has no keys from {late} after {timeout_s:g} s")

    def take(self, name: PassName) -> Keys:
        """Return the sorted, distinct keys of a complete pass. Each pass can be taken only once."""
        with self._changed:
            self._refuse_if_taken(name)
            self.wait(name, 0)
            reports = self._reports.pop(name)
            self._taken.add(name)
        return np.unique(np.concatenate([keys for keys in reports.values() if isinstance(keys, np.ndarray)]))

    def _missing_clients(self, name: PassName) -> list[int]:
        reports = self._reports.get(name, {})
        for client, report in reports.items():
            if isinstance(report, Exception):
                raise ValueError(f"{name} failed to load for client {client}: {report}")
        return [] if name in self._taken else [client for client in self._clients if client not in reports]

    def _record(self, name: PassName, client: int, report: Keys | Exception) -> None:
        with self._changed:
            self._refuse_if_taken(name)
            if client in self._reports[name]:
                raise ValueError(f"client {client} has already sent its keys for {name}")
            self._reports[name][client] = report
            self._changed.notify_all()

    def _refuse_if_taken(self, name: PassName) -> None:
        if name in self._taken:
            raise ValueError(f"{name} has already been taken")

"""One rank's answers to table requests, the same for a caller in its process and one on the network."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..arrays import Floats, Keys
from ..transport import Message
from .hatch import Hatches
from .keys import as_keys
from .local import Table
from .passes import PassLedger, PassName

PIECE_VALUES = 1 << 20
"""Rows go out in pieces of 4 MB, so that one travels while the next is gathered."""


class TableOwner:
    """Holds one rank's shards of some tables. Any number of threads may use it."""

    def __init__(self, tables: Mapping[str, Table], clients: int = 1) -> None:
        """A pass is complete once each of `clients` has sent its keys."""
        self._tables = tables
        self._clients = clients
        self._passes = PassLedger(clients)
        self._hatches = Hatches()

    def answer(self, request: Message) -> Iterator[Message]:
        """The parts of the reply. Raises `MissingKey`, or `ValueError` for a request that it refuses."""
        header, arrays = request.header, request.arrays
        match header:
            case {"op": "describe"}:
                tables = {name: table.facts for name, table in self._tables.items()}
                yield Message({"tables": tables, "clients": self._clients})
            case {"op": "pull", "table": str(name)} if "keys" in arrays:
                table = self._table(name)
                hatch = self._hatches.reach(header.get("hatch"))
                yield from _pieces(table, as_keys(arrays["keys"]), table.width, hatch)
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
                self._table(name).save_shards(Path(folder))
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


def _pieces(table: Table, keys: Keys, width: int, hatch: Floats | None = None) -> Iterator[Message]:
    step = max(1, PIECE_VALUES // max(1, width))
    for start in range(0, len(keys), step):
        piece = keys[start : start + step]
        if hatch is None:
            yield Message({"start": start}, {"rows": table.pull(piece, width)})
        else:
            table.pull_into(hatch[start * width :][: len(piece) * width].reshape(len(piece), width), piece)
            yield Message({"start": start, "in_hatch": len(piece)})

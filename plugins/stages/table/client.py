"""The client for tables whose shards are spread over the ranks of a run.

An owner is the rank that holds a shard. A pass is a stretch of training whose keys the clients announce in advance, so
that the owners can load those rows while the previous pass trains.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from submitter import SubmitError
from submitter.stage import InputError, Meeting

from ..arrays import Floats, Int64s, Keys
from ..storage import AnyPath, stamp_of
from ..task_helpers import SERVER
from ..transport import TIMEOUT_S, Client, Closing, Message, RemoteError
from .keys import as_keys, partition
from .local import Table, as_gradients
from .owner import TableOwner
from .shard import MissingKey, copy_rows
from .shared_memory import ADDRESS_KEY, ROW_COUNT_KEY, SharedBuffer
from .sparse import Selection, SparseRows, checked_sparse, merge_rows
from .writing import table_writer

REPLY_MARGIN_S = 5
"""The client waits this much longer than an owner, because the owner's timeout message says who is late."""
MAX_PULLED_VALUES = 1 << 23
"""Larger pulls are split. That keeps a shared buffer, and the replies that an owner queues, within 32 MB."""
MIN_SHARED_VALUES = 1 << 16
"""Smaller pulls always use the network."""


class TableError(SubmitError):
    """A request was refused. The connections are still good."""


class TableClient(Closing):
    """A connection to every rank of the `server` role. Only one thread may use it at a time.

    `client` is this client's number in `pass_pull` and `take`. `local` holds the owners in this process by rank, which
    are called without the network. If `meeting` is None, there are no other owners. A process may have several clients.
    """

    def __init__(
        self,
        meeting: Meeting | None,
        client: int = 0,
        *,
        local: Mapping[int, TableOwner] | None = None,
        timeout_s: float = TIMEOUT_S,
    ) -> None:
        self._client, self._timeout_s = client, timeout_s
        self._local = local or {}
        self._remote: dict[int, Client] = {}
        self._buffers: dict[int, SharedBuffer] = {}
        self._network_only: set[int] = set()
        """The owners with which no memory can be shared."""
        self._mapped: dict[str, Table | None] = {}
        self._ranks = range(meeting.roles[SERVER] if meeting else len(self._local))
        try:
            for rank in self._ranks:
                if meeting and rank not in self._local:
                    self._remote[rank] = Client(meeting, f"{SERVER}.{rank}", timeout_s=timeout_s)
            first, *others = (part.header for _, part in self._broadcast(self._ranks, {"op": "describe"}))
            if any(other != first for other in others):
                raise TableError("the servers differ in their tables, or in their number of clients")
        except BaseException:
            self.close()
            raise
        self._tables: dict[str, dict[str, Any]] = first["tables"]
        self._clients: int = first["clients"]

    def table(self, name: str) -> ServedTable:
        """Return one table as a `RowSource`."""
        facts = self._facts(name)
        return ServedTable(self, name, facts["width"], facts["sparse"])

    def pull(self, table: str, keys: ArrayLike) -> Floats:
        """Return one row per key, in order. A table of features raises `MissingKey` for an unknown key."""
        if (mapped := self._mapped_table(table)) is not None:
            return mapped.pull(keys)
        if self._facts(table)["sparse"]:
            return self.pull_sparse(table, keys).dense()
        wanted = as_keys(keys)
        pulled = np.empty((len(wanted), self._facts(table)["width"]), np.float32)
        step = max(1, MAX_PULLED_VALUES // max(1, pulled.shape[1]))
        try:
            for start in range(0, len(wanted), step):
                self._pull_into(pulled[start : start + step], table, wanted[start : start + step])
        except BaseException:
            # An owner may still be writing to these buffers, so the next pull must use new ones.
            self._close_buffers()
            raise
        return pulled

    def pull_sparse(self, table: str, keys: ArrayLike) -> SparseRows:
        """Return one row per key, in order, in sparse form."""
        if (mapped := self._mapped_table(table)) is not None:
            return mapped.pull_sparse(keys)
        wanted, width = as_keys(keys), self._facts(table)["width"]
        shares = {rank: share for rank, share in self._split(table, wanted).items() if len(share)}
        header = {"op": "pull_sparse", "table": table}
        selections = []
        for rank, part in self._request({rank: Message(header, {"keys": wanted[shares[rank]]}) for rank in shares}):
            rows = SparseRows(**part.arrays, width=width)
            positions = shares[rank][part.header["start"] :][: len(rows)]
            selections.append(Selection(checked_sparse(rows, len(positions), width), np.arange(len(rows)), positions))
        return merge_rows(selections, len(wanted), width)

    def _mapped_table(self, name: str) -> Table | None:
        """Return the table itself, if all owners are on this host and serve the same stored features.

        The pages of its files are in this host's memory anyway, and reading them saves the owners' work and a copy.
        """
        if name not in self._mapped:
            self._facts(name)
            answers = self._broadcast(self._ranks, {"op": "origin", "table": name})
            self._mapped[name] = _map_table([part.header["origin"] for _, part in answers])
        if self._mapped[name] is not None:
            for connection in self._remote.values():
                connection.check()  # a dead owner gives the same error wherever it ran
        return self._mapped[name]

    def _pull_into(self, pulled: Floats, table: str, keys: Keys) -> None:
        # The rows of a single owner are in the caller's order, so the network can deliver them to their place.
        is_whole = len(self._ranks) == 1
        shares = {} if is_whole else {rank: share for rank, share in self._split(table, keys).items() if len(share)}
        asked = {0: keys} if is_whole else {rank: keys[share] for rank, share in shares.items()}
        header, width = {"op": "pull", "table": table}, pulled.shape[1]
        requests = {
            rank: Message(header | self._offer_buffer(rank, len(owned) * width), {"keys": owned})
            for rank, owned in asked.items()
        }
        for rank, part in self._request(requests, into=pulled if is_whole else None):
            start, rows = part.header["start"], part.arrays.get("rows")
            if rows is None:
                count = part.header[ROW_COUNT_KEY]
                rows = self._buffers[rank].values[start * width :][: count * width].reshape(-1, width)
            elif ADDRESS_KEY in requests[rank].header and rank not in self._network_only:
                self._network_only.add(rank)
                self._buffers.pop(rank).close()
            if rows.shape != (len(asked[rank][start:][: len(rows)]), width):  # the kernel checks no bounds
                raise TableError(f"{SERVER}.{rank} sent rows that were not asked for")
            if is_whole:  # NumPy skips the copy of rows that are already there
                pulled[start : start + len(rows)] = rows
            else:
                copy_rows(rows, np.arange(len(rows)), pulled, shares[rank][start:][: len(rows)])

    def _offer_buffer(self, rank: int, values: int) -> dict[str, Any]:
        """Return the header field that offers an owner a shared buffer, or nothing if the network is to be used."""
        if values < MIN_SHARED_VALUES or rank in self._local or rank in self._network_only:
            return {}
        if rank in self._buffers and len(self._buffers[rank].values) < values:
            self._buffers.pop(rank).close()
        try:
            if rank not in self._buffers:
                self._buffers[rank] = SharedBuffer(1 << (values - 1).bit_length())
        except OSError:
            self._network_only.add(rank)
            return {}
        return {ADDRESS_KEY: self._buffers[rank].address}

    def _close_buffers(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].close()

    def push(self, table: str, keys: ArrayLike, gradients: ArrayLike) -> None:
        """Send gradients for these keys, and wait until every owner has applied its part."""
        changed = as_keys(keys)
        rows = as_gradients(gradients, len(changed), self._facts(table)["width"])
        self._request_and_wait(
            {
                rank: Message({"op": "push", "table": table}, {"keys": changed[share], "gradients": rows[share]})
                for rank, share in self._split(table, changed).items()
                if len(share)
            }
        )

    def pass_pull(self, table: str, number: int, width: int, keys: ArrayLike) -> None:
        """Tell every owner which of its keys this client needs in a pass. Returns once they are loaded."""
        needed = np.unique(as_keys(keys))
        header = {"op": "pass_pull", "client": self._client, **_pass_fields(table, number, width)}
        shares = self._split(table, needed)
        self._request_and_wait({rank: Message(header, {"keys": needed[share]}) for rank, share in shares.items()})

    def take(self, table: str, number: int, width: int) -> tuple[Keys, Floats]:
        """Wait until every owner has loaded every client's keys, and take this client's share of the pass, once.

        Client `c` gets the distinct keys of the owners `r` with `r % clients == c`, and the first `width`
        columns of their rows as they are now. So a client that is also an owner gets its own.
        """
        fields = _pass_fields(table, number, width)
        # Nothing is handed over until all is there, so a take that timed out can be repeated.
        waiting = Message({"op": "await_pass", "timeout_s": self._timeout_s, **fields})
        self._request_and_wait(dict.fromkeys(self._ranks, waiting), self._timeout_s + REPLY_MARGIN_S)
        owners = self._ranks[self._client :: self._clients]
        parts = [part.arrays for _, part in self._broadcast(owners, {"op": "take", **fields})]
        keys = [as_keys([]), *(part["keys"] for part in parts if "keys" in part)]
        rows = [np.empty((0, width), np.float32), *(part["rows"] for part in parts if "rows" in part)]
        return np.concatenate(keys), np.concatenate(rows)

    def save(self, table: str, folder: AnyPath) -> None:
        """Have all owners write their shards to a shared folder. `Table.load` reads it with any number of ranks."""
        facts = self._facts(table)
        writer = table_writer(folder, sparse=facts["sparse"])
        self._request_and_wait(
            dict.fromkeys(self._ranks, Message({"op": "save", "table": table, "folder": str(Path(folder).absolute())}))
        )
        writer.finish(**facts)

    def stop_servers(self) -> None:
        self._request_and_wait(dict.fromkeys(self._remote, Message({"op": "stop"})))

    def close(self) -> None:
        self._close_buffers()
        self._mapped.clear()
        for connection in self._remote.values():
            connection.close()

    def _facts(self, table: str) -> dict[str, Any]:
        if table not in self._tables:
            raise TableError(f"there is no table {table!r}, only {', '.join(self._tables)}")
        return self._tables[table]

    def _split(self, table: str, keys: Keys) -> dict[int, Int64s]:
        return dict(enumerate(partition(keys, self._facts(table)["shards"], len(self._ranks))))

    def _request_and_wait(self, requests: Mapping[int, Message], timeout_s: float | None = None) -> None:
        list(self._request(requests, timeout_s))

    def _broadcast(self, ranks: Iterable[int], header: dict[str, Any]) -> Iterator[tuple[int, Message]]:
        return self._request(dict.fromkeys(ranks, Message(header)))

    def _request(
        self, requests: Mapping[int, Message], timeout_s: float | None = None, into: Floats | None = None
    ) -> Iterator[tuple[int, Message]]:
        """Send each rank its request, and yield the parts of the replies. Remote owners work in parallel."""
        replies = {rank: self._local[rank].answer(requests[rank]) for rank in requests if rank in self._local}
        for rank, request in requests.items():
            if rank in self._remote:
                replies[rank] = self._remote[rank].request(request.header, request.arrays, into=into).parts(timeout_s)
        for rank, parts in replies.items():
            try:
                for part in parts:
                    if "missing_key" in part.header:
                        raise MissingKey(part.header["missing_key"], part.header["detail"])
                    if part.header or part.arrays:
                        yield rank, part
            except (RemoteError, ValueError) as error:
                raise TableError(str(error)) from error


@dataclass(frozen=True)
class ServedTable:
    """One table of a `TableClient`, as a `RowSource`."""

    client: TableClient
    name: str
    width: int
    sparse: bool = False

    def pull(self, keys: ArrayLike) -> Floats:
        return self.client.pull(self.name, keys)

    def pull_sparse(self, keys: ArrayLike) -> SparseRows:
        return self.client.pull_sparse(self.name, keys)


def _map_table(origins: list[dict[str, Any] | None]) -> Table | None:
    """Load the table with these `Table.origin`s, unless they differ or this process sees something else there."""
    first = origins[0]
    if first and all(origin == first for origin in origins) and stamp_of(first["folder"]) == first["stamp"]:
        with suppress(InputError):
            table = Table.load(first["folder"])
            return table if table.origin == first else None
    return None


def _pass_fields(table: str, number: int, width: int) -> dict[str, Any]:
    return {"table": table, "pass": operator.index(number), "width": operator.index(width)}

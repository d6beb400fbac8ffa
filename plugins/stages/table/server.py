"""Serving one rank's shards of some tables to the other roles of a run."""

from __future__ import annotations

import signal
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from submitter.stage import Meeting

from ..task_helpers import SERVER, log
from ..transport import Message, Request, Server
from .local import Table
from .owner import TableOwner
from .shard import MissingKey


def serve_tables(
    meeting: Meeting, tables: Mapping[str, Table], rank: int, *, clients: int = 1, port: int = 0, threads: int = 1
) -> None:
    """Serve until SIGTERM or `TableClient.stop_servers`.

    `tables` holds this rank's shards, as from `Table.load(folder, rank=rank, ranks=ranks)`.
    `clients` is the number of clients that call `pass_pull` for each pass.
    """
    server = TableServer(meeting, TableOwner(tables, clients), rank, port=port, threads=threads)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: server.stop())
    contents = ", ".join(f"{name} ({len(table):,} rows)" for name, table in tables.items())
    log(f"serving {contents} on {server.address}")
    server.run()


class TableServer:
    """Serves one owner's tables. It listens once created, and `run` answers up to `threads` requests at a time."""

    def __init__(self, meeting: Meeting, owner: TableOwner, rank: int, *, port: int = 0, threads: int = 1) -> None:
        self._owner = owner
        self._threads = threads
        self._stopping = threading.RLock()  # re-entrant, for a signal handler
        self._server = Server(meeting, f"{SERVER}.{rank}", port=port)
        self.address = f"{self._server.ip}:{self._server.port}"

    def run(self) -> None:
        with self._server, ThreadPoolExecutor(self._threads) as foreground, ThreadPoolExecutor(1) as background:
            for request in self._server:
                match request.header.get("op"):
                    case "stop":
                        request.reply()
                        self.stop()
                    case "await_pass":  # this only waits, and must not block loading or the exit
                        threading.Thread(target=self._answer, args=(request,), daemon=True).start()
                    case "pass_pull" | "save":
                        background.submit(self._answer, request)
                    case _ if self._threads == 1:  # saves the hop to another thread
                        self._answer(request)
                    case _:
                        foreground.submit(self._answer, request)
            self.stop()  # lets a `stop` in another thread finish before the server is closed

    def stop(self) -> None:
        """Stop serving, from any thread or a signal handler. Answers that were begun are finished."""
        with self._stopping:
            self._server.stop()

    def _answer(self, request: Request) -> None:
        try:
            for part in self._owner.answer(Message(request.header, request.arrays)):
                if not request.reply(part.header, part.arrays, more=True):
                    return
            request.reply()
        except MissingKey as error:
            request.reply({"missing_key": error.key, "detail": error.detail})
        except Exception as error:  # report it to this client, and keep serving the others
            request.fail(str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}")

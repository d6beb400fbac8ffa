"""pull.py WHO ROWS KEYS: the seconds that random rows take to arrive in one array.

A contender is a context that gives a function from keys to rows.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
from rounds import WIDTH, other_process, require, serve_rounds

PULLS_PER_ROUND, CHECKED_AT_A_TIME = 5, 2000
RPC_PIECE, REDIS_PIECE = 16_384, 1000
OVER_TCP = {"_transports": ["uv"], "_channels": ["basic"]}


def rows_of(keys: np.ndarray) -> np.ndarray:
    return keys.astype(np.float32)[:, None] + np.arange(WIDTH, dtype=np.float32)


def serve_table(meeting, stored: Path) -> None:
    from submitter_plugins.stages.table import Table
    from submitter_plugins.stages.table.server import serve_tables

    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    serve_tables(meeting, {"rows": Table.load(stored)}, 0)


@contextmanager
def table(folder: Path, count: int, over_tcp: bool = False, scattered: bool = False, mapped: bool = True):
    """A stored table, served as in training. Its keys are node numbers, unless they are `scattered`."""
    from submitter.stage import Meeting
    from submitter_plugins.stages.table import client as clients
    from submitter_plugins.stages.table import write_table
    from submitter_plugins.stages.table.client import TableClient

    if over_tcp:
        clients.MIN_SHARED_VALUES = sys.maxsize
    if over_tcp or not mapped:
        clients.stamp_of = lambda _: None  # as if the server's files were on another host
    shift = 40 if scattered else 0
    write_table(folder / "table", np.arange(count) << shift, lambda keys: rows_of(keys >> shift), WIDTH, shards=4)
    meeting = Meeting.create(folder / "meeting", {"server": 1})
    with other_process(serve_table, meeting, folder / "table"), TableClient(meeting) as client:
        yield (lambda keys: client.pull("rows", keys << shift)) if scattered else partial(client.pull, "rows")


@cache
def tensor_of_rows(count: int):
    import torch

    return torch.from_numpy(rows_of(np.arange(count)))


def select_rows(count: int, keys):
    return tensor_of_rows(count).index_select(0, keys)


def unpace_sockets() -> None:
    """Give this process's sockets the congestion control that ours choose."""
    from submitter_plugins.stages.transport.connection import avoid_pacing

    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            opened = socket.socket(fileno=descriptor)
            avoid_pacing(opened)
            opened.detach()


def join_rpc(rank: int, folder: Path, carriers: dict[str, list[str]]) -> None:
    from torch.distributed import rpc

    warnings.simplefilter("ignore")  # it warns of its own use of a deprecated class
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=2, init_method=f"file://{folder}/store", **carriers)
    rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
    unpace_sockets()
    if rank:
        rpc.shutdown()  # serves until the other rank leaves too


@contextmanager
def with_rpc(folder: Path, count: int, in_pieces: bool, **carriers: list[str]):
    """Its keys are row numbers, so it needs no index. Pieces overlap as ours do, but must be joined."""
    import torch
    from torch.distributed import rpc

    def pull_at_once(keys: np.ndarray) -> np.ndarray:
        return rpc.rpc_sync("1", select_rows, (count, torch.from_numpy(keys))).numpy()

    def pull_in_pieces(keys: np.ndarray) -> np.ndarray:
        pieces = torch.from_numpy(keys).split(RPC_PIECE)
        replies = [rpc.rpc_async("1", select_rows, (count, piece)) for piece in pieces]
        pulled = np.empty((len(keys), WIDTH), np.float32)
        for start, reply in zip(range(0, len(keys), RPC_PIECE), replies, strict=True):
            pulled[start : start + RPC_PIECE] = reply.wait().numpy()
        return pulled

    with other_process(join_rpc, 1, folder, carriers):
        join_rpc(0, folder, carriers)
        rpc.rpc_sync("1", select_rows, (count, torch.tensor([0])))
        rpc.rpc_sync("1", unpace_sockets)
        unpace_sockets()
        yield pull_in_pieces if in_pieces else pull_at_once
        rpc.shutdown()


@contextmanager
def redis_mget(folder: Path, count: int):
    """Pipelined, over a Unix socket, with the hiredis parser."""
    import redis

    def in_pieces(keys: np.ndarray):
        return np.split(keys, range(REDIS_PIECE, len(keys), REDIS_PIECE))

    def names(keys: np.ndarray) -> list[bytes]:
        return keys.view("V8").tolist()

    def pull(keys: np.ndarray) -> np.ndarray:
        pipeline = client.pipeline(transaction=False)
        for piece in in_pieces(keys):
            pipeline.execute_command("MGET", *names(piece))
        return np.frombuffer(b"".join(map(b"".join, pipeline.execute())), np.float32).reshape(-1, WIDTH)

    options = ["--port", "0", "--unixsocket", folder / "socket", "--save", ""]
    program = Path(sys.executable).with_name("redis-server")
    with subprocess.Popen([program, *options], cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            client = redis.Redis(unix_socket_path=str(folder / "socket"))
            while server.poll() is None:
                with suppress(redis.ConnectionError):
                    if client.ping():
                        break
            for keys in in_pieces(np.arange(count)):
                client.mset(dict(zip(names(keys), map(np.ndarray.tobytes, rows_of(keys)), strict=True)))
            yield pull
        finally:
            server.kill()


@contextmanager
def take(_folder: Path, count: int):
    yield partial(rows_of(np.arange(count)).take, axis=0)


CONTENDERS = {
    "table": table,
    "table_over_tcp": partial(table, over_tcp=True),
    "table_through_buffer": partial(table, mapped=False),
    "scattered_keys": partial(table, scattered=True),
    "scattered_keys_over_tcp": partial(table, over_tcp=True, scattered=True),
    "rpc": partial(with_rpc, in_pieces=False, **OVER_TCP),
    "rpc_in_pieces": partial(with_rpc, in_pieces=True, **OVER_TCP),
    "rpc_shared_memory": partial(with_rpc, in_pieces=True),
    "redis_mget": redis_mget,
    "take": take,
}


def main(who: str, row_count: int, key_count: int) -> None:
    random = np.random.default_rng(0)

    def time_pull() -> float:
        keys = random.integers(row_count, size=key_count)
        began = time.perf_counter()
        rows = pull(keys)
        seconds = time.perf_counter() - began
        require(len(rows) == key_count, "rows are missing")
        for start in range(0, key_count, CHECKED_AT_A_TIME):
            share = slice(start, start + CHECKED_AT_A_TIME)
            require(np.array_equal(rows[share], rows_of(keys[share])), "the rows differ")
        return seconds

    with tempfile.TemporaryDirectory() as folder, CONTENDERS[who](Path(folder), row_count) as pull:
        serve_rounds(lambda: statistics.median(time_pull() for _ in range(PULLS_PER_ROUND)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))

"""Measures pulling from a table server in another process: `python tests/stages/benchmark_table.py`."""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from submitter.stage import Meeting
from submitter_plugins.stages.table import Table
from submitter_plugins.stages.table_client import TableClient
from submitter_plugins.stages.table_server import serve_tables

ROWS, WIDTH, PULLED, RUNS = 1_000_000, 64, 100_000, 31


def serve(meeting):
    table = Table.from_rows(np.arange(ROWS), np.ones((ROWS, WIDTH), np.float32), shards=4)
    serve_tables(meeting, {"rows": table}, 0)


def measure(client, server):
    def cpu_seconds():
        return time.process_time() + sum(psutil.Process(server.pid).cpu_times()[:2])

    rates, cpu_before = [], cpu_seconds()
    for keys in np.random.default_rng(0).integers(ROWS, size=(RUNS, PULLED), dtype=np.uint64):
        start = time.perf_counter()
        client.pull("rows", keys)
        rates.append(PULLED / (time.perf_counter() - start) / 1e6)
    print(f"million keys a second: median {np.median(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})")
    print(f"per CPU second of both processes: {RUNS * PULLED / (cpu_seconds() - cpu_before) / 1e6:.1f}")
    print(f"load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        meeting = Meeting.create(Path(folder) / "meeting", {"server": 1})
        server = multiprocessing.Process(target=serve, args=(meeting,), daemon=True)
        server.start()
        with TableClient(meeting) as client:
            measure(client, server)
            client.stop_servers()
        server.join()

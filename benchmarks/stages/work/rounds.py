"""What the scripts here share. They run in their peers' environments, so each imports its library where it uses it."""

import json
import multiprocessing
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

WIDTH, CLASSES, BATCH_SIZE = 64, 10, 1000

signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that a stopped contender ends its server


def require(is_right: object, complaint: str) -> None:
    if not is_right:
        raise RuntimeError(f"wrong result: {complaint}")


def report(seconds: float) -> None:
    # Unlike `ru_maxrss`, this starts afresh in a new program.
    peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps({"seconds": seconds, "peak_mb": peak_kb / 1024}), flush=True)


def serve_rounds(do_round: Callable[[], float]) -> None:
    """Warms up, and then answers each line of input with a round's seconds."""
    do_round()
    for _ in sys.stdin:
        report(do_round())


@contextmanager
def other_process(target: Callable[..., None], *arguments: object) -> Iterator[None]:
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def graph_array(folder: Path, name: str) -> np.ndarray:
    """Peers get the very graph that `prepare` stored, in memory."""
    return np.load(folder / "prepared/graph" / f"{name}.npy")

"""python -m benchmarks [GROUP]... [--only TEXT] [--rounds N]: prints Markdown tables."""

import argparse
import os
import platform
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from .measuring import Comparison, Figure, Growth

GROUPS = (
    "local",
    "planning",
    "sheet",
    "functions",
    "results",
    "growth",
    "starting",
    "first_paint",
    "logs",
    "graph_layout",
    "estimate",
    "file_calls",
    "slurm",
    "bundles",
    "stages",
    "accuracy",
)
"""The modules that measure. Each has `measurements(scratch)`, which yields objects such as Comparison and Figure."""
ON_REQUEST = ("large_graph",)
"""The groups that run only if they are named."""


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{len(os.sched_getaffinity(0))} cores of {model}, {memory_gb:.0f} GB, Python {platform.python_version()}"


def main() -> None:
    known = ", ".join(GROUPS + ON_REQUEST)
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {known}; default: all but the last")
    parser.add_argument("--only", default="", metavar="TEXT", help="measure only the rows whose name contains TEXT")
    parser.add_argument("--rounds", type=int, metavar="N", help="run N rounds instead of each row's own number")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS + ON_REQUEST):
        parser.error(f"unknown group {min(unknown)!r}; choose from {known}")
    tables: dict[tuple[str, ...], list[list[str]]] = {kind.HEADINGS: [] for kind in (Comparison, Growth, Figure)}
    try:
        for group in arguments.groups or GROUPS:
            with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
                for measurement in import_module(f".{group}", __package__).measurements(Path(scratch)):
                    for row in measurement.rows(arguments.rounds) if arguments.only in measurement[0] else ():
                        print(*filter(None, row), sep=" | ", file=sys.stderr)
                        tables.setdefault(measurement.HEADINGS, []).append(row)
    finally:
        print(f"\n{hardware()}")
        for headings, rows in tables.items():
            lines = [headings, ["---"] * len(headings), *rows] if rows else []
            print("".join(f"\n| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    main()

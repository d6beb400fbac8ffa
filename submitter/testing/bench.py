"""Helpers that run pipelines in a test, and wait for conditions instead of sleeping."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pytest

from ..api.pipeline import Pipeline
from ..api.run import Run
from ..store.status import Status

T = TypeVar("T")
TRACE = "echo $SUBMIT_NODE.$SUBMIT_CHUNK >> trace"


def eventually(
    condition: Callable[[], T], what: str = "a condition", timeout_s: float = 180, pause_s: float = 0.05
) -> T:
    """Poll until the condition gives a true value, and return that. Fail the test on a timeout.

    `pause_s` is the shortest pause between polls. The pause grows with the wait, up to half a second.
    """
    began = time.monotonic()
    while not (value := condition()):
        if (waited_s := time.monotonic() - began) > timeout_s:
            pytest.fail(f"waited {timeout_s:g} s for {what}")
        # Frequent polling takes CPU time from the jobs under test.
        time.sleep(max(pause_s, min(0.5, waited_s / 10)))
    return value


def after(gate: str) -> str:
    """Return a shell line that waits until the file `gate` exists. `Bench.open` creates it."""
    return f"until [ -e {gate} ]; do sleep 0.05; done"


@dataclass
class SiteUnderTest:
    """Describes the scheduler that the tests run against."""

    engine: str
    queue: Callable[[], Sequence[str]]
    """Asks the scheduler itself for a line about each live job or process. Each line must contain its run's id."""
    options: Mapping[str, Any] = field(default_factory=dict)
    hosts: Sequence[str] = ()
    """At least two, or none if the engine has no hosts to choose from."""
    gpu_hosts: Sequence[str] | None = None
    """None if there is no GPU."""
    enforces_memory: bool = True
    grants_slot_ranges: bool = True
    python: str = sys.executable
    """An interpreter that tasks can run."""
    profile: Mapping[str, Any] = field(default_factory=dict)
    """The profile's keys besides `engine` and `options`, such as `queues`."""


class Bench:
    """A test's driver: it submits pipelines in one folder on one site, waits for them and reads what they wrote."""

    def __init__(self, site: SiteUnderTest, folder: Path) -> None:
        self.site, self.folder = site, folder
        self.runs: list[Run] = []

    def profile(self, **options: Any) -> Path:
        path = self.folder / "profile.json"
        site = self.site
        path.write_text(json.dumps({**site.profile, "engine": site.engine, "options": {**site.options, **options}}))
        return path

    def submit(self, nodes: Mapping[str, Any], top: Mapping[str, Any] | None = None, **options: Any) -> Run:
        options = {"engine": options.get("engine") or self.profile(), "warn": lambda _: None, **options}
        self.runs.append(Pipeline.from_dict({"nodes": nodes, **(top or {})}, folder=self.folder).submit(**options))
        return self.runs[-1]

    def until(self, run: Run, condition: Callable[[Status], object], what: str = "a state") -> Status:
        def reached() -> Status | None:
            status = run.status()
            if not condition(status) and status.is_final:
                pytest.fail(f"the run ended before {what}:\n{run.explain()}")
            return status if condition(status) else None

        return eventually(reached, what) or run.status()

    def left_in_queue(self, run: Run) -> list[str]:
        return [line for line in self.site.queue() if run.id in line]

    def finish(self, run: Run, state: str = "succeeded") -> Status:
        """Wait for the run to end in this state, and for its jobs to leave the queue."""
        status = self.until(run, lambda status: status.is_final, "the run's end")
        assert status.state == state, run.explain()
        eventually(lambda: not self.left_in_queue(run), "an empty queue", timeout_s=60)
        return run.status()

    def lines(self, name: str = "trace") -> list[str]:
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def open(self, gate: str = "gate") -> None:
        (self.folder / gate).touch()

    def cancel_all(self) -> None:
        for run in self.runs:
            run.cancel()


def states(status: Status) -> dict[str, list[str]]:
    return {name: list(node.states) for name, node in status.nodes.items()}

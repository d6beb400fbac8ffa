"""Times the first paint of the dashboard's pages, for 100,000 chunks and for 1,000 runs, and that of a static page."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

from playwright.sync_api import sync_playwright

from submitter import Pipeline

from .environments import from_debian
from .finished_runs import finished
from .measuring import US, Comparison, Goal, Sample

STATIC = "A static page"
FIRST_PAINT = """() => new Promise((done) => new PerformanceObserver((seen) => {
  for (const entry of seen.getEntriesByName("first-contentful-paint")) done(entry.startTime);
}).observe({type: "paint", buffered: true}))"""


@contextmanager
def _serving(folder: Path, *flags: str) -> Iterator[str]:
    argv = [sys.executable, "-m", "submitter", "dashboard", "--port", "0", *flags]
    env = {**os.environ, "XDG_STATE_HOME": str(folder / "state")}
    with subprocess.Popen(argv, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


@cache
def _thousand_runs(scratch: Path) -> Path:
    """Make 1,000 real runs of 21 tasks, taking turns among 50 work folders. Every fifth fails."""
    nodes = {
        "render": {"command": "true", "chunks": 20},
        "encode": {"command": "[ $(({{ params.take }} % 5)) != 3 ]", "needs": "render"},
    }
    with patch.dict(os.environ, XDG_STATE_HOME=str(scratch / "state")):
        for take in range(1000):
            (folder := scratch / f"shot-{take % 50}").mkdir(exist_ok=True)
            pipeline = Pipeline.from_dict({"params": {"take": take}, "nodes": nodes}, folder=folder)
            pipeline.submit(label=f"take {take}").wait()
    return scratch


def measurements(scratch: Path) -> Iterator[Comparison]:
    (scratch / "static.html").write_text(f"<h1>{STATIC}</h1>")
    with sync_playwright() as playwright, ExitStack() as servers:
        browser = playwright.chromium.launch(executable_path=shutil.which(from_debian("chromium", "chromium")))

        def paint(address: str, expected: str) -> Sample:
            with browser.new_page() as page:
                page.goto(address)
                assert expected in page.content()
                return Sample(page.evaluate(FIRST_PAINT) / 1000)

        def large_run() -> Sample:
            with _serving(finished(100_000)) as address:
                return paint(address.replace("/?", "/runs/1?"), "100,000")

        def cold_list(query: str = "", expected: str = "take 950") -> Sample:
            with _serving(_thousand_runs(scratch), "--all") as address:
                return paint(address + query, expected)

        @cache
        def warm_server() -> str:
            address = servers.enter_context(_serving(_thousand_runs(scratch), "--all"))
            paint(address, "take 950")
            return address

        static = {STATIC: lambda: paint((scratch / "static.html").as_uri(), STATIC)}
        for work, contender, at_most in (
            ("100,000 chunks", large_run, None),
            ("the list of 1,000 runs, from a new server", cold_list, 5),
            ("the list of 1,000 runs, on a later visit", lambda: paint(warm_server(), "take 950"), 5),
            ("a search that opens 1,000 runs, from a new server", partial(cold_list, "&param=take=0", "take 0"), None),
        ):
            goals = [Goal(STATIC, at_most=at_most)]
            yield Comparison(f"Dashboard, first paint of {work}", {US: contender, **static}, goals)

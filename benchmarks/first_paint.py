"""Times the first paint of the dashboard's page for a run of 100,000 chunks, and that of a static page."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from .environments import from_debian
from .finished_runs import finished
from .measuring import US, Comparison, Goal, Sample

STATIC = "A static page"
FIRST_PAINT = """() => new Promise((done) => new PerformanceObserver((seen) => {
  for (const entry of seen.getEntriesByName("first-contentful-paint")) done(entry.startTime);
}).observe({type: "paint", buffered: true}))"""


@contextmanager
def _serving() -> Iterator[str]:
    argv = [sys.executable, "-m", "submitter", "dashboard", "--port", "0"]
    with subprocess.Popen(argv, cwd=finished(100_000), stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip().replace("/?", "/runs/1?")
        finally:
            server.terminate()


def measurements(scratch: Path) -> Iterator[Comparison]:
    (scratch / "static.html").write_text(f"<h1>{STATIC}</h1>")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(from_debian("chromium", "chromium")))

        def paint(address: str, expected: str) -> Sample:
            with browser.new_page() as page:
                page.goto(address)
                assert expected in page.content()
                return Sample(page.evaluate(FIRST_PAINT) / 1000)

        def first_visit() -> Sample:
            with _serving() as address:
                return paint(address, "100,000")

        static = {STATIC: lambda: paint((scratch / "static.html").as_uri(), STATIC)}
        yield Comparison("Dashboard, first paint of 100,000 chunks", {US: first_visit, **static}, [Goal(STATIC)])

"""Time to first paint of the dashboard's page for a run of 100,000 chunks, beside a static page in the same browser.

    python benchmarks/first_paint.py [FOLDER]

The run is real, and is made once in FOLDER. A cold visit is the first that a new server gets.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, sync_playwright

from submitter import Pipeline

CHUNKS, ROUNDS = 100_000, 5
FIRST_PAINT = """() => new Promise((done) => new PerformanceObserver((seen) => {
  for (const entry of seen.getEntriesByName("first-contentful-paint")) done(entry.startTime);
}).observe({type: "paint", buffered: true}))"""


def first_paint_ms(browser: Browser, address: str) -> float:
    with browser.new_page() as page:
        page.goto(address)
        return page.evaluate(FIRST_PAINT)


def measure(folder: Path) -> None:
    if not (folder / ".submit").exists():
        pipeline = Pipeline("large", folder=folder, defaults={"cpu": "none", "ram": "none"})
        pipeline.add("many", ["true"], chunks=CHUNKS)
        pipeline.run().check()
    (folder / "static.html").write_text("<h1>A static page</h1>")
    times: dict[str, list[float]] = {"static": [], "cold": [], "warm": []}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(ROUNDS):
            times["static"].append(first_paint_ms(browser, (folder / "static.html").as_uri()))
            argv = [sys.executable, "-m", "submitter", "dashboard", "--port", "0"]
            with subprocess.Popen(argv, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
                address = server.stdout.readline().strip().replace("/?", "/runs/1?")
                times["cold"].append(first_paint_ms(browser, address))
                times["warm"].append(first_paint_ms(browser, address))
                server.terminate()
    for name, values in times.items():
        ratio = median(values) / median(times["static"])
        print(f"{name:7}{median(values):6.0f} ms  ({min(values):.0f} to {max(values):.0f})  {ratio:.1f}x static")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(sys.argv[1] if sys.argv[1:] else scratch).absolute())

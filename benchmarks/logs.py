"""Times the dashboard on a log of 1 GB: opening its middle beside opening a small log, and searching beside grep."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import requests
from playwright.sync_api import sync_playwright

from .environments import from_debian
from .measuring import US, Comparison, Contender, Goal, Sample, timed

SMALL, GREP, WC = "A log of 100 kB", "grep", "wc -l"
LINE = "2027-01-01 08:00:00 | INFO | traced 1048576 rays in tile 12 of 96, noise 0.0312, 1204 MB used, error=0.004"
LARGE_LINES, SMALL_LINES = 10**9 // (len(LINE) + 1), 10**5 // (len(LINE) + 1)
LAST_LINE = "ERROR: a texture is missing"
SUBMIT = [sys.executable, "-m", "submitter"]
NOTE_WHEN_SHOWN = """new MutationObserver(() => {
  if (document.querySelector("#log-view .current")) window.shownMs ??= performance.now();
}).observe(document, {childList: true, subtree: true})"""


@contextmanager
def _dashboard(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield the address and token of a new dashboard, which has served the small log and knows nothing of the large."""
    with subprocess.Popen([*SUBMIT, "dashboard", "--port=0"], cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            base, _, token = server.stdout.readline().strip().partition("/?token=")
            for path in ("runs/1/task", "api/runs/1/log/rows", "assets/style.css"):
                requests.get(f"{base}/{path}", {"node": "small", "token": token}).raise_for_status()
            yield base, token
        finally:
            server.terminate()


def _scan(folder: Path, route: str, key: str, expected: int, **query: object) -> Contender:
    """A contender that asks, as the page does, until the answer has `key`."""

    def once() -> Sample:
        with _dashboard(folder) as (base, token):
            began, answer = time.perf_counter(), {}
            while answer.get(key) is None:
                parameters = {"node": "large", "token": token, "from": answer.get("resume"), **query}
                answer = requests.get(f"{base}/api/runs/1/log/{route}", parameters).json()
                assert answer[key] is not None or answer.get("resume", True)
            assert answer[key] == expected
            return Sample(time.perf_counter() - began)

    return once


def measurements(scratch: Path) -> Iterator[Comparison]:
    lines = {"large": LARGE_LINES, "small": SMALL_LINES}
    nodes = {
        name: {"command": f"head -n {count} < <(yes '{LINE}'); echo '{LAST_LINE}'"} for name, count in lines.items()
    }
    (scratch / "pipeline.json").write_text(json.dumps({"nodes": nodes}))
    timed([*SUBMIT, "pipeline.json"], cwd=scratch, peak=False)
    [log] = scratch.glob(".submit/runs/1/logs/*-large/*.log")
    last_offset = LARGE_LINES * (len(LINE) + 1)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which(from_debian("chromium", "chromium")))

        def open_middle(node: str) -> Contender:
            def once() -> Sample:
                with _dashboard(scratch) as (base, token), browser.new_page() as page:
                    page.add_init_script(NOTE_WHEN_SHOWN)
                    page.goto(f"{base}/runs/1/task?node={node}&token={token}#B{lines[node] * len(LINE) // 2}")
                    assert LINE in page.locator("#log-view .current").inner_text()
                    return Sample(page.evaluate("window.shownMs") / 1000)

            return once

        contenders = {US: open_middle("large"), SMALL: open_middle("small")}
        yield Comparison("Dashboard, opening the middle of a 1 GB log", contenders, [Goal(SMALL, at_most=1.5)])

    def tool(*argv: str) -> Contender:
        return lambda: timed([*argv, log], peak=False)

    text = _scan(scratch, "search", "found", last_offset, text="texture is missing")
    grep = tool("grep", "-i", "-F", "-b", "-m1", "texture is missing")
    yield Comparison("Dashboard, searching 1 GB", {US: text, GREP: grep}, [], rounds=3)
    line = _scan(scratch, "line", "offset", last_offset, line=LARGE_LINES + 1)
    yield Comparison("Dashboard, first finding a line by number in 1 GB", {US: line, WC: tool("wc", "-l")}, [], 3)
    error = _scan(scratch, "search", "found", last_offset, errors=1)
    grep = tool("grep", "-E", "-b", "-m1", "ERROR|[Ee]rror:|FATAL|Traceback|Exception|Segmentation fault|Killed")
    yield Comparison("Dashboard, finding the first error in 1 GB", {US: error, GREP: grep}, [], rounds=1)

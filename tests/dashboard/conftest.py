import atexit
from contextlib import contextmanager
from functools import cache
from urllib.parse import urlsplit

import pytest

from submitter.testing import Bench
from tests.views.conftest import failed_run, program  # noqa: F401


class Dashboard:
    """A real `submit dashboard`, in the project's folder."""

    def __init__(self, project, *flags):
        self.process = project.start("dashboard", "--port", "0", *flags)
        self.address = self.process.stdout.readline().strip()
        assert self.address, self.process.stderr.read()
        parts = urlsplit(self.address)
        self.host, self.base, self.token = parts.netloc, f"http://{parts.netloc}", parts.query.removeprefix("token=")

    def url(self, path):
        return f"{self.base}{path}{'&' if '?' in path else '?'}token={self.token}"


@cache
def browser():
    """This process's one Chromium."""
    from playwright.sync_api import expect, sync_playwright

    chromium, playwright = program("chromium"), sync_playwright().start()
    atexit.register(playwright.stop)
    expect.set_options(timeout=120_000)
    return playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@contextmanager
def open_page(**options):
    """A page with its own cookies. It fails on a script's error, an alert, or a request that leaves this machine.

    It fails on an HTTP error too, unless the test has added the status to `page.expected_errors`.
    """
    with browser().new_context(**options) as context:
        page, problems = context.new_page(), []
        page.set_default_timeout(120_000)
        page.expected_errors = []

        def on_console(message):
            if message.type == "error" and not any(str(error) in message.text for error in page.expected_errors):
                problems.append(f"{message.text} ({message.location['url']})")

        def on_request(request):
            if not request.url.startswith(("http://127.0.0.1:", "data:", "blob:", "file:")):
                problems.append(request.url)

        page.on("console", on_console)
        page.on("request", on_request)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        yield page
    assert problems == []


@pytest.fixture
def page():
    with open_page() as page:
        yield page


@pytest.fixture(params=["local", pytest.param("slurm", marks=pytest.mark.cluster)])
def engine(request, project):
    """Runs the test on this machine and on real Slurm. With these flags, `project.run(*engine)` returns at once."""
    if request.param == "local":
        return ["--detach", "--slots", 4]
    site = request.getfixturevalue("slurm").site()
    return ["--engine", Bench(site, project.folder).profile()]


@pytest.fixture
def dashboard(request, project):
    # The server must start with the cluster's variables set.
    if "engine" in request.fixturenames:
        request.getfixturevalue("engine")
    return Dashboard(project)


def refreshed(page):
    """Wait until the page has next been refreshed."""
    page.evaluate("new Promise((done) => document.addEventListener('refreshed', () => done(), {once: true}))")


def confirm(page, *, saying=""):
    """Wait for an action's dialog, check what it says, and go ahead."""
    from playwright.sync_api import expect

    expect(page.locator("#confirm")).to_be_enabled()
    expect(page.get_by_role("dialog")).to_contain_text(saying)
    page.locator("#confirm").click()
    expect(page.get_by_role("dialog")).to_be_hidden()

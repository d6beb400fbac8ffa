import pytest
from playwright.sync_api import expect, sync_playwright

from submitter.testing import after
from tests.views.conftest import MARKUP, program

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)


@pytest.fixture
def page(dashboard):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-quic"])
        page, problems = browser.new_page(), []
        page.on("console", lambda message: problems.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else problems.append(dialog))
        page.on(
            "request",
            lambda r: None if r.url.startswith((dashboard.base, "data:", "file:")) else problems.append(r.url),
        )
        yield page
        browser.close()
    assert problems == []


def test_watch_a_run_fail_read_its_log_resume_and_redo(project, dashboard, page):
    page.goto(dashboard.address)
    expect(page.locator("#runs")).to_contain_text("no runs here yet")
    expect(page).to_have_url(f"{dashboard.base}/")
    command = f'echo "$SUBMIT_NODE"; {after("gate")}; echo second line; [ $SUBMIT_CHUNK = 0 -o -e fixed ]'
    project.pipeline({MARKUP: {"command": command, "chunks": 2}, "last": {"command": "true", "needs": MARKUP}})
    project.run("--detach", "--label", MARKUP, "--slots", 2)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("#head")).to_contain_text("2 running")
    expect(page.locator("h1")).to_have_text(MARKUP)

    page.get_by_role("button", name="Pause").press("Enter")
    expect(page.locator("#head .state")).to_contain_text("paused")
    page.get_by_role("button", name="Resume").press("Enter")
    expect(page.locator("#head .state")).to_contain_text("running")
    page.locator("#box-1").focus()
    project.write("gate", "")
    expect(page.locator("#graph")).to_contain_text("failed 1/2")
    expect(page.locator("#box-1")).to_be_focused()

    page.locator("#trouble a").press("Enter")
    expect(page.locator("#log pre")).to_have_text(f"{MARKUP}\nsecond line")
    expect(page.locator("#why")).to_contain_text("exited with code 1")
    assert page.locator("main img").count() == 0
    project.write("fixed", "")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#head .state")).to_contain_text("succeeded")
    expect(page.locator("#attempts")).to_contain_text("Attempt 2")

    page.get_by_role("button", name="Redo").click()
    expect(page.locator("#head")).to_contain_text("Run 2-")
    expect(page.locator("#head .state")).to_contain_text("succeeded")
    assert [task.reused for node in project.latest().status().nodes.values() for task in node.tasks] == [
        True,
        False,
        False,
    ]


def test_a_log_is_live_and_a_run_can_be_cancelled(project, dashboard, page):
    project.pipeline({"a": {"command": f"echo one; {after('gate')}; echo two; sleep 600"}})
    run = project.run("--detach")["run"]
    page.goto(f"{dashboard.base}/runs/{run}/task?node=a&chunk=0&token={dashboard.token}")
    expect(page.locator("#log")).to_contain_text("one")
    project.write("gate", "")
    expect(page.locator("#log")).to_contain_text("two")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#head .state")).to_contain_text("cancelled")


def test_the_report_stands_alone(project, failed_run, page):
    project.cli("report", "--html", "report.html")
    page.goto((project.folder / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("#timeline")).to_contain_text(f"first[0] → {MARKUP}@")
    assert [image.get_attribute("alt") for image in page.locator("img").all()] == ["plot.svg"]

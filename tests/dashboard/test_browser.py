import re
import shutil

import pytest
from playwright.sync_api import expect

from submitter.testing import TRACE, after, eventually
from tests.helpers import task_states
from tests.views.conftest import MARKUP

from .conftest import Dashboard, confirm, open_page, refreshed

pytestmark = pytest.mark.slow


def click(page, name, **options):
    page.get_by_role("button", name=name, exact=True).click(**options)


def shows(page, state):
    expect(page.locator("#head > .state")).to_contain_text(state)


def test_watch_a_run_fail_then_resume_and_redo_it(project, engine, dashboard, page):
    page.goto(dashboard.address)
    expect(page.locator("#runs")).to_contain_text("no runs here yet")
    expect(page).to_have_url(f"{dashboard.base}/")
    command = (
        f'{TRACE}; echo SUBMIT_PROGRESS 42; echo "$SUBMIT_NODE"; {after("gate")}; [ $SUBMIT_CHUNK = 0 -o -e fixed ]'
    )
    nodes = {MARKUP: {"command": command, "chunks": 2, "pack": 1}, "last": {"command": TRACE, "needs": MARKUP}}
    project.pipeline(nodes | {"other": {"command": f"{TRACE}; [ -e also-fixed ]"}})
    project.run(*engine, "--label", MARKUP)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("#head")).to_contain_text("2 running")
    expect(page.locator("h1")).to_have_text(MARKUP)

    # A double click asks once, and a double click on the answer acts once.
    page.get_by_role("button", name="Pause run").dblclick()
    expect(page.get_by_role("dialog")).to_contain_text("2 running tasks can finish")
    page.locator("#confirm").dblclick()
    shows(page, "paused")
    expect(page.get_by_role("button", name="Resume run")).to_be_focused()
    assert [action["action"] for action in project.latest().history()] == ["pause"]
    page.keyboard.press("Enter")
    confirm(page, saying="Nothing is run again")
    shows(page, "running")

    page.locator("#nodes").get_by_role("link", name=MARKUP).click()
    expect(page.locator("#task-1")).to_contain_text("42%")
    expect(page.locator("#task-1 .line")).to_have_text(MARKUP)
    page.locator("#chunk-1").focus()
    project.write("gate", "")
    expect(page.locator("#task-1")).to_contain_text("failed exit code 1")
    expect(page.locator("#chunk-1")).to_be_focused()
    assert page.locator("main img").count() == 0

    eventually(lambda: project.latest().status().is_final)
    project.take_trace()
    project.write("fixed", "")
    project.pipeline(nodes | {"other": {"command": "true"}})
    click(page, "Resume run")
    expect(page.locator("#warnings")).to_contain_text(re.compile("pipeline.json has been edited .* ignores the edits"))
    confirm(page, saying="Runs 2 tasks again, and 1 for the first time")
    shows(page, "succeeded")
    assert project.latest().wait().state == "failed"
    assert project.take_trace() == sorted([f"{MARKUP}.1", "last.0", "other.0"])

    project.write("also-fixed", "")
    page.locator("#chunk-0").click()
    click(page, "Redo")
    expect(page.locator("#warnings")).to_contain_text(re.compile("also runs 1 unrelated task .*: other"))
    confirm(page, saying="redoes 1 task and 1 dependent task")
    expect(page).to_have_url(re.compile("/runs/2-"))
    shows(page, "succeeded")
    assert project.take_trace() == sorted([f"{MARKUP}.0", "last.0", "other.0"])


def test_retry_skip_and_update_while_the_rest_goes_on(project, engine, dashboard, page):
    command = f"{TRACE}; case $SUBMIT_CHUNK in 0) {after('gate')};; 4) exit 4;; *) [ -e fixed ] || exit 3;; esac"
    render = {"command": command, "chunks": {"frames": "10-14"}, "pack": 1}
    project.pipeline({"render": render, "movie": {"command": "true", "needs": "render"}})
    run = project.run(*engine)["run"]
    page.goto(dashboard.url(f"/runs/{run}/node?name=movie"))
    click(page, "Update…")
    page.get_by_label("Memory").fill("lots")
    page.expected_errors.append(409)
    expect(page.locator("#problem")).to_contain_text("not an amount of memory")
    expect(page.locator("#confirm")).to_be_disabled()
    page.get_by_label("Memory").fill("300M")
    confirm(page, saying="300M")

    page.goto(dashboard.url(f"/runs/{run}/node?name=render"))
    expect(page.locator("#only-failed")).to_have_text("4 failed")
    page.get_by_label("Select render@11").check()
    page.get_by_label("Select render@13").click(modifiers=["Shift"])
    refreshed(page)
    expect(page.locator("#selected")).to_have_text("3 selected")
    page.locator("#selection").get_by_role("button", name="Retry").click()
    expect(page.locator("#effect")).to_have_text("Run again: render@11-13.")

    # A colleague comes first with one of them, so the dialog asks again.
    project.write("fixed", "")
    project.latest().retry("render@11")
    expect(page.locator("#task-1")).to_contain_text("succeeded")
    page.locator("#confirm").click()
    expect(page.locator("#problem")).to_contain_text("nothing was done")
    expect(page.locator("#effect")).to_contain_text(re.compile("Run again: render@12.13"))
    confirm(page)
    expect(page.locator("#selection")).to_be_hidden()
    expect(page.locator("#only-succeeded")).to_have_text("3 succeeded")

    page.get_by_role("link", name="Overview").click()
    page.locator("#trouble .cause [data-action=skip]").click()
    confirm(page, saying="Skip: render@14.")
    project.write("gate", "")
    shows(page, "succeeded")
    status = project.json("status")
    assert task_states(status) == {"render": ["succeeded"] * 4 + ["skipped"], "movie": ["succeeded"]}
    assert project.take_trace() == [f"render.{chunk}" for chunk in "01122334"]
    assert project.latest().status().nodes["movie"].requested(0).memory_mb == 300
    expect(page.locator("#history")).to_contain_text(re.compile("300M"))
    assert [action["action"] for action in project.latest().history()] == ["update", "retry", "retry", "skip"]


def test_a_cancelled_run_is_not_running_while_finally_is(project, engine, dashboard, page):
    project.pipeline({"a": {"command": "sleep 600"}}, **{"finally": after("gate")})
    run = project.run(*engine)["run"]
    page.expected_errors.append(502)  # if a follow-up job runs `finally`, the answer is that it has not ended yet
    with open_page() as watcher:
        watcher.goto(dashboard.url("/"))
        page.goto(dashboard.url(f"/runs/{run}/node?name=a"))
        shows(page, "running")
        click(page, "Cancel run")
        expect(page.get_by_role("dialog")).to_contain_text("Ends 1 running task")
        page.keyboard.press("Escape")
        assert project.latest().history() == []
        click(page, "Cancel run")
        page.locator("#confirm").click()
        expect(watcher.locator("#runs .state")).to_contain_text("cancelling")
        watcher.locator("#runs a").click()
        shows(watcher, "cancelling")
        project.write("gate", "")
        shows(watcher, "cancelled")
    expect(page.locator("#dialog")).not_to_have_attribute("aria-busy", "true")
    expect(page.locator("#task-0 td:has(.state)")).to_have_text("■ cancelled")


def test_a_refresh_loses_no_click_and_moves_no_focus(project, dashboard, page):
    project.pipeline({"a": {"command": "true"}})
    first = project.run()["run"]
    page.goto(dashboard.address)
    link = page.locator(f"#run-{first}")
    link.focus()
    link.evaluate("link => getSelection().selectAllChildren(link)")
    second = project.run("--label", "second")["run"]
    expect(page.locator(f"#run-{second}")).to_be_visible()
    expect(link).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "pipeline"

    # A new row arrives between the press and the release, and would push the link away.
    page.evaluate("getSelection().empty()")
    held = []
    page.route(f"{dashboard.base}/", lambda route: held.append(route))
    project.run("--label", "third")
    eventually(lambda: page.evaluate("true") and held)
    news = held[0].fetch()
    assert "third" in news.text()
    link.hover()
    page.mouse.down()
    with page.expect_request_finished():
        held[0].fulfill(response=news)
    page.evaluate("new Promise(requestAnimationFrame)")
    page.mouse.up()
    expect(page).to_have_url(f"{dashboard.base}/runs/{first}")


def test_notices_say_what_is_wrong_and_stay_in_view(project, failed_run, dashboard, page):
    page.expected_errors += [401, 404, "ERR_"]
    page.set_viewport_size({"width": 390, "height": 400})
    page.goto(dashboard.url(f"/runs/{failed_run}"))
    page.locator("#timeline").scroll_into_view_if_needed()
    notice, cookies = page.locator("#notice"), page.context.cookies()
    page.context.clear_cookies()
    expect(notice).to_contain_text("Open the address that submit dashboard printed")
    expect(notice).to_be_in_viewport(ratio=0.9)
    assert page.evaluate("scrollY") > 400
    page.context.add_cookies(cookies)
    expect(notice).to_be_empty()
    shutil.rmtree(project.folder / ".submit")
    expect(notice).to_contain_text(f"no run {failed_run}")
    dashboard.process.kill()
    expect(notice).to_contain_text("not answering")


def test_search_all_folders_on_a_small_screen(project, failed_run, page):
    project.write("elsewhere/shot.json", {"params": {"lr": 0.5}, "nodes": {"a": {"command": "echo {{ params.lr }}"}}})
    project.cli("elsewhere/shot.json", "--label", "a-very-long-label-" * 6)
    dashboard = Dashboard(project, "--all")
    page.set_viewport_size({"width": 390, "height": 800})
    run = f"/runs/{failed_run}"
    for path in (run, f"{run}/node?name=last", f"{run}/task?node=first", f"{run}/failures", f"{run}/grid", "/?page=9"):
        page.goto(dashboard.url(path))
        assert page.evaluate("document.documentElement.scrollWidth") == 390, path
        assert not re.search(r"`|failed exit(?! code)", page.locator("main").inner_text()), path
    rows = page.locator("#runs a.name")
    expect(rows).to_have_count(2)
    page.get_by_label("State").select_option("failed")
    click(page, "Search")
    expect(rows).to_have_text([MARKUP])
    page.get_by_label("Parameter").fill("lr=0.50")
    click(page, "Search")
    expect(page.locator("#runs")).to_contain_text("No run matches")
    page.get_by_label("State").select_option("")
    page.get_by_label("Since").fill("soon")
    click(page, "Search")
    expect(page.locator("#runs")).to_contain_text("neither a date nor an age")
    page.get_by_label("Since").fill("1d")
    click(page, "Search")
    expect(rows).to_have_text(["a-very-long-label-" * 6])
    rows.click()
    shows(page, "succeeded")


def test_the_report_stands_alone(project, failed_run, page):
    project.cli("report", "--html", "report.html")
    page.goto((project.folder / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("#timeline")).to_contain_text(f"first[0] → {MARKUP}@")
    assert [image.get_attribute("alt") for image in page.locator("img").all()] == ["plot.svg"]

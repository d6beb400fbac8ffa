import re

import pytest
from playwright.sync_api import expect

from submitter.testing import after
from tests.views.conftest import MARKUP, ScriptedRun, png

from .conftest import confirm, refreshed

pytestmark = pytest.mark.slow

RENDER = f"""
case {{{{ chunk.item }}}} in
  */1002) [ -e fixed ] ||
    {{ printf '10%%\\r99%%\\nError: cannot read /tex/%s.tx\\nquit\\n' {{{{ item.shot }}}}; exit 1; }} ;;
  sea/1003) echo 'no licence <b>left</b>'; exit 3 ;;
  sky/1003) echo SUBMIT_PROGRESS 42; {after("gate")} ;;
esac
cp frame.png {{{{ chunk.out }}}}
"""


def widths(images):
    """Wait until the browser has the images, and return their widths in pixels."""
    return images.evaluate_all("all => Promise.all(all.map((one) => one.decode().then(() => one.naturalWidth)))")


def assert_well_worded(page):
    assert not re.search(r"`|cancelled cancelled|failed exit\b(?! code)", page.locator("main").inner_text())
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_look_after_a_shot_list_and_keep_its_report(project, engine, dashboard, page):
    (project.folder / "frame.png").write_bytes(png("teal", (1920, 1080)))
    shots = {"table": [{"shot": "sea"}, {"shot": "sky"}], "frames": "1002-1003"}
    nodes = {
        "render": {"chunks": shots, "command": RENDER, "cpu": "none", "resources": {"memory": "100M"}},
        "movie": {"chunks": {"group": "render", "by": "shot"}, "command": "echo {{ params.look }}"},
    }
    project.pipeline(nodes, params={"look": "warm"}, **{"finally": "echo the relay refused; exit 4"})
    run = project.run(*engine)["run"]
    page.goto(dashboard.url(f"/runs/{run}"))
    texture, licence = (page.locator(".cause", has_text=text) for text in ("cannot read", "no licence <b>left</b>"))
    expect(texture.locator(".names a")).to_have_text(["render@sea/1002", "render@sky/1002"])
    assert texture.locator("pre").text_content() == "99%\nError: cannot read /tex/sea.tx\nquit"
    expect(texture).to_contain_text(project.latest().status().failures()[0].host)
    expect(licence.locator("h2")).to_have_text("render@sea/1003 failed: it exited with code 3")
    expect(page.locator("#grid .running.task")).to_contain_text("42%")
    assert_well_worded(page)

    project.write("fixed", "")
    project.cli("update", "render", "--memory", "300M")
    texture.get_by_role("button", name="Retry all 2").click()
    confirm(page, saying="render@sea/1002,sky/1002")
    expect(page.locator("#grid img")).to_have_count(2)

    page.set_viewport_size({"width": 390, "height": 800})
    page.locator("#grid").get_by_role("link", name="1 failed", exact=True).click()
    expect(page.locator("tbody th")).to_have_text(["sea/1003"])
    page.get_by_label("Select render@sea/1003").check()
    refreshed(page)
    page.locator("#selection").get_by_role("button", name="Skip").click()
    confirm(page, saying="render@sea/1003")
    expect(page.locator("#grid")).to_contain_text("No item matches")
    page.get_by_role("link", name="All 6 tasks").click()
    page.get_by_label("Find items").fill("sky")
    page.get_by_label("Find items").press("Enter")
    expect(page.locator("tbody th")).to_have_text(["sky", "sky/1002", "sky/1003"])
    project.write("gate", "")
    expect(page.locator("#grid img")).to_have_count(2)
    assert widths(page.locator("#grid img")) == [144, 144]
    assert_well_worded(page)

    project.cli("wait")
    project.cli("report", "--html", "report.html")
    facts = []
    for address in (dashboard.url(f"/runs/{run}"), (project.folder / "report.html").as_uri()):
        page.goto(address)
        parts = ("header .soft", ".params", "#trouble", "#nodes", "#grid tbody", "#timeline p", "#history")
        facts.append([" ".join(page.locator(part).first.text_content().split()) for part in parts])
        assert_well_worded(page)
    assert facts[0] == facts[1]
    head, params, trouble, _, grid, _, history = facts[1]
    assert ("It took" in head, params, "sea/1003»skipped" in grid.replace(" ", "")) == (True, "look=warm", True)
    assert re.fullmatch("The finally command failed It exited with code 4.* the relay refused", trouble)
    assert re.search("Skip: render@sea/1003.*Run again: render@sea/1002,sky/1002.*300M", history)
    assert widths(page.locator("#grid img")) == [144] * 3


def test_every_failure_has_a_link_and_the_figures_are_true(project, dashboard, page):
    causes = ("disk", "mesh", "lens", "font", "clip")
    nodes = {MARKUP: {"chunks": {"frames": "1001-1125"}}, "fit": {"retries": 1, "resources": {"memory": "100M"}}}
    run = ScriptedRun(project, nodes)
    for chunk in range(125):
        run.attempt(MARKUP, chunk, reason="exit", log=f"Error: bad {causes[chunk] if chunk < 5 else MARKUP}\n")
    run.attempt("fit", 0, 1, 50, "out_of_memory", memory_mb=100, peak_mb=170)
    run.attempt("fit", 0, 51, 68, number=2, memory_mb=200, peak_mb=163)
    page.goto(dashboard.url("/runs/1"))
    expect(page.locator("#nodes")).to_contain_text("163M of 200M")
    expect(page.locator("#timeline")).to_contain_text("ran for 17s, lost 49s in attempts that did not succeed")

    def linked_tasks():
        return set(page.locator("main a[href*='/task?']:not([href*='#'])").all_text_contents())

    page.get_by_role("link", name="2 more tasks failed, from 2 other causes").click()
    expect(page.locator(".cause")).to_have_count(6)
    reached = linked_tasks()
    page.get_by_role("link", name="and 108 more").click()
    expect(page.locator(".cause")).to_have_count(1)
    expect(page.locator(".cause")).to_contain_text(f"{MARKUP}@1006-1125")
    reached |= linked_tasks()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("main")).to_contain_text("Page 2 of 2")
    assert reached | linked_tasks() == {f"{MARKUP}@{frame}" for frame in range(1001, 1126)}
    assert page.locator("main img").count() == 0
    page.get_by_role("button", name="Skip all 120").click()
    confirm(page, saying="1006-1125")
    expect(page.locator("main")).to_contain_text("No failed task has this cause any more")
    assert run.status().counts == {"skipped": 120, "failed": 5, "succeeded": 1}

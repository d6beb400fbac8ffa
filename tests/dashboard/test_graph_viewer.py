"""The graph's viewer, in a real browser. Most tests share one failed run, and look at its page and at its report."""

import pytest
from playwright.sync_api import expect

from submitter.testing import after
from tests.helpers import Project
from tests.views.conftest import MARKUP

from .conftest import Dashboard, open_page, refreshed

pytestmark = pytest.mark.slow
FAR_AWAY = f"{'W' * 40} {MARKUP}"


def node(*needs, command="true"):
    return {"command": command, "needs": list(needs)}


def write_pipeline(project, command, siblings):
    project.write("stats.json", {"nodes": {"count": node(command=command), "plot": node("count")}})
    project.write("qc.json", {"nodes": {"trim": node(), "stats": {"include": "stats.json", "needs": ["trim"]}}})
    nodes = {"fetch": node(), "qc": {"include": "qc.json", "needs": ["fetch"]}, "call": node("qc"), "alone": node()}
    nodes |= {f"shot{index}": node("call") for index in range(siblings)}
    project.pipeline({**nodes, FAR_AWAY: node(f"shot{siblings - 1}")})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("graph"))
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("XDG_CONFIG_HOME", "XDG_CONFIG_DIRS", "XDG_STATE_HOME"):
            patch.setenv(variable, str(project.folder / "home"))
        write_pipeline(project, "false", 45)
        project.run("--engine", "local", code=1)
        project.cli("report", "--html", "report.html")
        project.addresses = {
            "dashboard": Dashboard(project).url("/runs/1"),
            "report": (project.folder / "report.html").as_uri(),
        }
    yield project
    project.stop_everything()


def visit(page, address):
    page.goto(address)
    expect(page.locator("#graph-map .visible")).to_be_attached()
    page.locator("#graph-view").evaluate("view => view.scrollIntoView({block: 'center'})")
    return page


@pytest.fixture(params=["dashboard", "report"])
def viewer(request, finished, page):
    return visit(page, finished.addresses[request.param])


def box(page, name):
    return page.locator("#graph .node").filter(has=page.locator(".box-name").get_by_text(name, exact=True))


def names(page, selector):
    return page.locator(f"#graph {selector} .box-name")


def place(page, name):
    return box(page, name).locator(".box").bounding_box()


def centre(area):
    return area["x"] + area["width"] / 2, area["y"] + area["height"] / 2


def find(page, text):
    page.locator("#graph-search").fill(text)
    page.keyboard.press("Enter")


@pytest.mark.parametrize("viewer", ["dashboard"], indirect=True)
def test_it_opens_readable_at_the_failure_and_pans_and_zooms_by_mouse(viewer):
    expect(box(viewer, "qc")).to_contain_text("failed 1/3 nodes")
    expect(box(viewer, "qc")).to_be_in_viewport(ratio=0.99)
    assert box(viewer, "qc").locator(".box-name").bounding_box()["height"] >= 11
    overflows = """nodes => nodes.filter((node) => {
      const [box, ...texts] = [...node.querySelectorAll(".box, text")].map((part) => part.getBBox());
      return texts.some((text) => text.x + text.width > box.width || text.y + text.height > box.height);
    }).length"""
    assert viewer.locator("#graph .node").evaluate_all(overflows) == 0

    # A drag that starts on a box pans, and does not open or select it.
    (x, y), address = centre(before := place(viewer, "call")), viewer.url
    viewer.mouse.move(x, y)
    viewer.mouse.down()
    viewer.mouse.move(x, y - 90, steps=3)
    viewer.mouse.up()
    assert centre(place(viewer, "call")) == pytest.approx((x, y - 90), abs=2)
    assert (viewer.url, viewer.locator("#graph-lineage").is_hidden()) == (address, True)

    viewer.keyboard.down("Control")
    viewer.mouse.wheel(0, -100)
    viewer.keyboard.up("Control")
    viewer.wait_for_function(
        "() => { const s = document.querySelector('.drawing'); return s.width.baseVal.value > s.viewBox.baseVal.width }"
    )
    assert place(viewer, "call")["height"] > 1.2 * before["height"]
    assert centre(place(viewer, "call")) == pytest.approx((x, y - 90), abs=3)

    overview = viewer.locator("#graph-map")
    overview.click(position={"x": 20, "y": 2})
    expect(box(viewer, "call")).not_to_be_in_viewport()
    viewer.get_by_role("button", name="Fit").click()
    expect(overview).to_be_hidden()
    assert viewer.locator("#graph-view").evaluate(
        "v => [v.scrollWidth - v.clientWidth, v.scrollHeight - v.clientHeight]"
    ) == [0, 0]


def test_search_unfolds_its_way_to_a_node_and_includes_fold(viewer):
    viewer.locator("#graph-search").fill("STATS/")
    expect(viewer.locator("#graph-found")).to_have_text("2 found")
    expect(names(viewer, ".found")).to_have_text(["qc"])
    find(viewer, "failed")
    expect(names(viewer, ".current")).to_have_text(["qc/stats/count"])
    expect(names(viewer, ".frame")).to_have_text(["qc", "qc/stats"])
    find(viewer, "onerror")
    expect(names(viewer, ".current")).to_have_text([FAR_AWAY])
    expect(viewer.locator("#graph .node.current")).to_be_in_viewport(ratio=0.99)
    find(viewer, "shot4")
    viewer.keyboard.press("Shift+Enter")
    expect(viewer.locator("#graph-found")).to_have_text("6 of 6")
    find(viewer, "no such node")
    expect(viewer.locator("#graph-found")).to_have_text("None found")

    viewer.get_by_role("button", name="Fold qc/stats").click()
    expect(names(viewer, ".folded")).to_have_text(["qc/stats"])
    viewer.get_by_role("button", name="Fold qc", exact=True).click()
    expect(names(viewer, ".folded")).to_have_text(["qc"])
    box(viewer, "qc").click()
    expect(names(viewer, ".folded")).to_have_text(["qc/stats"])
    viewer.get_by_role("button", name="Unfold all").click()
    expect(names(viewer, ".folded")).to_have_count(0)


def test_lineage_and_folding_by_keyboard(viewer):
    viewer.locator("#graph-view").press("Enter")
    expect(viewer.locator(".face:focus")).to_have_count(1)
    box(viewer, "shot44").locator(".face").press("Space")
    expect(viewer.locator("#graph-lineage")).to_contain_text("shot44 has 5 ancestors and 1 descendant.")
    assert set(names(viewer, ".node:not(.unrelated)").all_text_contents()) == {
        "fetch",
        "qc",
        "call",
        "shot44",
        FAR_AWAY,
    }
    expect(viewer.locator("#graph .edge.related")).to_have_count(4)
    for key in ("Escape", "ArrowLeft", "ArrowLeft", "Enter"):
        viewer.keyboard.press(key)
    expect(viewer.locator("#graph .unrelated")).to_have_count(0)
    expect(names(viewer, ".face:focus")).to_have_text(["qc/trim"])
    viewer.keyboard.press("f")
    expect(names(viewer, ".face:focus")).to_have_text(["qc"])
    width = place(viewer, "qc")["width"]
    viewer.keyboard.press("-")
    assert place(viewer, "qc")["width"] < 0.8 * width


def test_fingers_pan_pinch_and_tap_on_a_small_screen(finished):
    with open_page(viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True) as page:
        visit(page, finished.addresses["dashboard"])
        assert page.locator("#graph").evaluate("graph => graph.scrollWidth") <= 390
        device = page.context.new_cdp_session(page)

        def touch(*steps):
            for kind, points in zip(["Start", *["Move"] * (len(steps) - 1), "End"], [*steps, []], strict=True):
                fingers = [{"x": x, "y": y} for x, y in points]
                device.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": fingers})

        box(page, "qc").locator(".trace").tap()
        expect(page.locator("#graph-lineage")).to_contain_text("qc has 1 ancestor and 47 descendants.")
        x, y = centre(before := place(page, "qc"))
        touch(*([(x, y - spread), (x, y + spread)] for spread in (40, 60, 80)))
        assert place(page, "qc")["width"] == pytest.approx(2 * before["width"], rel=0.05)
        assert centre(place(page, "qc")) == pytest.approx((x, y), abs=3)
        touch(*([(x, y + 200 - step)] for step in range(0, 440, 40)))
        expect(box(page, "qc")).not_to_be_in_viewport()


def test_the_view_survives_refreshes_and_a_visit_to_a_node(project, engine, dashboard, page):
    write_pipeline(project, f"echo SUBMIT_PROGRESS 42; {after('gate')}; false", 14)
    project.run(*engine)
    visit(page, dashboard.url("/runs/1"))
    expect(box(page, "qc/stats/count")).to_contain_text("running 42%")
    page.get_by_role("button", name="Fold qc/stats").click()
    expect(box(page, "qc/stats")).to_contain_text("running 0/2 nodes")
    box(page, "qc/trim").locator(".trace").click()
    page.get_by_label("Hide the rest").check()
    expect(box(page, "alone")).to_have_count(0)
    find(page, "call")
    page.get_by_role("button", name="Zoom in").click()
    box(page, "call").locator("a").focus()

    def look():
        view = page.locator("#graph-view").evaluate("v => [v.scrollLeft, v.scrollTop, v.scrollWidth]")
        return view, [names(page, kind).all_text_contents() for kind in (".node", ".traced", ".found", ".folded")]

    before, requests = look(), []
    assert min(before[0]) > 0
    page.on("request", lambda request: requests.append(request.url))
    project.write("gate", "")
    expect(box(page, "qc/stats")).to_contain_text("failed 0/2 nodes")
    refreshed(page)
    assert look() == before
    assert [url for url in requests if "/graph/" in url] == []

    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("call")
    page.go_back()
    expect(box(page, "call")).to_be_attached()
    assert look() == before
    page.get_by_role("button", name="Clear").click()
    expect(box(page, "alone")).to_have_count(1)


def test_a_graph_too_large_for_the_page_still_shows_a_lineage(finished, page, monkeypatch):
    lower_limit = finished.write("site/sitecustomize.py", "from submitter.views import graph; graph.MAX_BOXES = 9")
    monkeypatch.setenv("PYTHONPATH", str(lower_limit.parent))
    page.goto(Dashboard(finished).url("/runs/1"))
    expect(page.locator("#graph-problem")).to_contain_text("it has 50 boxes")
    find(page, "shot12")
    expect(names(page, ".node")).to_have_text(["fetch", "qc", "call", "shot12"])
    find(page, "alone")
    expect(names(page, ".node")).to_have_text(["alone"])
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#graph-problem")).to_contain_text("it has 50 boxes")
    expect(page.get_by_label("Hide the rest")).to_be_checked()

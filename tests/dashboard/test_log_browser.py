"""A task's page and its log, in a real browser."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from submitter.testing import after

from .conftest import confirm

pytestmark = pytest.mark.slow
LINES = 300_000
IN_VIEW = """() => {
  const view = document.getElementById("log-view"), box = view.getBoundingClientRect();
  return [...view.children].map((row) => [row.textContent, row.getBoundingClientRect().top - box.top])
    .filter(([, top]) => top >= 0 && top < box.height);
}"""
LOWEST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = (...layers) => {
    for (const colour of layers) (canvas.fillStyle = colour), canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((v) => v / 255).map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const page = getComputedStyle(document.getElementById("log-view")).backgroundColor;
  return Math.min(...[...document.querySelectorAll("#log-view .row > span")].map(getComputedStyle).map((style) => {
    const ratio = luminance(style.color) / luminance(page, style.backgroundColor);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def row(page, text):
    """With so many rows in the page, XPath and ids cost far less than Playwright's search by text or role."""
    return page.locator(f"//pre[@id='log-view']/span[.='{text}' or .='{text}\n']")


def button(page, name):
    return page.locator(f"//section[@id='log']//button[.='{name}']")


def enter(page, label, text):
    page.locator(f"input[aria-label='{label}']").fill(text)
    page.keyboard.press("Enter")


def expect_marked(page, text, line):
    marked = page.locator("#log-view .current")
    expect(marked).to_have_text(text)
    expect(marked).to_be_in_viewport()
    expect(marked.locator("a")).to_have_attribute("data-line", str(line))


def test_any_line_of_a_long_log_is_reached_searched_linked_and_downloaded(project, dashboard, page):
    lines = [f"line {number} error=0.5" for number in range(1, LINES + 1)]
    lines[99_999], lines[199_999] = "\x1b[31mERROR\x1b[0m: no <b>texture</b>", "OSError: no texture"
    lines[249_999] = "é" * 200_000 + "a needle" + "é" * 200_000
    printed = project.write("printed", "\n".join([*lines, ""]))
    project.pipeline({"a": {"command": "cat printed; false"}})
    project.run(code=1)
    page.goto(dashboard.url("/runs/1/task?node=a"))
    page.locator("#log").scroll_into_view_if_needed()
    expect(row(page, lines[-1])).to_be_in_viewport()
    expect(row(page, lines[-1]).locator("a")).to_have_attribute("data-line", str(LINES))
    expect(page.locator("#log-status")).to_have_text("End of the log.")
    expect(page.locator("#attempts")).to_contain_text("exit code 1")
    expect(page.locator("#why")).to_contain_text("a[0] failed: it exited with code 1")
    expect(page.locator("#why code").first).to_contain_text("submit ")
    assert "`" not in page.locator("main").inner_text()

    button(page, "First error").click()
    expect_marked(page, "ERROR: no <b>texture</b>", 100_000)
    button(page, "Next").click()
    expect_marked(page, "OSError: no texture", 200_000)
    link = page.url
    assert link.endswith("&attempt=1#L200000")

    enter(page, "Search the log", "line 12345")
    expect_marked(page, lines[12_344], 12_345)
    expect(page.locator("#log-result")).to_contain_text("went on from the start")
    page.keyboard.press("Enter")
    expect_marked(page, lines[123_449], 123_450)
    button(page, "Previous").click()
    expect_marked(page, lines[12_344], 12_345)
    enter(page, "Search the log", "a needle")
    expect(page.locator("#log-view .current")).to_contain_text("éa needleé")
    assert page.evaluate("""() => {
        const [match] = CSS.highlights.get("log-match"), {top} = match.getBoundingClientRect();
        const box = document.getElementById("log-view").getBoundingClientRect();
        return box.top < top && top < box.bottom && match.toString();
    }""") == "a needle"  # fmt: skip
    enter(page, "Search the log", "absent")
    expect(page.locator("#log-result")).to_have_text("The log does not contain that text.")

    enter(page, "Line or position", "999999")
    expect(page.locator("#log-result")).to_have_text("The log has no line 999,999. This is its end.")
    page.get_by_label("Position in the log").fill("500")
    expect(page.locator("#log-size")).to_contain_text(re.compile(r"^(49|50)% of 7\.\d+ MB"))
    enter(page, "Line or position", "3,000")
    expect_marked(page, lines[2999], 3000)

    # Scrolling reaches rows that were not in the page, with none missed or repeated, and the page stays small.
    for edge, number in (("0", 1), ("view.scrollHeight", 4000)):
        page.wait_for_function(f"""() => {{
            const view = document.getElementById("log-view");
            view.scrollTop = {edge};
            return view.querySelector("[data-line='{number}']");
        }}""")
        held = page.locator("#log-view").text_content().splitlines()
        assert held == lines[lines.index(held[0]) :][: len(held)]
        assert len(held) < 2500

    button(page, "Expand").click()
    assert page.locator("#log").bounding_box()["height"] == page.viewport_size["height"]
    page.locator("#log-view").press("Home")
    row(page, lines[4]).locator("a").click()
    expect(page).to_have_url(re.compile("#L5$"))

    page.goto("about:blank")
    page.goto(link)
    expect_marked(page, "OSError: no texture", 200_000)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert Path(download.value.path()).read_bytes() == printed.read_bytes()


def test_a_growing_log_is_whole_and_is_followed_only_at_its_end(project, engine, dashboard, page):
    feed, status = project.write("feed", ""), page.locator("#log-status")

    def write(text):
        with feed.open("ab") as file:
            file.write(text if isinstance(text, bytes) else text.encode())

    def write_lines(name, count):
        write("".join(f"{name} {number}\n" for number in range(1, count + 1)))

    command = f"[ $SUBMIT_ATTEMPT = 1 ] || exec echo again; tail -c +1 -f feed & {after('gate')}; kill $!; false"
    project.pipeline({"a": {"command": command}})
    project.run(*engine)
    page.goto(dashboard.url("/runs/1/task?node=a"))
    expect(status).to_have_text("Following. Nothing has been printed yet.")
    write_lines("first", 500)
    write("SUBMIT_PROGRESS 42\n")
    expect(page.locator("#why progress")).to_have_attribute("value", re.compile("^42"))
    expect(status).to_have_text("Following the end.")
    status.scroll_into_view_if_needed()
    expect(row(page, "first 500")).to_be_in_viewport()

    # A progress bar is one row, and half a character is not shown.
    write("".join(f"\r{step}/300" for step in range(1, 151)).encode() + " é".encode()[:-1])
    expect(row(page, "150/300 ")).to_be_in_viewport()
    write("é".encode()[-1:] + "".join(f"\r{step}/300" for step in range(151, 301)).encode() + b"\n")
    expect(row(page, "300/300 é")).to_be_in_viewport()
    expect(page.locator("#log-view .row", has_text="/300")).to_have_count(1)

    # Away from the end, nothing slides, though far more is added than the page holds.
    page.locator("#log-view").evaluate("view => { view.scrollTop -= 700 }")
    expect(status).to_have_text("Not following.")
    seen = page.evaluate(IN_VIEW)
    write_lines("second", 40_000)
    expect(page.locator("#log-size")).to_contain_text(re.compile(r"of 51\d kB"))
    expect(row(page, "second 1")).to_be_attached()
    assert page.evaluate(IN_VIEW) == seen
    button(page, "Follow").click()
    expect(row(page, "second 40000")).to_be_in_viewport()
    expect(status).to_have_text("Following the end.")

    # The start is now half a megabyte away.
    enter(page, "Search the log", "first 77")
    expect_marked(page, "first 77", 77)
    expect(status).to_have_text("Not following.")
    page.locator("#log-view").press("End")
    expect(status).to_have_text("Following the end.")

    # A selection stops the view and says so. It is kept, and new rows still arrive below.
    row(page, "second 39995").click(click_count=3)
    expect(status).to_have_text("Not following, because text is selected.")
    seen = page.evaluate(IN_VIEW)
    write_lines("third", 100)
    expect(row(page, "third 100")).to_be_attached()
    assert page.evaluate(IN_VIEW)[: len(seen)] == seen
    assert page.evaluate("getSelection().toString()").strip() == "second 39995"
    row(page, "second 39990").click()
    expect(status).to_have_text("Not following.")
    page.mouse.wheel(0, 10_000)
    expect(status).to_have_text("Following the end.")

    # A selection in the line that is being written is kept too, and the line catches up afterwards.
    write("the last")
    row(page, "the last").evaluate("row => getSelection().selectAllChildren(row)")
    expect(status).to_have_text("Not following, because text is selected.")
    with page.expect_response(re.compile("/log/rows")):
        write(" words\n")
    project.write("gate", "")
    expect(status).to_have_text("The rest is shown when this line is no longer selected.")
    assert page.evaluate("getSelection().toString()") == "the last"
    page.evaluate("getSelection().removeAllRanges()")

    # A retry does not take the failed attempt's log away.
    expect(row(page, "the last words")).to_be_in_viewport()
    expect(page.locator("#head .state")).to_contain_text("failed")
    page.locator("#head").get_by_role("button", name="Retry").click()
    page.locator("#confirm").click()
    later = page.locator("#log-later a")
    expect(later).to_contain_text("Show attempt 2")
    expect(row(page, "the last words")).to_be_attached()
    later.dispatch_event("click")  # The dialog is still open if it had more to say.
    expect(page.locator("#log-view")).to_have_text("again")


def test_a_roles_colours_are_readable_and_its_log_may_be_overwritten(project, dashboard, page):
    colours = [f"\x1b[38;5;{n}mtext \x1b[0;48;5;{n}mtext \x1b[38;5;{255 - n}mtext\x1b[0m" for n in range(256)]
    project.write("colours", "\n".join([*colours, "\x1b[31mred \x1b[32mgreen\x1b[0m\n"]))
    command = f"cat colours; {after('gate')}; echo afresh > /dev/stdout; {after('never')}"
    project.pipeline({"a": {"roles": {"painter": {"command": command}}}})
    project.run("--detach")
    page.goto(dashboard.url("/runs/1/task?node=a"))
    page.get_by_role("link", name="painter.0").click()
    red, green = page.get_by_text("red", exact=True), page.get_by_text("green", exact=True)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert len({each.evaluate("span => getComputedStyle(span).color") for each in (red, green)}) == 2
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    project.write("gate", "")
    expect(page.locator("#log-view")).to_have_text("afresh")
    expect(page.locator("#log-result")).to_contain_text("overwritten")
    page.get_by_role("button", name="Cancel run").click()
    confirm(page)
    expect(page.locator("#head .state")).to_contain_text("cancelled")
    assert not re.search(r"cancelled\W+cancelled", page.locator("main").inner_text())

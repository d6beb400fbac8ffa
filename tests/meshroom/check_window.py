"""Drives Meshroom 2025.1.0's own window under Xvfb, with the mouse. `make check-window` sets it up."""

import json
import os
import re
import shutil
import subprocess
from colorsys import rgb_to_hsv
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from PIL import ImageGrab

from submitter.testing import after, eventually
from tests.helpers import REPOSITORY, SUBMIT

from .conftest import HERE, LOCAL_OPTIONS, OK, REAL

FOLDER = REPOSITORY / ".meshroom-window"
"""It has the window's Python, and gets the screenshots."""
SIZE = (1400, 620)
SUBMIT_BUTTON = "\ueb9b"
HUES = {"blue": 207, "orange": 36, "green": 122, "red": 4}
STATUS_BAR_HEIGHT = 26
SETTINGS = f"""[%General]
windowWidth={SIZE[0]}
windowHeight={SIZE[1]}
[UILayout]
showImageViewer=false
showViewer3D=false
showImageGallery=false
"""


def scratch_copy(checkout, folder):
    """Copy Meshroom without its 3D viewer, for which PySide6's wheel lacks a library, and without web addresses."""
    root = shutil.copytree(checkout, folder, ignore=shutil.ignore_patterns(".git"))
    edits = {
        "meshroom/ui/qml/WorkspaceView.qml": (r"(?s)(id: panel3dViewerComponent\n).*?(\n {8}\})", r"\1 Item {}\2"),
        "meshroom/ui/app.py": (r'("onlineUrl": )"[^"]*"', r'\1""'),
    }
    for name, (pattern, replacement) in edits.items():
        text, count = re.subn(pattern, replacement, (root / name).read_text())
        assert count, f"{checkout} is not Meshroom 2025.1.0"
        (root / name).write_text(text)
    return root


@contextmanager
def started(*argv, **options):
    with subprocess.Popen(list(map(str, argv)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Window:
    def __init__(self, display, probe, process):
        self._display, self._probe, self._process = display, probe, process

    def texts(self):
        assert self._process.poll() is None, "Meshroom has exited"
        return json.loads(self._probe.read_text()) if self._probe.exists() else []

    def shows(self, part):
        return any(part in text for text, _, _ in self.texts())

    def place_of(self, wanted):
        """Of several with this text, take the leftmost: a node, and not the title of its settings."""
        return min(eventually(lambda: [place for text, *place in self.texts() if text == wanted], repr(wanted), 60))

    def click(self, text):
        x, y = self.place_of(text)
        argv = ["xdotool", "mousemove", "--sync", str(x), str(y), "click", "1", "mousemove", "500", "15"]
        subprocess.run(argv, env={**os.environ, "DISPLAY": self._display}, check=True)

    def colour_of(self, node):
        """Read the bar under a node's name from the screen."""
        (x, y), screen = self.place_of(node), ImageGrab.grab(xdisplay=self._display).convert("RGB")
        below = [rgb_to_hsv(*screen.getpixel((x - 10, y + down))) for down in range(14, 26)]
        hues = [360 * hue for hue, saturation, value in below if saturation > 0.4 and value > 100]
        return next((name for name, wanted in HUES.items() if any(abs(hue - wanted) < 8 for hue in hues)), "grey")

    def wait_for_colours(self, **colours):
        def matches():
            print(seen := {node: self.colour_of(node) for node in colours})
            return seen == colours

        eventually(matches, f"the colours {colours}", 60, pause_s=0.5)

    def screenshot(self, name):
        without_status_bar = (0, 0, SIZE[0], SIZE[1] - STATUS_BAR_HEIGHT)
        ImageGrab.grab(without_status_bar, xdisplay=self._display).save(FOLDER / f"{name}.png", optimize=True)


@pytest.fixture
def meshroom(open_meshroom, tmp_path, monkeypatch):
    checkouts = [root for root in REAL if (root / "meshroom/ui/qml/Application.qml").exists()]
    assert checkouts, "MESHROOM_ROOT must name a checkout of Meshroom 2025.1.0"
    (tmp_path / "farm.json").write_text(json.dumps({"engine": "local", "options": LOCAL_OPTIONS}))
    monkeypatch.setenv("SUBMIT_ENGINE", str(tmp_path / "farm.json"))
    return open_meshroom(scratch_copy(checkouts[0], tmp_path / "Meshroom"))


@pytest.fixture
def open_window(meshroom, tmp_path):
    def open_it():
        server = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "{}x{}x24".format(*SIZE)]
        display = f":{int(stack.enter_context(started(*server, stdout=subprocess.PIPE)).stdout.readline())}"
        settings = Path(os.environ["XDG_CONFIG_HOME"], "AliceVision/Meshroom.conf")
        settings.parent.mkdir(parents=True)
        settings.write_text(SETTINGS)
        env = {**os.environ, "DISPLAY": display, "LIBGL_ALWAYS_SOFTWARE": "1", "QT_QPA_PLATFORM": "xcb"}
        env |= {"HOME": str(tmp_path), "WINDOW_PROBE": str(probe := tmp_path / "texts.json")}
        env["MESHROOM_NODES_PATH"] += f":{HERE / 'probe'}"
        argv = ["bash", "-c", 'eval "$("$0" meshroom env)" && exec "$@"', SUBMIT, FOLDER / "venv/bin/python"]
        process = stack.enter_context(started(*argv, meshroom.root / "meshroom/ui", meshroom.file, env=env))
        windows.append(Window(display, probe, process))
        return windows[0]

    windows = []
    with ExitStack() as stack:
        yield open_it
        for window in windows:
            window.screenshot("last")


def test_submit_a_failure_a_resume_and_a_refusal(meshroom, open_window):
    project = meshroom.project
    project.write(
        "program.sh", "echo Reading depth maps; [ -e ../../../fixed ] || { echo 'No valid depth map'; exit 1; }"
    )
    meshroom.build(
        Features_1={"type": "Chunked", "count": 3, "script": after("gate")},
        Meshing_1={"type": "Program", "needs": ["Features_1"]},
        Texturing_1={"needs": ["Meshing_1"]},
    )
    window = open_window()

    meshroom.add_to_profile(node_types={"Program": {"slots": 9999}})
    window.wait_for_colours(Features="grey", Meshing="grey", Texturing="grey")
    window.click(SUBMIT_BUTTON)
    eventually(lambda: window.shows("Nothing was submitted.") and window.shows("it asks for 9999"), "the refusal", 60)
    window.place_of("OK")
    window.screenshot("1-refusal")
    window.click("OK")
    window.wait_for_colours(Features="grey", Meshing="red", Texturing="grey")

    meshroom.add_to_profile(node_types={})
    window.click(SUBMIT_BUTTON)
    window.wait_for_colours(Features="orange", Meshing="blue", Texturing="blue")
    window.click("Meshing")
    window.click("Log")
    eventually(lambda: window.shows("waits for Features"), "the reason for waiting", 60)
    window.screenshot("2-submitted")

    project.write("gate", "")
    meshroom.finish("failed")
    window.wait_for_colours(Features="green", Meshing="red", Texturing="grey")
    window.click("Texturing")
    eventually(lambda: window.shows("It is blocked: Meshing"), "the blocked node's log", 60)
    window.click("Meshing")
    eventually(lambda: window.shows("No valid depth map") and window.shows("press Submit"), "the failure's log", 60)
    window.screenshot("3-failure")

    project.write("fixed", "")
    project.cli("resume", "shot.mg", "--detach")
    window.wait_for_colours(Features="green", Meshing="green", Texturing="green")
    window.screenshot("4-resumed")
    assert meshroom.statuses() == {"Features_1": OK * 3, "Meshing_1": OK, "Texturing_1": OK}

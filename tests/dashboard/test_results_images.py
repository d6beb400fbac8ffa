import html
import io
import os
import re
import shutil
import sys

import pytest
from PIL import Image

from submitter.dashboard.app import make_app
from submitter.views import thumbnails
from submitter.views.images import gallery
from tests.views.conftest import png

TOKEN = "a-token-of-some-length"
RED, BLUE = (255, 0, 0), (0, 0, 255)
SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script>alert(1)</script></svg>'


class Pages:
    def __init__(self, project):
        self._client = make_app(str(project.folder / ".submit"), TOKEN).test_client()

    def get(self, address):
        return self._client.get(address, headers={"Authorization": f"Bearer {TOKEN}"}, buffered=True)

    def images(self, address):
        found = re.findall(r'<img src="([^"]*)" alt="([^"]*)"', self.get(address).text)
        return {html.unescape(name): html.unescape(source) for source, name in found}

    def colours(self, address):
        return {name: colour_of(self.get(source).data) for name, source in self.images(address).items()}


def colour_of(data):
    return tuple(round(value / 255) * 255 for value in Image.open(io.BytesIO(data)).convert("RGB").getpixel((0, 0)))


def test_a_run_shows_its_own_images_and_never_a_later_runs(project):
    (project.folder / "source.bmp").write_bytes(png(RED, format="BMP"))
    nodes = {
        "plot": {"command": "cp source.bmp {{ out }}/loss.bmp"},
        "frames": {"chunks": ["a"], "outputs": ["{{ chunk.item }}.bmp"], "command": "cp source.bmp a.bmp"},
        "parts": {
            "chunks": 2,
            "command": "cp source.bmp {{ chunk.out }}/{{ chunk.index }}.bmp; cp source.bmp {{ out }}/all.bmp",
        },
    }
    project.pipeline(nodes)
    project.run()
    project.run()  # This has nothing to do, and so no records of its own.
    project.pipeline({**nodes, "new": {"command": "true"}})
    project.run()
    pages = Pages(project)

    def shown(run):
        paths = ("node?name=plot", "grid", "node?name=parts")
        return {name: colour for path in paths for name, colour in pages.colours(f"/runs/{run}/{path}").items()}

    names = ("loss.bmp", "a.bmp", "all.bmp", "0.bmp", "1.bmp")
    os.utime(project.folder / "a.bmp", (1, 1))  # A new time alone is no change.
    assert shown(1) == shown(2) == shown(3) == dict.fromkeys(names, RED)
    old_address = pages.images("/runs/1/grid")["a.bmp"]

    (project.folder / "source.bmp").write_bytes(png(BLUE, format="BMP"))  # of the same size
    project.run("--force")
    assert (shown(1), shown(2), shown(3), shown(4)) == ({}, {}, {}, dict.fromkeys(names, BLUE))
    assert "1 image cannot be shown: changed or removed" in pages.get("/runs/1/node?name=plot").text
    assert ">changed<" in pages.get(old_address).text
    assert pages.get(old_address.replace("small", "original")).status_code == 404
    project.cli("report", 1, "--html", "old.html")
    assert "data:image" not in (project.folder / "old.html").read_text()


def test_only_recorded_files_are_served_and_never_as_a_document(project):
    odd = os.fsdecode(b"""a b&c#?"'<i>%2e\n\xff.PNG""")
    source = project.folder / "source"
    project.write("source/script.svg", SVG)
    project.write("source/page.png", "<html><script>alert(1)</script>")
    project.write("source/page.html", "<html>")
    (source / odd).write_bytes(png(RED, (3000, 1500)))
    (project.folder / "private.png").write_bytes(png(BLUE))
    command = 'cp source/* {{ out }}; ln -s "$PWD/private.png" {{ out }}/link.png; ln -s private.png named.png'
    project.pipeline({"a": {"command": command, "outputs": ["named.png"]}})
    out = project.run()["nodes"]["a"]["out"]
    shutil.copy(project.folder / "private.png", f"{out}/added.png")
    pages = Pages(project)
    found = pages.images("/runs/1/task?node=a&chunk=0")
    frame = found[odd.encode(errors="replace").decode()]
    assert list(found)[1:] == ["page.png", "script.svg"]

    replies = {size: pages.get(frame.replace("medium", size)) for size in ("small", "medium", "large", "original")}
    assert [Image.open(io.BytesIO(reply.data)).width for reply in replies.values()] == [144, 800, 2560, 3000]
    assert replies["original"].data == (source / odd).read_bytes()
    drawing, fake = pages.get(found["script.svg"]), pages.get(found["page.png"])
    assert (drawing.text, "no preview" in fake.text, "script" in fake.text) == (SVG, True, False)
    download = pages.get(found["page.png"].replace("medium", "original"))
    assert download.mimetype == "application/octet-stream"
    for reply in (drawing, download):
        assert reply.headers["Content-Disposition"].startswith("attachment")
        assert re.fullmatch("default-src 'none';.*; sandbox", reply.headers["Content-Security-Policy"])
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
    for address in ("/runs/1/image?node=a&chunk=0&id=page.html", frame.replace("medium", "huge")):
        assert pages.get(address).status_code == 404


@pytest.fixture
def frames(project):
    """The recorded images of one task, by name."""
    import numpy
    import OpenEXR

    project.write("source/notes.txt", "")
    source = project.folder / "source"
    for suffix in ("jpeg", "tiff", "tga", "gif", "webp", "ppm", "png"):
        (source / f"red.{suffix}").write_bytes(png(RED, format=suffix.upper()))
    ramp = Image.fromarray(numpy.array([[1000] * 32 + [4000] * 32] * 8, dtype="uint16"))
    ramp.save(source / "deep.png")
    light = numpy.full((9, 16, 3), (0.22, 9, 0), dtype="float16")
    OpenEXR.File({"type": OpenEXR.scanlineimage}, {"RGB": light}).write(str(source / "light.exr"))
    project.pipeline({"a": {"command": "cp source/* {{ out }}"}})
    project.run()
    status = project.latest().status()
    return {image.name: image for image in gallery(status, status.nodes["a"], 0, 20).images}


def test_formats_and_limits(frames, monkeypatch):
    def first_pixel(name):
        return Image.open(io.BytesIO(thumbnails.thumbnail(frames[name], "medium").data)).convert("RGB").getpixel((0, 0))

    assert [first_pixel(name) for name in frames if name.startswith("red")] == [pytest.approx(RED, abs=4)] * 7
    assert first_pixel("deep.png") == pytest.approx((64, 64, 64), abs=4)
    assert first_pixel("light.exr") == pytest.approx((128, 255, 0), abs=4)

    one = thumbnails.Embedder().url(frames["red.png"], "small")
    monkeypatch.setattr(thumbnails, "REPORT_BYTES", 2 * len(one) + 1)
    embedder = thumbnails.Embedder()
    assert ([embedder.url(frames["red.png"], "small") for _ in range(3)], embedder.left_out) == ([one, one, None], 1)

    with monkeypatch.context() as patch:
        patch.setattr(thumbnails, "MAX_PIXELS", 100)
        assert [thumbnails.thumbnail(frames[name], "large") for name in ("red.png", "light.exr")] == [None, None]
    monkeypatch.setitem(sys.modules, "PIL.Image", None)  # as without the dashboard extra
    assert thumbnails.thumbnail(frames["red.png"], "large") == (png(RED), "image/png")
    assert thumbnails.thumbnail(frames["red.tiff"], "large") is None

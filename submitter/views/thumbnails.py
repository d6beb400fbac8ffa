"""Makes small copies of recorded images, with Pillow. Without it, small web images are used as they are."""

from __future__ import annotations

import base64
import io
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, BinaryIO, Literal, NamedTuple

from .images import Changed, Image

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

logger = logging.getLogger(__name__)

Size = Literal["small", "medium", "large"]
LONGEST_SIDES: dict[Size, int] = {"small": 144, "medium": 800, "large": 2560}
MAX_PIXELS = 80_000_000
MAX_BYTES_AS_IT_IS = 1 << 20
REPORT_BYTES, REPORT_DECODING_S = 8 << 20, 30.0

# Pillow goes by content, and hands some other formats to programs such as Ghostscript.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "TGA")
_BROWSER_TYPES = {".svg": "svg+xml", ".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"}
# A decoded 8K frame takes hundreds of megabytes, which the allocator then keeps for the thread that decoded it.
_decoders = ThreadPoolExecutor(2)


class Picture(NamedTuple):
    """What a browser can show in an <img>, where even an SVG runs no script and loads nothing."""

    data: bytes
    media_type: str


def thumbnail(image: Image, size: Size) -> Picture | None:
    """Return a copy of at most this size, or None if the file cannot be shown. Raises Changed."""
    if size != "small":
        return _decoders.submit(_make, image, size).result()
    with image.open():
        return _make_small(image)


@lru_cache(maxsize=4096)
def _make_small(image: Image) -> Picture | None:
    return _decoders.submit(_make, image, "small").result()


def _make(image: Image, size: Size) -> Picture | None:
    with image.open() as file:
        if image.suffix != ".svg":
            try:
                return _shrunk(_read_exr(file) if image.suffix == ".exr" else _read(file), LONGEST_SIDES[size])
            except ImportError:
                pass
            except Exception as error:  # Decoders raise errors of many kinds on a damaged file.
                logger.info("%s cannot be shown: %s", image.path, error)
                return None
        if image.suffix in _BROWSER_TYPES and image.size <= MAX_BYTES_AS_IT_IS:
            return Picture(file.read(image.size), f"image/{_BROWSER_TYPES[image.suffix]}")
    return None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has over {MAX_PIXELS:,} pixels")


def _read(file: BinaryIO) -> Pixels:
    import PIL.Image

    pixels = PIL.Image.open(file, formats=_FORMATS)
    _check_size(*pixels.size)
    return pixels


def _read_exr(file: BinaryIO) -> Pixels:
    """Read the first colour layer, or else the first channel, and convert its linear light for a screen."""
    import numpy
    import OpenEXR
    import PIL.Image

    low, high = OpenEXR.File(file, header_only=True).header()["dataWindow"]
    _check_size(*(int(high[axis]) - int(low[axis]) + 1 for axis in (0, 1)))
    file.seek(0)
    layers = {name: channel.pixels for name, channel in OpenEXR.File(file).channels().items()}
    name = min(layers, key=lambda name: (layers[name].ndim < 3, not name.startswith("RGB"), "Combined" not in name))
    step = max(1, max(layers[name].shape) // LONGEST_SIDES["large"])
    linear = numpy.nan_to_num(layers[name][::step, ::step].astype("float32")).clip(0, 1)
    return PIL.Image.fromarray((255 * (linear[..., :3] if linear.ndim == 3 else linear) ** (1 / 2.2)).astype("uint8"))


def _shrunk(pixels: Pixels, side: int) -> Picture:
    from PIL.ImageOps import exif_transpose

    if pixels.mode.startswith(("I", "F")):
        # Sixteen bits, or floats. Pillow would clip them, so they are stretched to the brightest value.
        pixels = pixels.convert("F")
        scale = 255 / (max(pixels.getextrema()) or 1)  # type: ignore[operator]
        pixels = pixels.point(lambda value: value * scale).convert("L")
    elif pixels.mode in ("P", "1"):
        pixels = pixels.convert("RGBA")
    pixels.thumbnail((side, side))
    exif_transpose(pixels, in_place=True)
    pixels.convert("RGBA" if pixels.has_transparency_data else "RGB").save(data := io.BytesIO(), "WEBP", quality=85)
    return Picture(data.getvalue(), "image/webp")


class Embedder:
    """Turns images into data URLs for a report, until their bytes or the time for them are used up."""

    def __init__(self) -> None:
        self._left_bytes, self._left_s = REPORT_BYTES, REPORT_DECODING_S
        self.left_out = 0

    def url(self, image: Image, size: Size) -> str | None:
        began, url = time.monotonic(), None
        with suppress(Changed):
            if self._left_s > 0 and self._left_bytes > 0 and (picture := thumbnail(image, size)):
                url = f"data:{picture.media_type};base64,{base64.b64encode(picture.data).decode()}"
        self._left_s -= time.monotonic() - began
        if url is None or len(url) > self._left_bytes:
            self.left_out += 1
            return None
        self._left_bytes -= len(url)
        return url

"""Frame ranges such as `1001-1100x2,1200`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .text import MAX_ITEMS

_SPAN = re.compile(r"(-?\d{1,12})(?:\s*-\s*(-?\d{1,12})(?:\s*[xX]\s*(\d{1,12}))?)?", re.ASCII)
_TOO_MANY = f"that is over the limit of {MAX_ITEMS:,} items. Use size and block."


@dataclass(frozen=True)
class Frames:
    """Kept as ranges, so that they can be counted before any is listed."""

    spans: tuple[tuple[range, int], ...]
    """Each with the width that it is padded to."""

    @classmethod
    def parse(cls, text: str) -> Frames:
        """Both ends are included, and `0001-0100` keeps its padding. Raises ValueError."""
        if text.count(",") >= MAX_ITEMS:
            raise ValueError(_TOO_MANY)
        frames = cls(tuple(_span(part.strip()) for part in text.split(",")))
        if frames.count() > MAX_ITEMS:
            raise ValueError(_TOO_MANY)
        return frames

    def count(self) -> int:
        """A frame in two ranges counts twice."""
        return sum(len(span) for span, _ in self.spans)

    def items(self) -> list[str]:
        return list(dict.fromkeys(str(frame).zfill(width) for span, width in self.spans for frame in span))


def _span(text: str) -> tuple[range, int]:
    if not (match := _SPAN.fullmatch(text)):
        raise ValueError(f"{text!r} is not a frame range. Write it like 1001-1100, 1-99x2 or 5,7,20-30.")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first or step < 1:
        raise ValueError(f"{text!r} holds no frames. Put the lower end first, with a step of 1 or more.")
    return range(first, last + 1, step), len(match[1]) if match[1].startswith(("0", "-0")) else 0

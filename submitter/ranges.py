"""Reads and writes sets of numbers in the form `0-4,7`."""

from __future__ import annotations

import re
from collections.abc import Iterable

_SPAN = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?(?::([1-9]\d{0,17}))?", re.ASCII)


def format_ranges(numbers: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and number == spans[-1][1] + 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def parse_spans(text: str) -> list[range]:
    """Parse `0-4,7` into ranges, or raise ValueError. A range may have a step, as in `1-9:2`."""
    spans = []
    for part in text.split(",") if text else ():
        match = _SPAN.fullmatch(part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)) if match else None
        if not span:
            raise ValueError(f"{part!r} is not an ascending range. Write it like 3 or 7-9.")
        spans.append(span)
    return spans


def parse_ranges(text: str) -> list[int]:
    return [number for span in parse_spans(text) for number in span]

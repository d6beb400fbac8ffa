"""Sets of numbers written as `0-4,7`."""

from __future__ import annotations

from collections.abc import Iterable


def format_ranges(numbers: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and number == spans[-1][1] + 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def parse_spans(text: str) -> list[range]:
    """Also reads a step, as in `1-9:2`. Raises ValueError for anything else."""
    spans = []
    for part in text.split(",") if text else ():
        bounds, _, step = part.partition(":")
        first, dash, last = bounds.partition("-")
        span = range(int(first), int(last if dash else first) + 1, int(step or 1))
        if not span or span.step < 0:
            raise ValueError(f"{part!r} runs backwards")
        spans.append(span)
    return spans


def parse_ranges(text: str) -> list[int]:
    return [number for span in parse_spans(text) for number in span]

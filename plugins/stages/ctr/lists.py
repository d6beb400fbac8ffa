"""Splitting the cells of a click log that hold several values."""

from __future__ import annotations

SEPARATORS = ("|", ";", ",", " ")
"""Those least likely to occur inside a list's item come first."""


def split_list(cell: str, separator: str) -> list[str]:
    """Return the distinct items of a cell such as `a|b` or `["a", "b"]`, in order. An empty list has the item ``."""
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        cell = cell[1:-1]
    items = (item.strip().strip("\"'") for item in cell.split(separator))
    return sorted(set(filter(None, items))) or [""]


def find_separator(values: list[str]) -> str:
    """Choose what separates the items of a column of lists."""
    counts = {mark: sum(mark in value for value in values) for mark in SEPARATORS}
    # A mark in a few cells only is part of an item, if another one is common.
    return next(mark for mark, count in counts.items() if 10 * count >= max(counts.values()))

"""Reading the numbers and the lists that a column's cells hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import compute

from ..arrays import Array, Int32s

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "?")
UNITS = r"^[$€£¥]\s*|\s*[$€£¥%]$"
ACCOUNTANTS_MINUS = r"^\((.+)\)$|^(.+)-$"
NUMBER = r"^[-+]?((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?$|^[-+]?inf(inity)?$"
GROUP_MARKS = {".": "[, '\u2019]", ",": "[. '\u2019]"}
"""For each decimal mark, what may stand between thousands."""
SEPARATORS = ("|", ";", ",", " ")
"""Those least likely to occur inside a list's item come first."""


class Cells(Protocol):
    """A dictionary-encoded column of text. Row `r` holds `values[codes[r]]`."""

    @property
    def values(self) -> list[str]: ...

    @property
    def codes(self) -> Int32s: ...

    def refuse(self, bad_rows: Array, cause: Callable[[str], str], remedy: str) -> None:
        """Raise an `InputError` for the first row that `bad_rows` marks, if there is one."""


def parse_numbers(values: list[str], decimal_mark: str) -> tuple[Array, Array]:
    """Return each value as a number or NaN, and whether it is text: neither a number nor a word for a missing one."""
    text = compute.utf8_lower(compute.utf8_normalize(pa.array(values, pa.large_string()), "NFKC"))
    is_missing = compute.is_in(text, pa.array(MISSING, pa.large_string()))
    text = compute.replace_substring(compute.replace_substring_regex(text, UNITS, ""), "\u2212", "-")
    text = compute.replace_substring_regex(text, ACCOUNTANTS_MINUS, r"-\1\2")
    group = GROUP_MARKS[decimal_mark]
    is_number = compute.match_substring_regex(text, NUMBER.format(group=group, mark=f"[{decimal_mark}]"))
    digits = compute.replace_substring_regex(compute.if_else(is_number, text, None), group, "")
    numbers = compute.replace_substring(digits, decimal_mark, ".").cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False), ~compute.or_(is_number, is_missing).to_numpy(zero_copy_only=False)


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

"""Reading cells as text or as numbers, with one spelling for each value."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import compute

from ..arrays import Array, Int32s

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", "-"})
"""The words for a missing number, in lower case."""
TRUTH = {"false": "0", "no": "0", "true": "1", "yes": "1"}
GROUP_MARKS = {".": "[, '\u2019]", ",": "[. '\u2019]"}
"""For each decimal mark, what may stand between thousands."""

_FLOAT_SPELLING = re.compile(r"-?\d{1,20}\.0+|-?\d(\.\d{1,30})?[eE]\+[01]?\d")
_UNITS = r"^[$€£¥]\s*|\s*[$€£¥%]$"
_ACCOUNTANTS_MINUS = r"^\((.+)\)$|^(.+)-$"
_NUMBER = r"^[-+]?((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?$|^[-+]?inf(inity)?$"


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def as_text(cells: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """Write cells of any type as a CSV file would hold them."""
    if is_list(cells.type):
        cells = compute.binary_join(cells.cast(pa.list_(pa.string())), "|")
    return cells.cast(pa.string()).fill_null("")


def encode_text(cells: pa.ChunkedArray) -> tuple[pa.Array, Int32s]:
    """Return the values in order of appearance, and which one each cell holds. Two spellings give two equal values."""
    encoded = as_text(cells).dictionary_encode().combine_chunks()
    values = encoded.dictionary
    is_odd = compute.invert(compute.match_substring_regex(values, r"^[\w:/@-]*$"))
    plain = pa.array(map(plain_cell, values.filter(is_odd).to_pylist()), pa.string())
    return compute.replace_with_mask(values, is_odd, plain), encoded.indices.to_numpy()


def plain_cell(text: str) -> str:
    """Normalise a cell, so that a value has one spelling whichever program saved it."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] == '"':  # Arrow keeps the quotes after a space, as in `a, "b"`
        text = text[1:-1]
    # macOS stores an accent apart from its letter, and web pages have no-break spaces.
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    # pandas saves 3 as 3.0 if its column has a gap, and R 100000 as 1e+05.
    if _FLOAT_SPELLING.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text


def as_numbers(cells: pa.ChunkedArray | pa.Array) -> tuple[Array, Array]:
    """Return each cell as a number or NaN, and whether it is unclear: neither a number nor a word for a missing one."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        numbers = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return numbers, np.zeros(len(numbers), bool)
    text = compute.utf8_lower(compute.utf8_trim(as_text(cells), ' \t\xa0"'))
    text = compute.coalesce(pa.array(TRUTH.values()).take(compute.index_in(text, pa.array(list(TRUTH)))), text)
    with_point = parse_numbers(text, ".")
    if not compute.any(compute.match_substring(text, ",")).as_py():
        return with_point
    # 1,234 is read only if another cell shows what the comma means.
    (numbers, is_text), (others, other_is_text) = sorted([with_point, parse_numbers(text, ",")], key=_text_count)
    is_doubtful = (numbers != others) & ~np.isnan(numbers) & (is_text.sum() == other_is_text.sum())
    return np.where(is_doubtful, np.nan, numbers), is_text | is_doubtful


def parse_numbers(cells: list[str] | pa.ChunkedArray | pa.Array, decimal_mark: str) -> tuple[Array, Array]:
    """Return each cell as a number or NaN, and whether it is text: neither a number nor a word for a missing one."""
    text = pa.array(cells, pa.large_string()) if isinstance(cells, list) else cells
    text = compute.utf8_lower(compute.utf8_normalize(text, "NFKC"))
    is_missing = compute.is_in(text, pa.array(MISSING, text.type))
    text = compute.replace_substring(compute.replace_substring_regex(text, _UNITS, ""), "\u2212", "-")
    text = compute.replace_substring_regex(text, _ACCOUNTANTS_MINUS, r"-\1\2")
    group = GROUP_MARKS[decimal_mark]
    is_number = compute.match_substring_regex(text, _NUMBER.format(group=group, mark=f"[{decimal_mark}]"))
    digits = compute.replace_substring_regex(compute.if_else(is_number, text, None), group, "")
    numbers = compute.replace_substring(digits, decimal_mark, ".").cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False), ~compute.or_(is_number, is_missing).to_numpy(zero_copy_only=False)


def _text_count(reading: tuple[Array, Array]) -> int:
    return int(reading[1].sum())

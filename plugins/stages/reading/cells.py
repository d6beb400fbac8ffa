"""Reading cells as text or as numbers, with one spelling for each value."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import compute

from ..arrays import Array, Int32s
from .header import NUMBER

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"})
"""The words for a missing number, in lower case."""
TRUTH = {"false": "0", "no": "0", "true": "1", "yes": "1"}

_FLOAT_SPELLING = re.compile(r"-?\d{1,20}\.0+|-?\d(\.\d{1,30})?[eE]\+[01]?\d")
_GROUP_SPACE = "[ '\xa0\u202f](\\d{3})\\b"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"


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
    text = compute.replace_substring(text, "\u2212", "-")
    text = compute.replace_substring_regex(text, _GROUP_SPACE, r"\1")
    if compute.any(compute.match_substring_regex(text, r"\.\d{3},")).as_py():  # as in 1.234,5
        text = compute.replace_substring_regex(text, r"\.(\d{3})\b", r"\1")
    text = compute.coalesce(pa.array(TRUTH.values()).take(compute.index_in(text, pa.array(list(TRUTH)))), text)
    # 1,234 is read only if another cell shows what the comma means.
    has_comma, has_point = compute.match_substring(text, ","), compute.any(compute.match_substring(text, ".")).as_py()
    is_grouped = compute.match_substring_regex(text, _THOUSANDS)
    if compute.any(compute.and_not(has_comma, is_grouped)).as_py():
        text = text if has_point else compute.replace_substring(text, ",", ".")
    elif has_point or compute.any(compute.match_substring_regex(text, ",.*,")).as_py():
        text = compute.replace_substring(text, ",", "")
    is_number = compute.match_substring_regex(text, f"^{NUMBER.pattern}$")
    is_clear = compute.or_(is_number, compute.is_in(text, pa.array(list(MISSING))))
    numbers = compute.if_else(is_number, text, None).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False), ~is_clear.to_numpy(zero_copy_only=False)

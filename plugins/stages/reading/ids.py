"""Coding node ids as 32-bit numbers, so that millions of them need no Python objects."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import compute

from ..arrays import Array, Int32s
from ..graph import encode_ids
from .cells import as_text, encode_text
from .table_file import TableFile

OWN_CODES = 1 << 26
"""Whole numbers below this are their own codes. It bounds the size of an array that codes index."""
PLAIN_NUMBER = r"^(0|[1-9][0-9]{0,8})$"
FLOAT_SPELLING = r"^([0-9]{1,8}\.0+|[0-9]\.[0-9]+e\+0[0-7])$"
"""Small whole numbers as pandas and numpy.savetxt may write them."""
EMPTY = -1
"""The code of an empty cell."""


def id_type(table: TableFile, position: int) -> pa.DataType:
    """Return the type to ask for when reading a column of ids. Integers are much faster than text."""
    return pa.int32() if all(re.match(PLAIN_NUMBER, cell) for cell in table.sample[position]) else pa.string()


class Ids:
    """The node ids seen so far. A small number is its own code, and `texts[n]` has the code `-1 - n`.

    So codes can index an array of length `code_count` from both its ends.
    """

    def __init__(self) -> None:
        self.texts = pa.array([""])
        self.lowest, self.highest = OWN_CODES, -1
        """The range of the ids that are their own codes."""

    @property
    def code_count(self) -> int:
        return self.highest + 1 + len(self.texts)

    def encode(self, cells: pa.ChunkedArray) -> Int32s:
        """Return the code of each cell's id. For text, the time this takes includes that for the known `texts`."""
        numbers = _as_integers(cells)
        if numbers is not None and (lowest := int(numbers.min())) >= 0 and (highest := int(numbers.max())) < OWN_CODES:
            self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)
            return np.asarray(numbers, np.int32)
        # Most cells of a large file hold a known text, and so are hashed only once.
        found = compute.index_in(cells := as_text(cells), self.texts)
        codes: Int32s = -1 - found.fill_null(0).to_numpy()
        if found.null_count:
            is_new = found.is_null()
            codes[is_new.to_numpy()] = self._encode_new(cells.filter(is_new))
        return codes

    def _encode_new(self, cells: pa.ChunkedArray) -> Int32s:
        values, indices = encode_text(cells)
        is_number = compute.match_substring_regex(values, PLAIN_NUMBER)
        codes: Int32s = compute.if_else(is_number, values, str(OWN_CODES)).cast(pa.int32()).to_numpy().copy()
        is_text = codes >= OWN_CODES
        if not is_text.all():
            self.encode(pa.chunked_array([codes[~is_text]]))
        merged = pa.concat_arrays([self.texts, values.filter(is_text)]).dictionary_encode()
        codes[is_text] = -1 - merged.indices[len(self.texts) :].to_numpy()
        self.texts = merged.dictionary
        return codes[indices]

    def count_from(self, first: int, count: int) -> Int32s:
        """Return the codes of `count` consecutive numbers."""
        return self.encode(pa.chunked_array([np.arange(first, first + count)]))

    def decode(self, codes: Array) -> pa.Array:
        numbers = pa.array(codes).cast(pa.string())
        return compute.if_else(codes < 0, self.texts.take(np.maximum(-1 - codes, 0)), numbers)

    def text(self, code: int) -> str:
        return str(self.texts[-1 - int(code)] if code < 0 else code)

    def spelled_numbers(self) -> tuple[Int32s, Array]:
        """Return the codes and the values of the texts that are whole numbers, being large or padded with zeros."""
        is_number = compute.match_substring_regex(self.texts, "^[0-9]{1,19}$")
        codes = -1 - np.flatnonzero(is_number.to_numpy(zero_copy_only=False))
        return codes.astype(np.int32), self.texts.filter(is_number).cast(pa.uint64()).to_numpy()

    def in_order(self, codes: Int32s) -> Int32s:
        """Sort codes by their ids: numbers first, and then texts by length and spelling, which suits large numbers."""
        texts = pa.table({"text": self.texts, "length": compute.binary_length(self.texts)})
        positions = compute.sort_indices(texts, [("length", "ascending"), ("text", "ascending")])
        order = -1 - positions.to_numpy().astype(int)
        return np.concatenate([np.sort(codes[codes >= 0]), order[np.isin(order, codes[codes < 0])]], dtype=np.int32)

    def stored(self, codes: Int32s) -> Array:
        """Return the ids in the form that `Graph.encoded_ids` has."""
        if compute.any(compute.match_substring_regex(self.texts, r'["\\\x00-\x1f]')).as_py():
            return encode_ids(self.decode(codes).to_pylist())
        joined = compute.binary_join(pa.ListArray.from_arrays([0, len(codes)], self.decode(codes)), '", "')
        return np.frombuffer(b'["' + joined[0].as_buffer().to_pybytes() + b'"]', np.uint8)


def _as_integers(cells: pa.ChunkedArray) -> Array | None:
    """Return the cells as integers if they all are, even if they were saved as floats."""
    with suppress(pa.ArrowInvalid):  # a fraction
        may_be_floats = cells.type == pa.string() and re.match(FLOAT_SPELLING, str(cells[0]))
        if may_be_floats and compute.all(compute.match_substring_regex(cells, FLOAT_SPELLING)).as_py():
            cells = cells.cast(pa.float64())
        if pa.types.is_floating(cells.type):
            cells = cells.cast(pa.int64())
    return np.asarray(cells.to_numpy()) if pa.types.is_integer(cells.type) and not cells.null_count else None

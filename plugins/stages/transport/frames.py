"""How a message is laid out: a fixed prefix, the header and the arrays' layouts as JSON, then each array's bytes.

Layouts repeat from one message to the next, so they are kept apart from the header, and translated only once.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Header = Mapping[str, Any]
Arrays = Mapping[str, NDArray[Any]]
ResultT = TypeVar("ResultT")
Reading: TypeAlias = Generator[memoryview, None, ResultT]
"""A parser that does no I/O. It yields buffers, never empty, and is resumed when each holds the next bytes."""
Layout = tuple[str, np.dtype[Any], tuple[int, ...]]
"""An array's name, type and shape."""
Allocate = Callable[[int, tuple[int, ...], np.dtype[Any]], NDArray[Any]]
"""Gives the contiguous array to receive into, from a request's number, a shape and a type."""

KINDS = ("request", "part", "reply", "error", "rejected")
PREFIX = struct.Struct("<BQII")
"""The kind's index, the request's number, and the lengths of the header and layouts. An empty header is left out."""
MAX_MESSAGE_BYTES = 1 << 30
MAX_ENVELOPE_BYTES = 1 << 16
MAX_ARRAYS = 256
_MAX_DIMENSIONS = 64
_CACHED_LAYOUTS = 64

# A fixed list, so that no peer's text reaches NumPy's parser and no array can hold objects.
_DTYPES = {np.dtype(code).str: np.dtype(code) for code in "?bBhHiIlLefd"}
_TYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class BadMessage(ValueError):
    """A message breaks the format or a size limit."""


@dataclass(frozen=True)
class Message:
    """A small JSON header, and arrays by name."""

    header: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)


def encode(kind: str, number: int, header: Header | None, arrays: Arrays | None, max_bytes: int) -> list[memoryview]:
    """Turn a message into the buffers to send. Contiguous arrays are not copied."""
    arrays = arrays or {}
    header_text = _to_json(dict(header)).encode() if header else b""
    layouts_text, total = _format_layouts(*[(name, array.dtype, array.shape) for name, array in arrays.items()])
    _check_size("header", len(header_text) + len(layouts_text), MAX_ENVELOPE_BYTES)
    _check_size("message", total, max_bytes)
    prefix = PREFIX.pack(KINDS.index(kind), number, len(header_text), len(layouts_text))
    return [memoryview(prefix + header_text + layouts_text), *map(_bytes_of, arrays.values())]


def read_message(max_bytes: int, allocate: Allocate | None = None) -> Reading[tuple[str, int, Message]]:
    """Read the kind, the request's number and the message. Sizes are checked before memory is taken for them."""
    yield (prefix := memoryview(bytearray(PREFIX.size)))
    kind, number, header_bytes, layouts_bytes = PREFIX.unpack(prefix)
    if kind >= len(KINDS) or not layouts_bytes:
        raise BadMessage("it does not begin as a message does")
    _check_size("header", header_bytes + layouts_bytes, MAX_ENVELOPE_BYTES)
    yield (envelope := memoryview(bytearray(header_bytes + layouts_bytes)))
    header = _parse_json(envelope[:header_bytes], dict) if header_bytes else {}
    layouts, total = _parse_layouts(envelope[header_bytes:].tobytes())
    _check_size("message", total, max_bytes)
    arrays = {}
    for name, dtype, shape in layouts:
        try:
            array = arrays[name] = allocate(number, shape, dtype) if allocate else np.empty(shape, dtype)
        except ValueError:
            raise BadMessage(f"array {name[:40]!r} has an impossible shape") from None
        if array.size:
            yield _bytes_of(array)
    return KINDS[kind], number, Message(header, arrays)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return np.frombuffer(array.ravel(), np.uint8).data


@lru_cache(_CACHED_LAYOUTS)
def _format_layouts(*layouts: Layout) -> tuple[bytes, int]:
    """Return the layouts as JSON, and the arrays' total size."""
    for name, dtype, _ in layouts:
        if dtype not in _TYPE_NAMES:
            raise BadMessage(f"array {name!r} has type {dtype}; only booleans, integers and floats can be sent")
    text = _to_json([(name, _TYPE_NAMES[dtype], shape) for name, dtype, shape in layouts])
    return text.encode(), _total_bytes(layouts)


@lru_cache(_CACHED_LAYOUTS)
def _parse_layouts(text: bytes) -> tuple[tuple[Layout, ...], int]:
    """Return the layouts, and the arrays' total size."""
    layouts = tuple(map(_checked_layout, _parse_json(text, list)))
    if len({name for name, _, _ in layouts}) < len(layouts):
        raise BadMessage("two arrays have the same name")
    return layouts, _total_bytes(layouts)


def _checked_layout(layout: object) -> Layout:
    match layout:
        case [str(name), str(type_name), list(shape)] if type_name in _DTYPES and len(shape) <= _MAX_DIMENSIONS:
            if all(type(length) is int and 0 <= length < 1 << 63 for length in shape):
                return name, _DTYPES[type_name], tuple(shape)
    raise BadMessage("an array is not described as [name, numeric type, shape]")


def _total_bytes(layouts: tuple[Layout, ...]) -> int:
    if len(layouts) > MAX_ARRAYS:
        raise BadMessage(f"{len(layouts):,} arrays are over the limit of {MAX_ARRAYS}")
    # Capped, so that an absurd shape still gives a short complaint.
    return min(sum(math.prod(shape) * dtype.itemsize for _, dtype, shape in layouts), 1 << 64)


def _parse_json(text: bytes | memoryview, expected: type[ResultT]) -> ResultT:
    try:
        value = json.loads(str(text, "utf-8"))
    except (ValueError, RecursionError):
        raise BadMessage("the header or the layouts are not JSON") from None
    if not isinstance(value, expected):
        raise BadMessage("the header is not an object, or the layouts are not a list")
    return value


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise BadMessage(f"a {what} of {size:,} bytes is over the limit of {limit:,}")

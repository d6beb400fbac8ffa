"""How a message is laid out: the length of a JSON envelope, the envelope, then the raw bytes of each array."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Header = Mapping[str, Any]
Arrays = Mapping[str, NDArray[Any]]
ResultT = TypeVar("ResultT")
Reading: TypeAlias = Generator[memoryview, None, ResultT]
"""A parser that does no I/O. It yields buffers, and is resumed when each has been filled with the next bytes."""
Allocate = Callable[[int, list[int], np.dtype[Any]], NDArray[Any]]
"""Gives the contiguous array to receive into, from a request's number, a shape and a type."""

LENGTH_BYTES = 4
MAX_MESSAGE_BYTES = 1 << 30
MAX_ENVELOPE_BYTES = 1 << 16
MAX_ARRAYS = 256
_MAX_DIMENSIONS = 64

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
    layouts, bodies, total = [], [], 0
    for name, array in (arrays or {}).items():
        if not (type_name := _TYPE_NAMES.get(array.dtype)):
            raise BadMessage(f"array {name!r} has type {array.dtype}; only booleans, integers and floats can be sent")
        layouts.append((name, type_name, array.shape))
        total += array.nbytes
        bodies.append(_bytes_of(array))
    envelope = _to_json((kind, number, dict(header or {}), layouts)).encode()
    _check_envelope_size(len(envelope))
    _check_array_sizes(len(bodies), total, max_bytes)
    return [memoryview(len(envelope).to_bytes(LENGTH_BYTES, "little") + envelope), *bodies]


def new_array(_number: int, shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.empty(shape, dtype)


def read_message(max_bytes: int, allocate: Allocate = new_array) -> Reading[tuple[str, int, Message]]:
    """Read the kind, the request's number and the message. Sizes are checked before memory is taken for them."""
    length = int.from_bytes((yield from read_bytes(LENGTH_BYTES)), "little")
    _check_envelope_size(length)
    kind, number, header, layouts = _parse_envelope((yield from read_bytes(length)))
    _check_array_sizes(len(layouts), sum(map(_announced_bytes, layouts)), max_bytes)
    try:
        arrays = {name: allocate(number, shape, _DTYPES[type_name]) for name, type_name, shape in layouts}
    except ValueError:
        raise BadMessage("an array has an impossible shape") from None
    if len(arrays) != len(layouts):
        raise BadMessage("two arrays have the same name")
    for array in arrays.values():
        yield _bytes_of(array)
    return kind, number, Message(header, arrays)


def read_bytes(count: int) -> Reading[bytearray]:
    buffer = bytearray(count)
    yield memoryview(buffer)
    return buffer


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return np.asarray(array).ravel().view(np.uint8).data


def _parse_envelope(envelope: bytearray) -> list[Any]:
    try:
        fields = json.loads(envelope.decode())
    except (ValueError, RecursionError):
        raise BadMessage("the envelope is not JSON") from None
    match fields:
        case [str(), int(number), dict(), list()] if type(number) is int and 0 <= number < 1 << 64:
            return list(fields)
    raise BadMessage("the envelope is not [kind, number, header, arrays]")


def _announced_bytes(layout: object) -> int:
    match layout:
        case [str(), str(type_name), list(shape)] if type_name in _DTYPES:
            if len(shape) <= _MAX_DIMENSIONS and all(type(n) is int and 0 <= n < 1 << 63 for n in shape):
                return int(math.prod(shape)) * _DTYPES[type_name].itemsize
    raise BadMessage("an array is not described as [name, numeric type, shape]")


def _check_envelope_size(size: int) -> None:
    if size > MAX_ENVELOPE_BYTES:
        raise BadMessage(f"a header of {size:,} bytes is over the limit of {MAX_ENVELOPE_BYTES:,}")


def _check_array_sizes(count: int, total_bytes: int, max_bytes: int) -> None:
    if count > MAX_ARRAYS:
        raise BadMessage(f"{count:,} arrays are over the limit of {MAX_ARRAYS}")
    if total_bytes > max_bytes:
        raise BadMessage(f"a message of {total_bytes:,} bytes is over the limit of {max_bytes:,}")

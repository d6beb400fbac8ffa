"""How a message is laid out in frames: a JSON envelope, then the raw bytes of each array."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Header = Mapping[str, Any]
Arrays = Mapping[str, NDArray[Any]]

MAX_MESSAGE_BYTES = 1 << 30
MAX_ENVELOPE_BYTES = 1 << 16
MAX_ARRAYS = 256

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


def encode(kind: str, number: int, header: Header | None, arrays: Arrays | None, max_bytes: int) -> list[Any]:
    """Turn a message into frames. Contiguous arrays are not copied."""
    layouts, bodies = [], []
    for name, array in (arrays or {}).items():
        if not (type_name := _TYPE_NAMES.get(array.dtype)):
            raise BadMessage(f"array {name!r} has type {array.dtype}; only booleans, integers and floats can be sent")
        layouts.append((name, type_name, array.shape))
        bodies.append(array.ravel())
    envelope = _to_json((kind, number, dict(header or {}), layouts)).encode()
    _check_sizes(len(envelope), [body.nbytes for body in bodies], max_bytes)
    return [envelope, *bodies]


def decode(frames: Sequence[memoryview], max_bytes: int) -> tuple[str, int, Message]:
    """Turn frames into the kind, the request's number and the message. Aligned arrays are not copied."""
    envelope, *bodies = frames
    _check_sizes(envelope.nbytes, [body.nbytes for body in bodies], max_bytes)
    try:
        fields = json.loads(str(envelope, "utf-8"))
    except (ValueError, RecursionError):
        raise BadMessage("the envelope is not JSON") from None
    if not isinstance(fields, list) or list(map(type, fields)) != [str, int, dict, list]:
        raise BadMessage("the envelope is not [kind, number, header, arrays]")
    kind, number, header, layouts = fields
    if not 0 <= number < 1 << 64:
        raise BadMessage("the request's number is out of range")
    if len(layouts) != len(bodies):
        raise BadMessage(f"{len(layouts)} arrays were announced and {len(bodies)} arrived")
    arrays = dict(map(_named_array, layouts, bodies))
    if len(arrays) != len(bodies):
        raise BadMessage("two arrays have the same name")
    return kind, number, Message(header, arrays)


def _named_array(layout: Any, body: memoryview) -> tuple[str, NDArray[Any]]:
    if not isinstance(layout, list) or list(map(type, layout)) != [str, str, list] or layout[1] not in _DTYPES:
        raise BadMessage("an array is not described as [name, numeric type, shape]")
    name, dtype, shape = layout[0], _DTYPES[layout[1]], layout[2]
    if not all(type(n) is int and n >= 0 for n in shape) or math.prod(shape) * dtype.itemsize != body.nbytes:
        raise BadMessage(f"the shape of array {name[:40]!r} does not match its {body.nbytes} bytes")
    try:
        array = np.frombuffer(body, dtype).reshape(shape)
    except ValueError:
        raise BadMessage(f"array {name[:40]!r} has an impossible shape") from None
    # ZeroMQ packs small frames at any offset, and compiled kernels assume alignment.
    return name, array if array.flags.aligned and array.flags.writeable else array.copy()


def _check_sizes(envelope_bytes: int, array_bytes: Sequence[int], max_bytes: int) -> None:
    if envelope_bytes > MAX_ENVELOPE_BYTES:
        raise BadMessage(f"a header of {envelope_bytes:,} bytes is over the limit of {MAX_ENVELOPE_BYTES:,}")
    if len(array_bytes) > MAX_ARRAYS:
        raise BadMessage(f"{len(array_bytes):,} arrays are over the limit of {MAX_ARRAYS}")
    if sum(array_bytes) > max_bytes:
        raise BadMessage(f"a message of {sum(array_bytes):,} bytes is over the limit of {max_bytes:,}")

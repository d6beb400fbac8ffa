"""Helpers for Numba kernels, and the hash function that the sampler and the tables share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]  # comes with Numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from numba.np.numpy_support import carray
from numpy.typing import NDArray

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
HALF_WORD = np.uint64(32)


def readonly(element: Any, dimensions: int = 1) -> Any:
    """Return the Numba type of an array argument that may be memory-mapped. Writable arrays match it too."""
    return types.Array(element, dimensions, "C", readonly=True)


def kernel(*argument_types: Any) -> Callable[[FunctionT], FunctionT]:
    """Compile a function that releases the GIL, and cache it on disk.

    A kernel has one signature, so tasks that fill the cache at once all write the same entry.
    """

    def compile_function(function: FunctionT) -> FunctionT:
        try:
            compiled = numba.njit(argument_types, nogil=True, cache=True)(function)
        except (RuntimeError, OSError):  # neither the package nor the user's cache folder is writable
            compiled = numba.njit(argument_types, nogil=True)(function)
        return cast(FunctionT, compiled)

    return compile_function


def _prefetch(_typing: Any, array: Any, offset: Any) -> Any:
    """Start loading the element at a flat `offset` into the CPU cache. For kernels only; any offset is safe."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        first = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(first, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        to_read, into_every_level, as_data = map(cgutils.int32_t, (0, 3, 1))
        instruction = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(instruction, [address, to_read, into_every_level, as_data])

    return types.void(array, types.int64), generate


prefetch = cast(Callable[[Any, Any], None], intrinsic(_prefetch))


def _pointer(_typing: Any, _address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.uint64), generate


_as_pointer = cast(Callable[[Any], Any], intrinsic(_pointer))


@register_jitable
def _array_at(address: np.uint64, shape: Any, dtype: Any) -> Any:
    """View the memory at an address as an array. For kernels only; the caller keeps that memory alive."""
    return carray(_as_pointer(address), shape, dtype)


array_at = cast(Callable[[Any, Any, Any], NDArray[Any]], _array_at)


@register_jitable
def ahead(array: Any, position: int, distance: int = 96) -> Any:
    """Return the element that a kernel's loop will reach `distance` steps later, for use with `prefetch`."""
    return array[min(position + distance, len(array) - 1)]


@kernel(types.uint64)
def mix(value: np.uint64) -> np.uint64:
    """Hash `value`, by taking SplitMix64's output for that state."""
    value += GOLDEN_GAMMA
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel(types.uint64, types.int64)
def below(bits: np.uint64, bound: int) -> np.int64:
    """Scale the high half of `bits` to 0 <= result < bound <= 2**32, without a division."""
    return np.int64(((bits >> HALF_WORD) * np.uint64(bound)) >> HALF_WORD)


def derive_key(*parts: int) -> int:
    """Hash some numbers into the key of a random stream."""
    key = 0
    for part in parts:
        key = int(mix(np.uint64(key ^ part)))
    return key

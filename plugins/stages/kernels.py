"""Compiling with Numba, and the hash that the sampler and the table share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
HALF_WORD = np.uint64(32)


def readonly(element: Any, dimensions: int = 1) -> Any:
    """The type of an array argument that may be memory-mapped. Writable arrays fit it too."""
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


@kernel(types.uint64)
def mix(value: np.uint64) -> np.uint64:
    """SplitMix64's output for the state `value`."""
    value += GOLDEN_GAMMA
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel(types.uint64, types.int64)
def below(bits: np.uint64, bound: int) -> np.int64:
    """Scale the high half of `bits` to 0 <= result < bound <= 2**32, without a division."""
    return np.int64(((bits >> HALF_WORD) * np.uint64(bound)) >> HALF_WORD)


def derive_key(*parts: int) -> int:
    """The key of a random stream that depends on these numbers alone."""
    key = 0
    for part in parts:
        key = int(mix(np.uint64(key ^ part)))
    return key

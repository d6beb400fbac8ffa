"""How the rows of a trainable table start and learn."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numba import types

from ..arrays import Floats, Keys
from ..kernels import below, derive_key, kernel, mix, readonly

FLOAT_STEPS = 1 << 24


@dataclass(frozen=True)
class Embedding:
    """Makes a table trainable. Every key then has a row, uniform in ±`scale` until it is first pushed to."""

    seed: int = 0
    scale: float = 0.01
    optimiser: Literal["adagrad", "sgd"] = "adagrad"
    learning_rate: float = 0.05
    initial_accumulator: float = 1.0
    """For Adagrad. It keeps the first steps of a rare key small."""

    def initial_rows(self, keys: Keys, width: int) -> Floats:
        """They depend on the seed and the key alone, not on the owner or the order of requests."""
        return _uniform_rows(keys, np.uint64(derive_key(self.seed)), width, self.scale)

    def state_width(self, width: int) -> int:
        return width if self.optimiser == "adagrad" else 0


@kernel(readonly(types.uint64), types.uint64, types.int64, types.float64)
def _uniform_rows(keys: Keys, stream: np.uint64, width: int, scale: float) -> Floats:
    rows = np.empty((len(keys), width), np.float32)
    for index, key in enumerate(keys):
        bits = mix(key) ^ stream
        for column in range(width):
            bits = mix(bits)
            rows[index, column] = scale * (2 * below(bits, FLOAT_STEPS) / FLOAT_STEPS - 1)
    return rows

"""Dropout that depends on a key alone, so that a checkpoint needs no generator state."""

from __future__ import annotations

import numpy as np
import torch
from numba import types
from torch import Tensor

from ..arrays import Floats
from ..kernels import GOLDEN_GAMMA, kernel, mix

_DRAW_STEPS = 1 << 16
_WORDS_AT_A_TIME = 512


def drop(values: Tensor, rate: float, key: int) -> Tensor:
    """Zero each value with the probability `rate`, without rescaling.

    Values that need no gradient may be changed in place.
    """
    if not values.is_cpu:
        generator = torch.Generator(values.device).manual_seed(key)
        return values * torch.empty_like(values).uniform_(generator=generator).ge_(rate)
    if values.requires_grad:
        return values * drop(torch.ones(values.shape), rate, key)
    # On the CPU, PyTorch's generator would take longer than the rest of a step.
    values = values.contiguous()
    _zero_some(values.numpy().reshape(-1), np.uint16(rate * _DRAW_STEPS), np.uint64(key))
    return values


@kernel(types.float32[::1], types.uint16, types.uint64)
def _zero_some(values: Floats, threshold: np.uint16, counter: np.uint64) -> None:
    """Zero each value whose 16-bit random draw is below `threshold`. The inner loops are simple enough to vectorise."""
    words = np.empty(_WORDS_AT_A_TIME, np.uint64)
    draws = words.view(np.uint16)
    for start in range(0, len(values), len(draws)):
        for index in range(len(words)):
            counter += GOLDEN_GAMMA
            words[index] = mix(counter)
        piece = values[start : start + len(draws)]
        for index in range(len(piece)):
            piece[index] *= np.float32(draws[index] >= threshold)

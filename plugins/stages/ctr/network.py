"""The standard network: a factorisation machine."""

from __future__ import annotations

import math

import torch


class FactorisationMachine(torch.nn.Module):
    """A row is a value's own weight, followed by the factors through which it interacts with other values."""

    def __init__(self, click_rate: float) -> None:
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor(math.log(click_rate / (1 - click_rate))))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """From (impression, column, width) to log odds."""
        weights, factors = rows[..., 0], rows[..., 1:]
        pairs = (factors.sum(dim=1).square() - factors.square().sum(dim=1)).sum(dim=1) / 2
        # Pairs grow with the square of the columns, and would otherwise make the first steps overshoot.
        return self.bias + weights.sum(dim=1) + pairs / rows.shape[1]

"""The metric that the click model and link prediction share."""

from __future__ import annotations

import numpy as np

from .arrays import Array


def area_under_curve(labels: Array, scores: Array) -> float:
    """Compute the AUC: the chance that an example with the label 1 scores above one with 0. A tie counts half."""
    _, level = np.unique(scores, return_inverse=True)
    hits, misses = np.bincount(level, labels), np.bincount(level, 1 - labels)
    return float(hits @ (misses.cumsum() - misses / 2) / (hits.sum() * misses.sum()))

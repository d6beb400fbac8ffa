"""Drawing the learning curve."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ..svg import BLUE, ORANGE, svg_document
from .trainer import EpochRecord

PANEL_WIDTH, HEIGHT = 360, 260
LEFT, RIGHT, TOP, BOTTOM = 48, 340, 36, 216
TICKS = 4
Line = tuple[str, str, list[tuple[int, float]]]


def learning_curve_svg(curve: Sequence[EpochRecord], best_epoch: int, metric: str) -> str:
    """Draw the losses and the validation metric by epoch. An R² below zero is drawn as zero."""

    def line(name: str, colour: str, field: str) -> Line:
        points = [(record.epoch, getattr(record, field)) for record in curve]
        return name, colour, [(epoch, max(0, value)) for epoch, value in points if value is not None]

    losses = [line("training loss", BLUE, "train_loss"), line("validation loss", ORANGE, "val_loss")]
    scores = [line(f"validation {metric}", ORANGE, "val_accuracy")]
    highest_loss = math.ceil(max(value for _, _, points in losses for _, value in points)) or 1
    left = _panel(0, losses, highest_loss, len(curve), best_epoch)
    right = _panel(PANEL_WIDTH, scores, 1, len(curve), best_epoch)
    return svg_document("Learning curve", 2 * PANEL_WIDTH, HEIGHT, [*left, *right])


def _panel(shift: int, lines: list[Line], top: float, epochs: int, best_epoch: int) -> Iterator[str]:
    def x(epoch: int) -> str:
        return f"{LEFT + (RIGHT - LEFT) * epoch / epochs:.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * value / top:.1f}"

    yield f'<g transform="translate({shift})">'
    for tick in range(TICKS + 1):
        value, epoch = top * tick / TICKS, epochs * tick // TICKS
        yield f'<path d="M{LEFT} {y(value)}H{RIGHT}" stroke="#ddd"/>'
        yield f'<text x="{LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{value:.3g}</text>'
        yield f'<text x="{x(epoch)}" y="{BOTTOM + 16}" text-anchor="middle">{epoch}</text>'
    yield f'<text x="{LEFT}" y="{BOTTOM + 34}">epoch (dashed: the chosen one, {best_epoch})</text>'
    yield f'<path d="M{x(best_epoch)} {TOP}V{BOTTOM}" stroke="#666" stroke-dasharray="4"/>'
    for index, (name, colour, points) in enumerate(lines):
        path = " ".join(f"{x(epoch)},{y(value)}" for epoch, value in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        yield f'<text x="{LEFT + 110 * index}" y="{TOP - 12}" fill="{colour}">{name}</text>'
    yield "</g>"

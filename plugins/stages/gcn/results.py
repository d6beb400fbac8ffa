"""The output of GCN training: progress lines, the model, predictions, the learning curve and metrics."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, fields
from pathlib import Path

from ..arrays import Floats
from ..graph import NO_LABEL, Graph, Split
from ..storage import replacing, save_archive, write_text
from ..svg import BLUE, ORANGE, svg_document
from ..task_helpers import log
from .trainer import EpochRecord, Trainer

PROGRESS_LINES = 20

PANEL_WIDTH, HEIGHT = 360, 260
LEFT, RIGHT, TOP, BOTTOM = 48, 340, 36, 216
TICKS = 4
Line = tuple[str, str, list[tuple[int, float]]]


def log_progress(record: EpochRecord, epochs: int) -> None:
    if record.epoch % max(1, epochs // PROGRESS_LINES):
        return
    validation = "" if record.val_accuracy is None else f", validation accuracy {record.val_accuracy:.1%}"
    log(f"epoch {record.epoch}/{epochs}: loss {record.train_loss:.4f}{validation}")


def write_results(out: Path, graph: Graph, trainer: Trainer, *, device: str, self_loops: bool) -> None:
    """Write all result files, using the model of the best epoch."""
    best = trainer.best
    if best is None:
        raise ValueError("no epoch has been validated")
    weights = {name: tensor.cpu().numpy() for name, tensor in trainer.best_model.state_dict().items()}
    save_archive(out / "model.npz", "GCN", weights, widths=trainer.widths, classes=graph.classes, self_loops=self_loops)
    probabilities = trainer.predict()
    _write_predictions(out / "predictions.csv", graph, probabilities)
    columns = [field.name for field in fields(EpochRecord)]
    _write_csv(out / "learning_curve.csv", columns, map(astuple, trainer.curve))
    write_text(out / "learning_curve.svg", learning_curve_svg(trainer.curve, best.epoch))

    test = graph.nodes_in(Split.TEST)
    test_accuracy = float((probabilities[test].argmax(axis=1) == graph.labels[test]).mean())
    metrics = {
        "test_accuracy": test_accuracy,
        "val_accuracy": best.val_accuracy,
        "epochs": len(trainer.curve),
        "best_epoch": best.epoch,
        "device": device,
        "generated_data": graph.generated,
    }
    write_text(out / "metrics.json", json.dumps(metrics, indent=2) + "\n")  # written last, since it marks success
    note = " on a generated graph" if graph.generated else ""
    log(f"epoch {best.epoch} is best: validation {best.val_accuracy:.1%}, test {test_accuracy:.1%}{note}")


def _write_predictions(path: Path, graph: Graph, probabilities: Floats) -> None:
    class_names = {NO_LABEL: "", **dict(enumerate(graph.classes))}
    split_names = {split.value: split.name.lower() for split in Split}
    columns = {
        "node": graph.node_ids(),
        "prediction": map(class_names.get, probabilities.argmax(axis=1).tolist()),
        "confidence": map("{:.4f}".format, probabilities.max(axis=1).tolist()),
        "label": map(class_names.get, graph.labels.tolist()),
        "split": map(split_names.get, graph.splits.tolist()),
    }
    _write_csv(path, list(columns), zip(*columns.values(), strict=True))


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with replacing(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
        text.detach()  # flushes, and leaves the file open for `replacing`


def learning_curve_svg(curve: Sequence[EpochRecord], best_epoch: int) -> str:
    """Draw the losses and the validation accuracy by epoch."""

    def line(name: str, colour: str, field: str) -> Line:
        points = [(record.epoch, getattr(record, field)) for record in curve]
        return name, colour, [(epoch, value) for epoch, value in points if value is not None]

    losses = [line("training loss", BLUE, "train_loss"), line("validation loss", ORANGE, "val_loss")]
    accuracy = [line("validation accuracy", ORANGE, "val_accuracy")]
    highest_loss = math.ceil(max(value for _, _, points in losses for _, value in points)) or 1
    left = _panel(0, losses, highest_loss, len(curve), best_epoch)
    right = _panel(PANEL_WIDTH, accuracy, 1, len(curve), best_epoch)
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

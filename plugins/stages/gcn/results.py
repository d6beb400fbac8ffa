"""What a training reports: its progress, and then model, predictions, learning curve and metrics."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields
from pathlib import Path

from ..arrays import Floats
from ..graph import NO_LABEL, Graph, Split
from ..log import log
from ..storage import replacing, save_archive, write_text
from .plot import learning_curve_svg
from .trainer import EpochRecord, Trainer

PROGRESS_LINES = 20


def log_progress(record: EpochRecord, epochs: int) -> None:
    if record.epoch % max(1, epochs // PROGRESS_LINES):
        return
    validation = "" if record.val_accuracy is None else f", validation accuracy {record.val_accuracy:.1%}"
    log(f"epoch {record.epoch}/{epochs}: loss {record.train_loss:.4f}{validation}")


def write_results(out: Path, graph: Graph, trainer: Trainer, *, device: str, self_loops: bool) -> None:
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
    write_text(out / "metrics.json", json.dumps(metrics, indent=2) + "\n")  # last: it marks success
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

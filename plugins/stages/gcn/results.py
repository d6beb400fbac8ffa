"""The output of graph training: progress lines, predictions, the learning curve and metrics."""

from __future__ import annotations

import json
from dataclasses import astuple
from pathlib import Path

import torch

from ..arrays import Floats
from ..csv_output import PREDICTIONS_FILE, write_columns
from ..graph import Graph, Split
from ..storage import write_text
from ..task_helpers import log
from .learning_curve import learning_curve_svg
from .objectives import OBJECTIVES, Columns, Objective
from .trainer import EpochRecord, Trainer

PROGRESS_LINES = 20
SPLIT_NAMES = [split.name.lower() for split in Split]


def log_progress(record: EpochRecord, epochs: int, objective: Objective) -> None:
    if record.epoch % max(1, epochs // PROGRESS_LINES):
        return
    score = record.val_accuracy
    validation = "" if score is None else f", validation {objective.title} {objective.describe(score)}"
    log(f"epoch {record.epoch}/{epochs}: loss {record.train_loss:.4f}{validation}")


def write_results(out: Path, graph: Graph, trainer: Trainer, *, device: str) -> None:
    """Write the predictions, the learning curve and the metrics, using the model of the best epoch."""
    best, objective = trainer.best, trainer.objective
    if best is None:
        raise ValueError("training has not finished")
    predictions = trainer.predict()
    if graph.task == "link":
        write_columns(out / PREDICTIONS_FILE, _pair_predictions(graph, objective, predictions))
    else:
        write_columns(out / PREDICTIONS_FILE, node_predictions(graph, objective, predictions, slice(None)))
    names = ("epoch", "train_loss", "val_loss", f"val_{objective.metric}")
    curve = zip(*map(astuple, trainer.curve), strict=True)
    write_columns(out / "learning_curve.csv", dict(zip(names, curve, strict=True)))
    write_text(out / "learning_curve.svg", learning_curve_svg(trainer.curve, best.epoch, objective.title))

    test = objective.examples(graph, Split.TEST)
    test_score = objective.score(predictions[test.nodes], test) if len(test.nodes) else None
    metrics = {
        f"test_{objective.metric}": test_score,
        f"val_{objective.metric}": best.val_accuracy,
        "epochs": len(trainer.curve),
        "best_epoch": best.epoch,
        "device": device,
        "generated_data": graph.generated,
        **({"label_transform": graph.transform} if graph.transform else {}),
    }
    write_text(out / "metrics.json", json.dumps(metrics, indent=2) + "\n")  # written last, since it marks success
    scores = (
        f"no {split} labels" if score is None else f"{split} {objective.title} {objective.describe(score)}"
        for split, score in (("validation", best.val_accuracy), ("test", test_score))
    )
    log(f"keeping epoch {best.epoch}: {', '.join(scores)}{' on a generated graph' if graph.generated else ''}")


def node_predictions(graph: Graph, objective: Objective, predictions: Floats, nodes: slice) -> Columns:
    """Put the predictions for some nodes beside their ids, their labels and their splits."""
    return {
        "node": graph.node_ids()[nodes],
        **objective.prediction_columns(predictions),
        # The graph's classes may differ from those that the model was trained on.
        "label": OBJECTIVES[graph.task].of(graph).label_texts(graph.labels[nodes]),
        "split": map(SPLIT_NAMES.__getitem__, graph.splits[nodes]),
    }


def _pair_predictions(graph: Graph, objective: Objective, vectors: Floats) -> Columns:
    """List the held-out pairs, each with the probability of a link."""
    ids = graph.node_ids()
    columns: dict[str, list[object]] = {name: [] for name in ("src", "dst", "probability", "label", "split")}
    for split in (Split.VAL, Split.TEST):
        examples = objective.examples(graph, split)
        assert examples.pairs is not None
        for name, ends in zip(("src", "dst"), examples.pairs.numpy(), strict=True):
            columns[name] += map(ids.__getitem__, examples.nodes[ends])
        log_odds = objective.logits(torch.from_numpy(vectors[examples.nodes]), examples.pairs)
        # In full, since rounding would tie the likeliest pairs.
        columns["probability"] += log_odds.double().sigmoid().tolist()
        columns["label"] += objective.label_texts(examples.labels)
        columns["split"] += [SPLIT_NAMES[split]] * len(examples.labels)
    return dict(columns)

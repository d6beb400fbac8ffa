"""What differs between the tasks: the outputs, the loss, the metric and the columns of the predictions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..arrays import Array, Floats, Int32s
from ..graph import NO_LABEL, Graph, Split
from ..metrics import area_under_curve

Columns = dict[str, Iterable[object]]


@dataclass(frozen=True)
class Examples:
    """The labelled nodes or pairs of one split."""

    nodes: Int32s
    labels: Array
    pairs: Tensor | None = None
    """For link prediction, the two ends of each pair as two rows of positions in `nodes`."""


@dataclass(frozen=True)
class Objective(ABC):
    """A task on a graph. Its fields are stored with the model, since other data may have other labels."""

    classes: list[str]
    transform: str | None = None
    centre: float = 0
    spread: float = 1

    metric: ClassVar[str]
    title: ClassVar[str]

    @classmethod
    def of(cls, graph: Graph) -> Objective:
        return cls(graph.classes)

    def output_width(self, hidden: int) -> int:
        return len(self.classes)

    def examples(self, graph: Graph, split: Split) -> Examples:
        nodes = graph.nodes_in(split)
        return Examples(nodes, graph.labels[nodes])

    def logits(self, outputs: Tensor, pairs: Tensor | None) -> Tensor:
        """Turn the network's rows into what the loss takes: one entry for each label."""
        return outputs

    def targets(self, labels: Tensor) -> Tensor:
        """Turn labels into what the loss takes."""
        return labels

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Floats:
        """Turn the network's rows into probabilities or amounts, with a row for each node."""

    @abstractmethod
    def score(self, predictions: Floats, examples: Examples) -> float:
        """Compute the metric from the predictions for the examples' nodes. Higher is better."""

    def prediction_columns(self, predictions: Floats) -> Columns:
        return vector_columns(predictions)

    @abstractmethod
    def label_texts(self, labels: Array) -> Iterable[str]: ...

    def describe(self, score: float) -> str:
        return f"{score:.4f}"


class Classification(Objective):
    metric = title = "accuracy"

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets)

    def predictions(self, outputs: Tensor) -> Floats:
        return outputs.softmax(dim=1).numpy()

    def score(self, predictions: Floats, examples: Examples) -> float:
        return float((predictions.argmax(axis=1) == examples.labels).mean())

    def prediction_columns(self, predictions: Floats) -> Columns:
        confidence = map("{:.4f}".format, predictions.max(axis=1).tolist())
        return {"prediction": self.label_texts(predictions.argmax(axis=1)), "confidence": confidence}

    def label_texts(self, labels: Array) -> Iterable[str]:
        return ("" if label == NO_LABEL else self.classes[label] for label in labels.tolist())

    def describe(self, score: float) -> str:
        return f"{score:.1%}"


class Regression(Objective):
    """The network predicts amounts in standard units, so that one learning rate suits amounts of any size."""

    metric, title = "r2", "R²"

    @classmethod
    def of(cls, graph: Graph) -> Objective:
        amounts = graph.labels[graph.nodes_in(Split.TRAIN)].astype(np.float64)
        if not len(amounts):
            return cls([], graph.transform)
        return cls([], graph.transform, float(amounts.mean()), float(amounts.std()) or 1)

    def output_width(self, hidden: int) -> int:
        return 1

    def logits(self, outputs: Tensor, pairs: Tensor | None) -> Tensor:
        return outputs.reshape(-1)

    def targets(self, labels: Tensor) -> Tensor:
        return (labels - self.centre) / self.spread

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(logits, targets)

    def predictions(self, outputs: Tensor) -> Floats:
        return (outputs * self.spread + self.centre).numpy()

    def score(self, predictions: Floats, examples: Examples) -> float:
        amounts = examples.labels.astype(np.float64)
        error = np.square(predictions[:, 0] - amounts).mean()
        return float(1 - error / amounts.var()) if amounts.var() else float(not error)

    def prediction_columns(self, predictions: Floats) -> Columns:
        return {"prediction": self.label_texts(predictions[:, 0])}

    def label_texts(self, labels: Array) -> Iterable[str]:
        # A float32 logarithm holds one digit less of the amount.
        amounts, digits = (np.exp(labels.astype(np.float64)), 6) if self.transform == "log" else (labels, 7)
        return ("" if amount != amount else f"{amount:.{digits}g}" for amount in amounts.tolist())


class MultiLabel(Objective):
    metric, title = "f1", "micro-F1"

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, targets)

    def predictions(self, outputs: Tensor) -> Floats:
        return outputs.sigmoid().numpy()

    def score(self, predictions: Floats, examples: Examples) -> float:
        predicted, true = predictions > 0.5, examples.labels == 1
        total = int(predicted.sum() + true.sum())
        return 2 * int((predicted & true).sum()) / total if total else 1

    def prediction_columns(self, predictions: Floats) -> Columns:
        probabilities = {f"p({name})": map("{:.4f}".format, predictions[:, n]) for n, name in enumerate(self.classes)}
        return {"prediction": self.label_texts(predictions > 0.5), **probabilities}

    def label_texts(self, labels: Array) -> Iterable[str]:
        return ("|".join(self.classes[number] for number in np.flatnonzero(row == 1)) for row in labels)


class LinkPrediction(Objective):
    """The network gives each node a vector. The dot product of two is the log odds that the nodes are linked."""

    metric, title = "auc", "AUC"

    def output_width(self, hidden: int) -> int:
        return hidden

    def examples(self, graph: Graph, split: Split) -> Examples:
        links = graph.links[split]
        nodes, ends = np.unique(np.concatenate([links.present, links.absent]), return_inverse=True)
        linked = np.repeat([1, 0], [len(links.present), len(links.absent)])
        return Examples(nodes, linked, torch.from_numpy(ends.reshape(-1, 2).T))

    def logits(self, outputs: Tensor, pairs: Tensor | None) -> Tensor:
        assert pairs is not None
        return (outputs.index_select(0, pairs[0]) * outputs.index_select(0, pairs[1])).sum(dim=1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, targets)

    def predictions(self, outputs: Tensor) -> Floats:
        return outputs.numpy()

    def score(self, predictions: Floats, examples: Examples) -> float:
        return area_under_curve(examples.labels, self.logits(torch.from_numpy(predictions), examples.pairs).numpy())

    def label_texts(self, labels: Array) -> Iterable[str]:
        return map(str, labels.tolist())


OBJECTIVES: dict[str, type[Objective]] = {
    "classify": Classification,
    "regress": Regression,
    "multilabel": MultiLabel,
    "link": LinkPrediction,
}


def vector_columns(vectors: Floats) -> Columns:
    """Name the entries of the nodes' vectors e0, e1, ..., and print them with the digits that tell floats apart."""
    return {f"e{number}": map(str, column) for number, column in enumerate(vectors.T)}

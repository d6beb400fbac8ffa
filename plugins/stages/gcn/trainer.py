"""The training loop. It takes batches and rows from anywhere: files, streams or memory."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from submitter.stage import InputError

from ..arrays import Array, Floats, Int32s
from ..graph import Graph, Split
from ..graph_settings import ALL_NEIGHBOURS, SamplingSettings, TrainingSettings
from ..kernels import derive_key
from ..sampler import Batch, NeighbourSampler
from ..table import RowSource
from ..torch_helpers import rank_and_size, sum_over_workers
from .network import GCN, weigh

WEIGHTS_STREAM, DROPOUT_STREAM = 3, 4


@dataclass(frozen=True)
class Pass:
    """The input for a range of epochs: this worker's batches, and a source of their feature rows."""

    epochs: range
    batches: Callable[[int], Iterable[Batch]]
    rows: RowSource


@dataclass(frozen=True)
class EpochRecord:
    """A point of the learning curve. Epochs count from 1 here, as they do in the log."""

    epoch: int
    train_loss: float
    val_loss: float | None = None
    val_accuracy: float | None = None


class FullNeighbourhoods:
    """Evaluates a model on fixed nodes, with every neighbour."""

    def __init__(self, graph: Graph, nodes: Int32s, sampling: SamplingSettings) -> None:
        loops = sampling.self_loops
        sampler = NeighbourSampler(graph.adjacency, [ALL_NEIGHBOURS] * sampling.hops, self_loops=loops)
        batch = sampler.sample(nodes)
        self._inputs = batch.nodes
        self._blocks = weigh(batch, graph.adjacency, self_loops=loops)

    def logits(self, model: GCN, rows: RowSource, batch_size: int) -> Tensor:
        def features(share: slice) -> Tensor:
            return torch.from_numpy(rows.pull(self._inputs[share])).to(model.weights[0].device)

        return model.infer(self._blocks, features, len(self._inputs), batch_size)


class Trainer:
    """Trains a GCN, and keeps the model that did best in validation. `features` must have the rows of all nodes.

    In a `torch.distributed` group of W workers, worker w takes the batches w, w + W, ... of each epoch, and each step
    is one update from W batches. All workers hold the same state after every step.
    """

    def __init__(
        self,
        graph: Graph,
        features: RowSource,
        sampling: SamplingSettings,
        settings: TrainingSettings,
        device: torch.device,
    ) -> None:
        self._graph = graph
        self._features = features
        self._sampling = sampling
        self._settings = settings
        self._device = device
        self._rank, self._workers = rank_and_size()
        self._seed_count = len(graph.nodes_in(Split.TRAIN))
        self.widths = [features.width, *[settings.hidden] * sampling.layers, len(graph.classes)]
        generator = torch.Generator().manual_seed(derive_key(settings.seed, WEIGHTS_STREAM))
        self.model = GCN(self.widths, settings.dropout, generator).to(device)
        self.best_model = copy.deepcopy(self.model)
        self.curve: list[EpochRecord] = []
        self.best: EpochRecord | None = None
        self._optimiser = self.make_optimiser(settings)

    def make_optimiser(self, settings: TrainingSettings) -> torch.optim.Optimizer:
        """Create the optimiser. A subclass may override this; checkpoints need a state that consists of tensors."""
        return torch.optim.Adam(self.model.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean training loss of a batch. A subclass may override this."""
        return functional.cross_entropy(logits, labels)

    def fit(self, current: Pass) -> Iterator[EpochRecord]:
        """Train the remaining epochs of a pass, and yield a record after each. The state may be saved at that point."""
        done = len(self.curve)
        if current.epochs.start > done:
            raise ValueError(f"epoch {done} comes next, but the pass starts at {current.epochs.start}")
        for epoch in range(done, current.epochs.stop):
            loss = self._train_epoch(epoch, current)
            due = (epoch + 1) % self._settings.validate_every == 0 or epoch + 1 == self._sampling.epochs
            record = EpochRecord(epoch + 1, loss, *(self._validate() if due else ()))
            if self._record(record):
                self.best_model.load_state_dict(self.model.state_dict())
            yield record

    def predict(self) -> Floats:
        """Return the best model's class probabilities for every node."""
        nodes = np.arange(self._graph.adjacency.node_count, dtype=np.int32)
        everything = FullNeighbourhoods(self._graph, nodes, self._sampling)
        logits = everything.logits(self.best_model, self._features, self._settings.test_batch_size)
        return logits.softmax(dim=1).cpu().numpy()

    def state(self) -> dict[str, Array]:
        """Return the arrays for a checkpoint. A resumed run needs only these and `curve`."""
        groups = {"model": self.model.state_dict(), "best": self.best_model.state_dict()}
        groups |= {f"optimiser{index}": state for index, state in self._optimiser.state_dict()["state"].items()}
        return {
            f"{group}/{name}": tensor.cpu().numpy().copy()
            for group, tensors in groups.items()
            for name, tensor in tensors.items()
        }

    def restore(self, state: dict[str, Array], curve: Iterable[EpochRecord]) -> None:
        """Continue from the `state` and the `curve` of an earlier attempt."""
        groups: dict[str, dict[str, Tensor]] = {}
        for path, array in state.items():
            group, name = path.split("/")
            groups.setdefault(group, {})[name] = torch.tensor(array)
        self.model.load_state_dict(groups.pop("model"))
        self.best_model.load_state_dict(groups.pop("best"))
        moments = {int(group.removeprefix("optimiser")): tensors for group, tensors in groups.items()}
        self._optimiser.load_state_dict({**self._optimiser.state_dict(), "state": moments})
        self.curve, self.best = [], None
        for record in curve:
            self._record(record)

    def _train_epoch(self, epoch: int, current: Pass) -> float:
        total = torch.zeros((), device=self._device)
        seeds_per_step = self._workers * self._sampling.batch_size
        # Steps are counted from the seeds, so a worker that has run out of batches still joins every exchange.
        steps = range(-(-self._seed_count // seeds_per_step))
        for step, batch in zip_longest(steps, current.batches(epoch)):
            self._optimiser.zero_grad()
            if batch is not None:
                number = step * self._workers + self._rank
                dropout_key = derive_key(self._settings.seed, DROPOUT_STREAM, epoch, number)
                blocks = weigh(batch, self._graph.adjacency, self_loops=self._sampling.self_loops)
                rows = torch.from_numpy(current.rows.pull(batch.nodes)).to(self._device)
                loss = self.loss(self.model(blocks, rows, dropout_key), self._labels(batch.seeds))
                share = len(batch.seeds) / min(seeds_per_step, self._seed_count - step * seeds_per_step)
                torch.autograd.backward(loss * share)
                total += loss.detach() * len(batch.seeds)
            sum_over_workers(self._gradients())
            self._optimiser.step()
        sum_over_workers([total])
        return _check_finite(total.item() / self._seed_count)

    def _gradients(self) -> list[Tensor]:
        gradients = []
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        return gradients

    @cached_property
    def _validation(self) -> tuple[FullNeighbourhoods, Tensor]:
        """The neighbourhoods and labels of this worker's share of the validation nodes."""
        nodes = self._graph.nodes_in(Split.VAL)[self._rank :: self._workers]
        return FullNeighbourhoods(self._graph, nodes, self._sampling), self._labels(nodes)

    def _validate(self) -> tuple[float, float]:
        """Return the validation loss and accuracy over all workers."""
        neighbourhoods, labels = self._validation
        sums = torch.tensor([0, 0, len(labels)], dtype=torch.float64)
        if len(labels):
            logits = neighbourhoods.logits(self.model, self._features, self._settings.test_batch_size)
            sums[0] = functional.cross_entropy(logits, labels, reduction="sum").item()
            sums[1] = (logits.argmax(dim=1) == labels).sum().item()
        sum_over_workers([sums])
        loss, correct, count = sums.tolist()
        return _check_finite(loss / count), correct / count

    def _record(self, record: EpochRecord) -> bool:
        """Extend the curve, and say whether this is the best epoch so far."""
        self.curve.append(record)
        if record.val_accuracy is None or (self.best and _score(record) <= _score(self.best)):
            return False
        self.best = record
        return True

    def _labels(self, nodes: Int32s) -> Tensor:
        return torch.from_numpy(self._graph.labels[nodes]).to(self._device, torch.int64)


def _check_finite(loss: float) -> float:
    if not math.isfinite(loss):
        remedy = "Lower `learning_rate`, or let `prepare` scale the features."
        raise InputError(f"training diverged: the loss is {loss}", remedy)
    return loss


def _score(record: EpochRecord) -> tuple[float, float]:
    """Rank an epoch by its validation accuracy. In a tie, the lower loss wins."""
    return record.val_accuracy or 0, -(record.val_loss or 0)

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
from torch import Tensor, nn

from submitter.stage import InputError

from ..arrays import Array, Floats, Int32s
from ..graph import Graph, Split
from ..graph_settings import DEFAULT_HEADS, SamplingSettings, TrainingSettings
from ..kernels import derive_key
from ..sampler import Batch, epoch_sampler
from ..table import RowSource, Table
from ..torch_helpers import rank_and_size, sum_over_workers
from .blocks import TensorBatch, label_tensor
from .checkpoint import NodeEmbeddings
from .inference import Inference
from .network import GAT, GCN, BuiltInNetwork, GraphSAGE, Network
from .objectives import OBJECTIVES, Examples
from .own_network import check_plain_network, create_own_network, switch_off_caches

WEIGHTS_STREAM, DROPOUT_STREAM = 3, 4
BEST_EMBEDDINGS = "embeddings/best"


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
    """The task's metric, which for tasks other than `classify` is R², micro-F1 or AUC."""


class Trainer:
    """Trains a network, and keeps the model that did best in validation. `features` must have the rows of all nodes.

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
        self.objective = OBJECTIVES[graph.task].of(graph)
        outputs = self.objective.output_width(settings.hidden)
        self.widths = [features.width, *[settings.hidden] * sampling.layers, outputs]
        torch.manual_seed(derive_key(settings.seed, WEIGHTS_STREAM))
        self.model = self.build_network().to(device)
        switch_off_caches(self.model)
        check_plain_network(self.model, self.widths, device)
        self.best_model = copy.deepcopy(self.model)
        self.best_embeddings: Floats | None = None
        """Where embeddings stand in for features, those that go with `best_model`. Only the first worker has them."""
        self.curve: list[EpochRecord] = []
        self.best: EpochRecord | None = None
        self._optimiser = self.make_optimiser(settings)

    def build_network(self) -> nn.Module:
        """Create the network. A subclass may override this; `widths` has each layer's size, from input to output."""
        settings = self._settings
        common = self.widths, settings.dropout, torch.default_generator
        match settings.network:
            case "gcn":
                return GCN(*common)
            case "sage":
                return GraphSAGE(*common)
            case "gat":
                return GAT(*common, settings.heads or DEFAULT_HEADS)
        return create_own_network(settings, self.widths)

    def make_optimiser(self, settings: TrainingSettings) -> torch.optim.Optimizer:
        """Create the optimiser. A subclass may override this; checkpoints need a state that consists of tensors."""
        return torch.optim.Adam(self.model.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean training loss of a batch. A subclass may override this."""
        return self.objective.loss(logits, labels)

    def fit(self, current: Pass) -> Iterator[EpochRecord]:
        """Train the remaining epochs of a pass, and yield a record after each. The state may be saved at that point."""
        done = len(self.curve)
        if current.epochs.start > done:
            raise ValueError(f"epoch {done} comes next, but the pass starts at {current.epochs.start}")
        for epoch in range(done, current.epochs.stop):
            loss = self._train_epoch(epoch, current)
            due = (epoch + 1) % self._settings.validate_every == 0 or epoch + 1 == self._sampling.epochs
            record = EpochRecord(epoch + 1, loss, *(self._validate() if due and self._can_validate else ()))
            if self._record(record):
                self.best_model.load_state_dict(self.model.state_dict())
                if isinstance(self._features, NodeEmbeddings) and self._rank == 0:
                    self.best_embeddings = self._features.pull(self._all_nodes())
            yield record

    def predict(self) -> Floats:
        """Return the best model's predictions for every node: class probabilities, an amount, or for links a vector."""
        return self.objective.predictions(self.outputs(self._all_nodes()))

    def outputs(self, nodes: Int32s, *, hidden: bool = False) -> Tensor:
        """Return the best model's raw outputs for these nodes, or with `hidden` the input of its last layer."""
        learned = self.best_embeddings
        features = self._features if learned is None else Table.from_rows(self._all_nodes(), learned)
        return self._inference(nodes).outputs(self.best_model, features, hidden=hidden)

    def state(self) -> dict[str, Array]:
        """Return the arrays for a checkpoint. A resumed run needs only these and `curve`."""
        groups = {"model": self.model.state_dict(), "best": self.best_model.state_dict()}
        groups |= {f"optimiser{index}": state for index, state in self._optimiser.state_dict()["state"].items()}
        arrays = {
            f"{group}/{name}": tensor.cpu().numpy().copy()
            for group, tensors in groups.items()
            for name, tensor in tensors.items()
        }
        return arrays if self.best_embeddings is None else arrays | {BEST_EMBEDDINGS: self.best_embeddings}

    def restore(self, state: dict[str, Array], curve: Iterable[EpochRecord]) -> None:
        """Continue from the `state` and the `curve` of an earlier attempt."""
        groups: dict[str, dict[str, Tensor]] = {}
        for path in state.keys() - {BEST_EMBEDDINGS}:
            group, name = path.split("/", 1)
            groups.setdefault(group, {})[name] = torch.tensor(state[path])
        self.model.load_state_dict(groups.pop("model"))
        self.best_model.load_state_dict(groups.pop("best"))
        self.best_embeddings = state.get(BEST_EMBEDDINGS) if self._rank == 0 else None
        moments = {int(group.removeprefix("optimiser")): tensors for group, tensors in groups.items()}
        self._optimiser.load_state_dict({**self._optimiser.state_dict(), "state": moments})
        self.curve, self.best = [], None
        for record in curve:
            self._record(record)

    def _train_epoch(self, epoch: int, current: Pass) -> float:
        self.model.train()
        total = torch.zeros((), device=self._device)
        examples, per_step = self._examples_per_epoch_and_step
        embeddings = self._features if isinstance(self._features, NodeEmbeddings) else None
        source, self_loops = embeddings or current.rows, self._sampling.self_loops
        # Steps are counted from the examples, so a worker that has run out of batches still joins every exchange.
        for step, sampled in zip_longest(range(-(-examples // per_step)), current.batches(epoch)):
            self._optimiser.zero_grad()
            if sampled is not None:
                batch = TensorBatch(sampled, self._graph, source, self._device, self_loops=self_loops)
                if embeddings:
                    batch.x.requires_grad_()
                number = step * self._workers + self._rank
                loss = self._batch_loss(batch, derive_key(self._settings.seed, DROPOUT_STREAM, epoch, number))
                torch.autograd.backward(loss * (sampled.example_count / min(per_step, examples - step * per_step)))
                total += loss.detach() * sampled.example_count
            sum_over_workers(self._gradients())
            self._optimiser.step()
            # After the exchange, so that no worker changes the table while the first still saves the last epoch's.
            if embeddings and sampled is not None and batch.x.grad is not None:
                _check_finite(loss.item())
                embeddings.push(sampled.nodes, batch.x.grad.cpu().numpy())
        self._average_buffers()
        sum_over_workers([total])
        return _check_finite(total.item() / examples)

    @cached_property
    def _examples_per_epoch_and_step(self) -> tuple[int, int]:
        sampler = epoch_sampler(self._graph, self._sampling)
        return sampler.example_count, self._workers * sampler.batch_size

    def _batch_loss(self, batch: TensorBatch, dropout_key: int) -> Tensor:
        if type(self.model) not in (GCN, GraphSAGE, GAT):
            torch.manual_seed(dropout_key)  # so that the user's dropout is the same after a retry
        if isinstance(self.model, BuiltInNetwork):
            outputs = self.model(batch.blocks, batch.rows, dropout_key)
        elif isinstance(self.model, Network):
            outputs = self.model(batch.blocks, batch.rows)
        else:
            outputs = self.model(batch.x, batch.edge_index)[: batch.batch_size].reshape(batch.batch_size, -1)
        return self.loss(self.objective.logits(outputs, batch.edge_label_index), self.objective.targets(batch.y))

    def _gradients(self) -> list[Tensor]:
        gradients = []
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        return gradients

    def _average_buffers(self) -> None:
        """Give all workers the same running statistics, such as those of batch normalisation."""
        buffers = [buffer for buffer in self.model.buffers() if buffer.is_floating_point()]
        if buffers and self._workers > 1:
            sum_over_workers(buffers)
            for buffer in buffers:
                buffer.div_(self._workers)

    @cached_property
    def _validation_examples(self) -> Examples:
        return self.objective.examples(self._graph, Split.VAL)

    @property
    def _can_validate(self) -> bool:
        return len(self._validation_examples.nodes) > 0

    @cached_property
    def _validation_share(self) -> Inference:
        return self._inference(self._validation_examples.nodes[self._rank :: self._workers])

    def _validate(self) -> tuple[float, float]:
        """Return the validation loss and metric. Each worker computes the outputs for its share of the nodes."""
        objective, examples = self.objective, self._validation_examples
        outputs = torch.zeros(len(examples.nodes), self.widths[-1])
        if self._rank < len(outputs):
            outputs[self._rank :: self._workers] = self._validation_share.outputs(self.model, self._features)
        sum_over_workers([outputs])
        targets = objective.targets(label_tensor(examples.labels, self._graph, outputs.device))
        loss = _check_finite(objective.loss(objective.logits(outputs, examples.pairs), targets).item())
        return loss, objective.score(objective.predictions(outputs), examples)

    def _record(self, record: EpochRecord) -> bool:
        """Extend the curve, and say whether this is the best epoch so far. Without validation, that is the last."""
        self.curve.append(record)
        if record.val_accuracy is None:
            is_best = record.epoch == self._sampling.epochs
        else:
            is_best = self.best is None or _score(record) > _score(self.best)
        self.best = record if is_best else self.best
        return is_best

    def _inference(self, nodes: Int32s) -> Inference:
        return Inference(self._graph, nodes, self._sampling, self._settings, self._device)

    def _all_nodes(self) -> Int32s:
        return np.arange(self._graph.adjacency.node_count, dtype=np.int32)


def _check_finite(loss: float) -> float:
    if not math.isfinite(loss):
        remedy = "Lower `learning_rate`, or let `prepare` scale the features."
        raise InputError(f"training diverged: the loss is {loss}", remedy)
    return loss


def _score(record: EpochRecord) -> tuple[float, float]:
    """Rank an epoch by its validation metric. In a tie, the lower loss wins."""
    return record.val_accuracy or 0, -(record.val_loss or 0)

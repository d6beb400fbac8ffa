"""The standard trainer and network for clicks. `train.trainer` may name a subclass of the trainer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ..arrays import Array, Floats, Keys
from ..table.client import TableClient
from .clicks import Clicks, Impressions
from .settings import ClickSettings
from .state import DENSE, DENSE_WIDTH, EMBEDDINGS


class ClickTrainer:
    """Trains the click model in one worker.

    For each batch it pulls rows, computes gradients and pushes them. It never waits for other workers, so their batch
    counts may differ. The network's own parameters are on the servers too, stored as the difference from their seeded
    initial values.
    """

    def __init__(self, clicks: Clicks, settings: ClickSettings, tables: TableClient, device: torch.device) -> None:
        self.clicks, self.settings, self.tables, self.device = clicks, settings, tables, device
        torch.manual_seed(settings.seed)
        self.network = self.build_network().to(device)
        self._parameters = list(self.network.parameters())
        self._start = parameters_to_vector(self._parameters).detach().clone()
        self._dense_keys = np.arange(-(-len(self._start) // DENSE_WIDTH), dtype=np.uint64)

    def build_network(self) -> torch.nn.Module:
        """Build the network, which maps rows of shape (impression, column, `settings.width`) to log odds of a click."""
        return FactorisationMachine(float(self.clicks.train.clicked.mean()))

    def loss(self, log_odds: Tensor, clicked: Tensor) -> Tensor:
        """Return the summed loss of a batch. With a mean, the step for a rare key would shrink as batches grow."""
        return binary_cross_entropy_with_logits(log_odds, clicked, reduction="sum")

    def train_pass(self, number: int, batches: Iterable[Impressions]) -> float:
        """Train on this worker's share of a pass, and return the summed loss. Passes count from 1."""
        self.network.train()
        return sum(map(self.train_batch, batches))

    def train_batch(self, batch: Impressions) -> float:
        """Train on one batch, and return its loss."""
        self._pull_parameters()
        keys, rows, indices = self._pull_rows(batch)
        log_odds = self.network(self._pool(batch, keys, rows, indices))
        loss = self.loss(log_odds, torch.tensor(batch.clicked, device=self.device))
        row_gradients, *parameter_gradients = torch.autograd.grad(
            loss, [rows, *self._parameters], materialize_grads=True
        )
        dense = torch.cat([gradient.reshape(-1) for gradient in parameter_gradients]).cpu().numpy()
        self.tables.push(EMBEDDINGS, keys, row_gradients.cpu().numpy())
        self.tables.push(
            DENSE, self._dense_keys, np.pad(dense, (0, -len(dense) % DENSE_WIDTH)).reshape(-1, DENSE_WIDTH)
        )
        return loss.item()

    def predict(self, impressions: Impressions) -> Floats:
        """Return the log odds of a click for each impression."""
        self.network.eval()
        self._pull_parameters()
        batches = impressions.batches(self.settings.test_batch_size)
        with torch.no_grad():
            log_odds = [self.network(self._pool(batch, *self._pull_rows(batch))) for batch in batches]
        return torch.cat(log_odds).cpu().numpy()

    def start_from(self, weights: Mapping[str, Array]) -> None:
        """Start from a trained network. The table of the parameters' changes must be empty."""
        self.network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        self._start = parameters_to_vector(self._parameters).detach().clone()

    def _pull_rows(self, batch: Impressions) -> tuple[Keys, Tensor, Tensor]:
        """Return the batch's distinct keys, their rows, and for each cell the index of its row."""
        keys, indices = np.unique(batch.all_keys(), return_inverse=True)
        rows = torch.from_numpy(self.tables.pull(EMBEDDINGS, keys)).to(self.device).requires_grad_()
        return keys, rows, torch.from_numpy(indices[: batch.keys.size].reshape(batch.keys.shape)).to(self.device)

    def _pool(self, batch: Impressions, keys: Keys, rows: Tensor, indices: Tensor) -> Tensor:
        """Return one row for each cell. That of a number or a list is the weighted sum of its terms' rows."""
        cells = torch.embedding(rows, indices)
        if batch.terms is None:
            return cells
        entries = batch.terms.weights.tocoo()
        cell_of_entry = entries.row.astype(np.int64) * batch.keys.shape[1] + batch.terms.columns[entries.col]
        row_of_entry = np.searchsorted(keys, batch.terms.keys[entries.col])
        targets, sources, weights = (
            torch.tensor(array, device=self.device) for array in (cell_of_entry, row_of_entry, entries.data)
        )
        terms = rows.index_select(0, sources) * weights[:, None]
        return cells.flatten(0, 1).index_fill(0, targets, 0).index_add(0, targets, terms).view_as(cells)

    def _pull_parameters(self) -> None:
        change = self.tables.pull(DENSE, self._dense_keys).ravel()[: len(self._start)]
        vector_to_parameters(self._start + torch.from_numpy(change).to(self.device), self._parameters)


class FactorisationMachine(torch.nn.Module):
    """The standard network. A value's row holds its weight, and then its factors for interactions with other values."""

    def __init__(self, click_rate: float) -> None:
        super().__init__()
        self.bias = torch.nn.Parameter(torch.tensor(math.log(click_rate / (1 - click_rate))))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """Map rows of shape (impression, column, width) to log odds."""
        weights, factors = rows[..., 0], rows[..., 1:]
        pairs = (factors.sum(dim=1).square() - factors.square().sum(dim=1)).sum(dim=1) / 2
        # The number of pairs grows with the square of the columns. Unscaled, they make the first steps overshoot.
        return self.bias + weights.sum(dim=1) + pairs / rows.shape[1]

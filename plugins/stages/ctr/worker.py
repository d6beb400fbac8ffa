"""The training loop of a `ctr` worker. Worker 0 also evaluates, saves checkpoints and writes the results."""

from __future__ import annotations

import inspect
import json
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from submitter.stage import Task

from ..metrics import area_under_curve
from ..model_base import load_trainer
from ..storage import save_archive, write_text
from ..table.client import TableClient
from ..table.owner import TableOwner
from ..task_helpers import WORKER, log
from ..torch_helpers import choose_device
from .clicks import Impressions
from .settings import FeedSettings
from .state import EMBEDDINGS, NETWORK_FILE, NETWORK_KIND, TrainingState
from .trainer import ClickTrainer

KEYS_ONLY = 0
"""The row width that a pass asks for. Other workers keep changing the rows, so each batch pulls its own."""


def run_worker(state: TrainingState, task: Task, local: Mapping[int, TableOwner] | None = None) -> None:
    """Train the remaining passes. `local` holds the table owners in this process, when there are no servers."""
    settings, feed = state.settings, state.feed
    trainer_class = load_trainer(settings.trainer, ClickTrainer)
    connect = partial(TableClient, task.meeting, task.rank, local=local, timeout_s=settings.timeout_s)
    gather = partial(_all_gather, task, timeout_s=settings.timeout_s)
    if state.resumed_after:
        log(f"resuming from the checkpoint after pass {state.resumed_after}")
    if state.clicks.splits is None and state.clicks.best_possible_auc is None:
        log(
            "warning: an earlier version prepared this data, with no column as numbers. To change that, redo `prepare`."
        )
    with connect() as tables, connect() as loader, closing(_prefetched_passes(state, task, loader)) as passes:
        trainer = trainer_class(state.clicks, settings, tables, choose_device(task))
        for number, share in passes:
            keys, _ = tables.take(EMBEDDINGS, number, KEYS_ONLY)
            seed = np.random.SeedSequence([settings.seed, number, task.rank]).generate_state(1)
            torch.manual_seed(seed.item())  # so that dropout is the same after a retry
            loss = trainer.train_pass(number, share.batches(feed.batch_size))
            log(f"pass {number}/{feed.passes}: trained on {len(share):,} rows")
            reports = gather(f"trained-{number}", [loss, len(share), len(keys)])
            if task.rank == 0:
                record = _evaluate_pass(trainer, number, *map(sum, zip(*reports, strict=True)))
                state.save(tables, record, inspect.getfile(trainer_class) if settings.trainer else None)
            gather(f"saved-{number}", [])
        # A retry that finds every pass done must not remove the checkpoint under a worker that is starting.
        gather("finished", [])
        if task.rank == 0:
            _write_results(state, trainer, task)


def share_of_pass(rows: Impressions, feed: FeedSettings, number: int, worker: int, workers: int) -> Impressions:
    """Return one worker's rows for a pass. An epoch's passes divide one shuffle, fixed by the seed and the epoch."""
    epoch, part = divmod(number - 1, feed.passes_per_epoch)
    order = np.random.default_rng([feed.seed, epoch]).permutation(len(rows))
    return rows[order[part :: feed.passes_per_epoch][worker::workers]]


def _prefetched_passes(
    state: TrainingState, task: Task, loader: TableClient
) -> Generator[tuple[int, Impressions], None, None]:
    """Yield each pass's number and rows. Meanwhile, a thread reads the next pass and has the servers load its keys."""

    def load(number: int) -> Impressions:
        share = share_of_pass(state.clicks.train, state.feed, number, task.rank, task.ranks)
        loader.pass_pull(EMBEDDINGS, number, KEYS_ONLY, share.all_keys())
        return share

    numbers = range(state.resumed_after + 1, state.feed.passes + 1)
    with ThreadPoolExecutor(1) as background:
        loads = (background.submit(load, number) for number in numbers)
        upcoming = next(loads, None)
        for number in numbers:
            current, upcoming = upcoming, next(loads, None)
            assert current is not None
            yield number, current.result()


def _all_gather(task: Task, step: str, report: list[float], timeout_s: float) -> list[Any]:
    """Wait until all workers have reached `step`, and return their reports."""
    if task.meeting is None:
        return [report]
    task.meeting.publish(f"{WORKER}.{task.rank}.{step}", report)
    return [task.meeting.lookup(f"{WORKER}.{rank}.{step}", timeout_s) for rank in range(task.ranks)]


def _auc(trainer: ClickTrainer, rows: Impressions) -> float:
    return area_under_curve(rows.clicked, trainer.predict(rows))


def _evaluate_pass(trainer: ClickTrainer, number: int, loss: float, rows: int, keys: int) -> dict[str, Any]:
    mean_loss, auc = loss / max(1, rows), _auc(trainer, trainer.clicks.val)
    log(f"pass {number}: {keys:,} keys, loss {mean_loss:.4f}, validation AUC {auc:.4f}")
    return {"pass": number, "rows": rows, "keys": keys, "train_loss": mean_loss, "val_auc": auc}


def _write_results(state: TrainingState, trainer: ClickTrainer, task: Task) -> None:
    best, auc = state.clicks.best_possible_auc, _auc(trainer, state.clicks.test)
    trainer.tables.save(EMBEDDINGS, task.out / EMBEDDINGS)
    weights = {name: tensor.cpu().numpy() for name, tensor in trainer.network.state_dict().items()}
    facts = {"identity": state.clicks.identity, "settings": state.settings.model_dump(mode="json")}
    save_archive(task.out / NETWORK_FILE, NETWORK_KIND, weights, columns=state.clicks.columns, **facts)
    metrics = {
        "test_auc": auc,
        "val_auc": state.history[-1]["val_auc"],
        "best_possible_auc": best,
        "epochs": state.feed.epochs,
        "passes": state.history,
        "device": trainer.device.type,
        "generated_data": best is not None,
    }
    write_text(task.out / "metrics.json", json.dumps(metrics, indent=2) + "\n")
    state.discard_checkpoints()
    log(f"test AUC {auc:.4f}" + ("" if best is None else f" on generated data, where the best possible is {best:.4f}"))

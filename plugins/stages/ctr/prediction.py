"""Applying a trained click model to its own data, or to new rows."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from submitter.stage import InputError, Task

from ..arrays import Array
from ..csv_output import PREDICTIONS_FILE, write_columns
from ..model_base import load_trainer
from ..storage import load_archive
from ..table import Embedding, Table
from ..table.client import TableClient
from ..table.owner import TableOwner
from ..task_helpers import log
from ..torch_helpers import choose_device
from .clicks import SPLITS, Clicks, Impressions, NewClicks
from .settings import ClickSettings
from .state import DENSE, DENSE_WIDTH, EMBEDDINGS, NETWORK_FILE, NETWORK_KIND
from .trainer import ClickTrainer


def predict_chunk(
    trained: Path, prepared: Path, task: Task, *, embeddings: bool, settings: ClickSettings | None = None
) -> None:
    """Write the click probabilities of this chunk's share of the rows to `predictions.csv`.

    `settings` are those of the training. They are needed only for the first version's folders, which do not hold them.
    """
    if embeddings:
        remedy = f"Leave out --embeddings. The vectors of the columns' values are in the table {trained / EMBEDDINGS}."
        raise InputError("the click model has no vector for an impression", remedy)
    new = NewClicks.load(prepared)
    clicks = Clicks.load(new.like if new else prepared)
    parts = [new.rows] if new else [getattr(clicks, name) for name in SPLITS]
    is_in_order = bool(new) or clicks.splits is not None
    part_of_row = clicks.splits
    if new or part_of_row is None:
        part_of_row = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    start, end = (len(part_of_row) * chunk // task.chunks for chunk in (task.chunk, task.chunk + 1))
    share = part_of_row[start:end]

    numbers, log_odds, clicked = np.empty(len(share), np.int64), np.empty(len(share)), np.empty(len(share))
    with _open_tables(trained) as tables:
        trainer = _trained_trainer(trained, clicks, tables, task, settings)
        for index in np.unique(share):
            is_here, before = share == index, np.count_nonzero(part_of_row[:start] == index)
            rows: Impressions = parts[index][before : before + np.count_nonzero(is_here)]
            numbers[is_here] = before + np.arange(len(rows))
            log_odds[is_here], clicked[is_here] = trainer.predict(rows), rows.clicked

    source = (new or clicks).source
    table: dict[str, Any] = {"row": range(start + 1, end + 1)}
    if not is_in_order:
        log("warning: an earlier version prepared these rows, and lost their order. For that, use --set data=FILE.")
        table = {"row_in_split": (numbers + 1).tolist()}
    if source.id_column:
        table[source.id_column] = source.row_ids()[start:end]
    table["probability"] = [float(f"{value:.9g}") for value in expit(log_odds)]
    if source.label or not new:
        table["clicked"] = _whole_or_empty(clicked)
    if not new:
        table["split"] = [SPLITS[index] for index in share]
    write_columns(task.chunk_out / PREDICTIONS_FILE, table)
    log(f"wrote {len(share):,} of {len(part_of_row):,} rows")


def _open_tables(trained: Path) -> TableClient:
    no_changes = Table.of_embeddings(Embedding(scale=0), DENSE_WIDTH)
    return TableClient(None, local={0: TableOwner({EMBEDDINGS: Table.load(trained / EMBEDDINGS), DENSE: no_changes})})


def _trained_trainer(
    trained: Path, clicks: Clicks, tables: TableClient, task: Task, settings: ClickSettings | None
) -> ClickTrainer:
    """Build the trainer that the training used, with the weights that it ended with."""
    path = trained / NETWORK_FILE
    weights, facts = load_archive(path, NETWORK_KIND)
    if (facts["columns"], facts.get("identity", clicks.identity)) != (clicks.columns, clicks.identity):
        remedy = "Name the folder that it was trained on, or prepare new data `like` that folder."
        raise InputError("this model was trained on other prepared data", remedy, file=trained)
    if "settings" in facts:
        settings = ClickSettings(**facts["settings"])
    settings = settings or ClickSettings.model_validate({"factors": tables.table(EMBEDDINGS).width - 1})
    trainer = load_trainer(settings.trainer, ClickTrainer)(clicks, settings, tables, choose_device(task, "predicting"))
    try:
        trainer.start_from(weights)
    except RuntimeError as error:
        cause = f"these weights do not fit the network of {settings.trainer or 'the standard trainer'}"
        raise InputError(cause, "Train again, with --redo train.", file=path) from error
    return trainer


def _whole_or_empty(numbers: Array) -> list[int | None]:
    return [None if np.isnan(number) else int(number) for number in numbers]

"""The stages `predict` and `join-predictions`. Planning imports this module, so it must not import heavy libraries."""

from __future__ import annotations

import csv
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from submitter.stage import InputError, Stage, StageArgs, Task, install_hint

from ..ctr.settings import ClickSettings
from ..task_helpers import log

PREDICTIONS = "predictions.csv"


class PredictArgs(StageArgs):
    trained: Path = Field(description="The folder of the train node, or of one of its chunks")
    prepared: Path = Field(description="The folder of the prepare node whose data is to be predicted")
    model: Literal["gcn", "ctr"] = "gcn"
    embeddings: bool = Field(False, description="Write each node's vector instead")
    settings: ClickSettings | None = Field(None, description="For a `ctr` folder that does not hold its own")


class Predict(Stage[PredictArgs]):
    """Apply a trained model. Each numbered chunk does a share of the rows, and a chunk with an item does them all."""

    args = PredictArgs
    requires = ("numba", "numpy", "torch")
    install_hint = install_hint("gnn")

    def run(self, args: PredictArgs, task: Task) -> None:
        share = task if task.item is None else replace(task, chunk=0, chunks=1)
        if args.model == "ctr":
            from ..ctr import prediction as clicks

            clicks.predict_chunk(args.trained, args.prepared, share, embeddings=args.embeddings, settings=args.settings)
        else:
            from ..gcn import prediction as graphs

            graphs.predict_chunk(args.trained, args.prepared, share, embeddings=args.embeddings)


class JoinArgs(StageArgs):
    parts: Path = Field(description="The outs_file of the predict node")
    file: Path | None = Field(None, description="The file to write. Default: predictions.csv in this node's folder")


class JoinPredictions(Stage[JoinArgs]):
    """Join the chunks of a `predict` node into one CSV file, which appears whole or not at all."""

    args = JoinArgs
    uses = ()
    folder_per_chunk = True

    def run(self, args: JoinArgs, task: Task) -> None:
        file = (args.file or task.chunk_out / PREDICTIONS).expanduser().resolve()
        unfinished = file.with_name(f".predictions-{os.urandom(6).hex()}.tmp")
        try:
            with unfinished.open("x", encoding="utf-8", newline="") as joined:
                for index, folder in enumerate(args.parts.read_bytes().splitlines()):
                    with open(os.path.join(os.fsdecode(folder), PREDICTIONS), encoding="utf-8", newline="") as part:
                        if index:
                            next(csv.reader(part))  # A heading may have a line break in it.
                        shutil.copyfileobj(part, joined)
            unfinished.replace(file)
        except OSError as error:
            raise InputError(f"the predictions cannot be joined: {error}", file=file) from None
        finally:
            unfinished.unlink(missing_ok=True)
        log(f"wrote {file}")

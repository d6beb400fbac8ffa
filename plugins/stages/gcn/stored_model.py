"""`model.npz`: saving the best model of a training, and setting it up again on the same graph or another."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from submitter.stage import InputError

from ..arrays import Array, Floats
from ..graph import Graph
from ..graph_settings import SamplingSettings, TrainingSettings
from ..model_base import code_digest, load_trainer
from ..storage import load_archive, save_archive
from ..table import RowSource, Table
from .checkpoint import Checkpoint
from .objectives import OBJECTIVES
from .trainer import Trainer

FILE, KIND = "model.npz", "GCN"
EMBEDDINGS, EMBEDDING_IDS = "embeddings/rows", "embeddings/ids"


def save_model(out: Path, trainer: Trainer, graph: Graph, checkpoint: Checkpoint) -> None:
    arrays = {name: tensor.cpu().numpy() for name, tensor in trainer.best_model.state_dict().items()}
    if trainer.best_embeddings is not None:
        arrays |= {EMBEDDINGS: trainer.best_embeddings, EMBEDDING_IDS: graph.encoded_ids}
    save_archive(
        out / FILE,
        KIND,
        arrays,
        widths=trainer.widths,
        classes=trainer.objective.classes,
        self_loops=checkpoint.definition["sampling"].get("self_loops", False),
        task=graph.task,
        objective=asdict(trainer.objective),
        code=checkpoint.code,
        **checkpoint.definition,
    )


class StoredModel:
    """The model in a `train` node's folder."""

    def __init__(self, trained: Path) -> None:
        self._path = trained / FILE
        self._arrays, facts = load_archive(self._path, KIND)
        self._facts = _implied_facts(facts) | facts
        self.settings = TrainingSettings(**self._facts["training"])

    def trainer_on(self, graph: Graph, features: RowSource, device: torch.device) -> Trainer:
        """Return a trainer whose best model is this one."""
        facts, weights = self._facts, dict(self._arrays)
        if code_digest(self.settings.network, facts["trainer"]) != facts["code"]:
            cause = "the code of your network or trainer has changed since this model was trained"
            raise InputError(cause, "Train again, or restore that code.", file=self._path)
        if EMBEDDINGS in weights:
            rows = self._embeddings_for(graph, weights.pop(EMBEDDINGS), weights.pop(EMBEDDING_IDS))
            features = Table.from_rows(range(len(rows)), rows)
        if features.width != facts["widths"][0]:
            cause = f"the model takes {facts['widths'][0]:,} features, and this graph has {features.width:,}"
            raise InputError(cause, "Give it data with the features that it was trained on.", file=self._path)
        if graph.task != facts["task"]:
            cause = f"the model's task is {facts['task']}, and this graph was prepared for {graph.task}"
            raise InputError(cause, "Prepare the graph with `like`, or with the same `task`.", file=self._path)
        graph, sampling = replace(graph, classes=facts["classes"]), SamplingSettings(**facts["sampling"])
        trainer = load_trainer(facts["trainer"], Trainer)(graph, features, sampling, self.settings, device)
        trainer.objective = OBJECTIVES[graph.task](**facts["objective"])
        trainer.best_model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return trainer

    def _embeddings_for(self, graph: Graph, rows: Floats, encoded_ids: Array) -> Floats:
        """Put the learned rows in the order of the graph's nodes."""
        if graph.identity == self._facts["graph"]:
            return rows
        numbers = {name: number for number, name in enumerate(json.loads(encoded_ids.tobytes()))}
        names = graph.node_ids()
        if unknown := [name for name in names if name not in numbers]:
            cause = f"the model has no embedding for {len(unknown):,} of these nodes, such as {unknown[0]!r}"
            remedy = "A model without features knows only the nodes that it was trained on. Train it on the new graph."
            raise InputError(cause, remedy, file=self._path)
        return rows[[numbers[name] for name in names]]


def _implied_facts(facts: dict[str, Any]) -> dict[str, Any]:
    """Return the facts of a model that records only its widths, classes and self-loops, which is a GCN."""
    return {
        "task": "classify",
        "objective": {"classes": facts["classes"]},
        "sampling": {"layers": len(facts["widths"]) - 2, "self_loops": facts["self_loops"]},
        "training": {"hidden": facts["widths"][1]},
        "trainer": None,
        "code": "",
    }

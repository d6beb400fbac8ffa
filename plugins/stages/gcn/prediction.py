"""One chunk of the `predict` stage for a graph model."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from submitter.stage import Task

from ..csv_output import PREDICTIONS_FILE, write_columns
from ..graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph
from ..table import Table
from ..task_helpers import log
from ..torch_helpers import choose_device
from .objectives import vector_columns
from .results import node_predictions
from .stored_model import StoredModel
from .trainer import Trainer


def predict_chunk(trained: Path, prepared: Path, task: Task, *, embeddings: bool) -> None:
    """Write the predictions or the vectors of this chunk's share of the nodes."""
    graph, model = Graph.load(prepared / GRAPH_FOLDER), StoredModel(trained)
    trainer = model.trainer_on(graph, Table.load(prepared / FEATURES_FOLDER), choose_device(task, "predicting"))
    # Shares are whole batches, so that any number of chunks computes the same batches.
    count, size = graph.adjacency.node_count, model.settings.test_batch_size
    batches = -(-count // size)
    start, stop = (min(count, size * (batches * chunk // task.chunks)) for chunk in (task.chunk, task.chunk + 1))
    kept = stop - start
    # A chunk without nodes still needs the names of the columns.
    nodes = np.arange(start, stop, dtype=np.int32) if kept else np.zeros(1, np.int32)

    if embeddings or graph.task == "link":
        vectors = trainer.outputs(nodes, hidden=graph.task != "link").numpy()
        columns = {"node": graph.node_ids()[start:stop], **vector_columns(vectors[:kept])}
    elif type(trainer).predict is Trainer.predict:
        predictions = trainer.objective.predictions(trainer.outputs(nodes))
        columns = node_predictions(graph, trainer.objective, predictions[:kept], slice(start, stop))
    else:  # the user's own `predict` always does all nodes
        columns = node_predictions(graph, trainer.objective, trainer.predict()[start:stop], slice(start, stop))
    write_columns(task.chunk_out / PREDICTIONS_FILE, columns)
    log(f"wrote {kept:,} of {count:,} nodes")

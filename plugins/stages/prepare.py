"""The `prepare` stage: read or generate a graph, and store it for the other stages."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from submitter.stage import InputError, Task

from .data_settings import PrepareArgs, is_none
from .generated import COMMUNITIES, generate_graph
from .graph import FEATURES_FOLDER, GRAPH_FOLDER, Graph, Split
from .reading.graph_folder import Like, read_graph
from .reading.matrices import FeatureColumns, Features
from .reading.table_file import some_of
from .scaling import Scaler
from .table import Table
from .task_helpers import log

SPLITS = (Split.TRAIN, Split.VAL, Split.TEST)


def prepare(args: PrepareArgs, task: Task) -> None:
    other: Path | None = getattr(args, "like", None)
    like, scaler = _load_like(other) if other else (None, None)
    features = _store_graph(args, like, task.out)
    measured = Scaler.fit(features, args.scaling)  # also for new data, since this checks the values
    if like and not scaler:
        log(f"warning: {other} has no scaling statistics, so the features are scaled by their own")
    scaler = scaler or measured
    scaler.store(features, task.out / FEATURES_FOLDER, args.shards)
    scaler.save(task.out, names=features.names, lists=features.lists)
    if features.width:
        form = f"sparse ({features.matrix.nnz:,} values)" if scaler.keeps_sparse(features) else "dense"
        log(f"{features.width:,} features, {form}, in {args.shards} shards, scaling: {scaler.scaling}")
    else:
        log("no features: training learns an embedding for each node")


def _load_like(folder: Path) -> tuple[Like, Scaler | None]:
    graph, width = Graph.load(folder / GRAPH_FOLDER), Table.load(folder / FEATURES_FOLDER).width
    scaler, facts = Scaler.load(folder)
    return Like(graph, FeatureColumns(width, facts.get("names", []), facts.get("lists"))), scaler


def _store_graph(args: PrepareArgs, like: Like | None, out: Path) -> Features:
    """Read or generate the graph, and store it. Its memory is free again before the features are stored."""
    if not args.is_generated:
        graph, features = read_graph(args, like, scratch=out)
    elif like:
        raise InputError("`like` needs data to read", "Set `data` to a graph folder, or `edges` to a file.")
    else:
        log(f"no data given: using a generated graph of {COMMUNITIES} communities (seed {args.seed})")
        graph, matrix = generate_graph(args.seed, directed=args.directed, task=args.task or "classify")
        features = Features(matrix[:, :0] if args.features and is_none(args.features.file) else matrix)
    graph.save(out / GRAPH_FOLDER)
    _log_summary(graph)
    return features


def _log_summary(graph: Graph) -> None:
    adjacency = graph.adjacency
    edges = len(adjacency.sources) // (1 if graph.directed else 2)
    isolated = np.count_nonzero(np.diff(adjacency.offsets) == 0)
    log(
        f"{adjacency.node_count:,} nodes ({isolated:,} without neighbours), {edges:,} distinct "
        f"{'directed' if graph.directed else 'undirected'} edges{' for training' if graph.links else ''}"
    )
    if graph.links:
        train, val, test = (len(graph.links[split].present) for split in SPLITS)
        log(f"task: link; {train:,} training, {val:,} validation and {test:,} test edges")
        return
    labelled = graph.labelled
    if graph.task != "regress":
        log(f"task: {graph.task}; {len(graph.classes):,} classes: {some_of(graph.classes)}")
    elif labelled.any():
        kind = "logarithms" if graph.transform else "amounts"
        log(f"task: regress; {kind} from {np.nanmin(graph.labels):g} to {np.nanmax(graph.labels):g}")
    train, val, test = (int(np.count_nonzero(graph.splits == split)) for split in SPLITS)
    unlabelled = np.count_nonzero(~labelled)
    log(f"{train:,} training, {val:,} validation and {test:,} test nodes; {unlabelled:,} nodes have no label")

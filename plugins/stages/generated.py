"""A generated graph of communities, for trying the pipeline without data."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .arrays import Floats
from .data_settings import TaskName
from .graph import NO_LABEL, Adjacency, Graph, Split, encode_ids
from .links import split_links, training_adjacency

COMMUNITIES = 6
MEMBERS = 500
EDGES_PER_NODE = 4
SHARE_INSIDE = 0.7
"""The share of edges that are drawn within a community. The rest join any two nodes."""
WIDTH = 32
SIGNAL = 0.25
"""The spread of the communities' mean features. The noise is 1, so a node's own features cannot classify it."""
SPLIT_SHARES = {Split.NONE: 0.4, Split.TRAIN: 0.1, Split.VAL: 0.2, Split.TEST: 0.3}
AMOUNT_NOISE = 0.3
"""For `regress`, a node's amount is its community's number plus noise of this spread."""
TAGS = 3
"""For `multilabel`, a node's tags are the binary digits of its community's number, counted from 1."""


def generate_graph(seed: int, *, directed: bool, task: TaskName = "classify") -> tuple[Graph, Floats]:
    """Generate a graph and its features."""
    random = np.random.default_rng(seed)
    count = COMMUNITIES * MEMBERS
    labels = np.repeat(np.arange(COMMUNITIES, dtype=np.int32), MEMBERS)
    targets = np.repeat(np.arange(count), EDGES_PER_NODE)
    same_community = labels[targets] * MEMBERS + random.integers(MEMBERS, size=len(targets))
    any_node = random.integers(count, size=len(targets))
    sources = np.where(random.random(len(targets)) < SHARE_INSIDE, same_community, any_node)
    centres = random.normal(scale=SIGNAL, size=(COMMUNITIES, WIDTH))
    features = centres[labels] + random.normal(size=(count, WIDTH))
    graph = Graph(
        Adjacency.from_edges(sources, targets, count, directed=directed),
        labels,
        splits=random.choice(list(SPLIT_SHARES), count, p=list(SPLIT_SHARES.values())).astype(np.uint8),
        classes=[f"community-{number}" for number in range(COMMUNITIES)],
        encoded_ids=encode_ids([str(node) for node in range(count)]),
        generated=True,
        task=task,
        directed=directed,
    )
    if task == "regress":
        graph = replace(graph, labels=random.normal(labels, AMOUNT_NOISE).astype(np.float32), classes=[])
    elif task == "multilabel":
        tags = (labels[:, None] + 1 >> np.arange(TAGS) & 1).astype(np.int8)
        graph = replace(graph, labels=tags, classes=[f"tag-{number}" for number in range(TAGS)])
    elif task == "link":
        links = split_links(np.array([sources, targets], np.int32), None, count, directed=directed, seed=seed)
        adjacency = training_adjacency(links, count, directed=directed)
        unlabelled, unsplit = np.full_like(labels, NO_LABEL), np.zeros_like(graph.splits)
        graph = replace(graph, adjacency=adjacency, labels=unlabelled, splits=unsplit, classes=[], links=links)
    return graph, features.astype(np.float32)

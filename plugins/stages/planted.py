"""A seeded graph with planted communities, for trying the pipeline without data."""

from __future__ import annotations

import numpy as np

from .arrays import Floats
from .graph import Adjacency, Graph, Split, encode_ids

COMMUNITIES = 6
MEMBERS = 500
EDGES_PER_NODE = 4
SHARE_INSIDE = 0.7
"""Of the edges, those drawn within a community. The rest join any two nodes."""
WIDTH = 32
SIGNAL = 0.25
"""The spread of the communities' centres against noise of 1: too weak to classify a node by itself."""
SPLIT_SHARES = {Split.NONE: 0.4, Split.TRAIN: 0.1, Split.VAL: 0.2, Split.TEST: 0.3}


def planted_graph(seed: int, *, directed: bool) -> tuple[Graph, Floats]:
    random = np.random.default_rng(seed)
    count = COMMUNITIES * MEMBERS
    labels = np.repeat(np.arange(COMMUNITIES, dtype=np.int32), MEMBERS)
    targets = np.repeat(np.arange(count), EDGES_PER_NODE)
    fellows = labels[targets] * MEMBERS + random.integers(MEMBERS, size=len(targets))
    anyone = random.integers(count, size=len(targets))
    sources = np.where(random.random(len(targets)) < SHARE_INSIDE, fellows, anyone)
    centres = random.normal(scale=SIGNAL, size=(COMMUNITIES, WIDTH))
    features = centres[labels] + random.normal(size=(count, WIDTH))
    graph = Graph(
        Adjacency.from_edges(sources, targets, count, directed=directed),
        labels,
        splits=random.choice(list(SPLIT_SHARES), count, p=list(SPLIT_SHARES.values())).astype(np.uint8),
        classes=[f"community-{number}" for number in range(COMMUNITIES)],
        encoded_ids=encode_ids([str(node) for node in range(count)]),
        generated=True,
    )
    return graph, features.astype(np.float32)

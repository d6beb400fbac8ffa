from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy.stats import chisquare

from submitter_plugins.stages.graph import Adjacency
from submitter_plugins.stages.graph_settings import SamplingSettings
from submitter_plugins.stages.sampler import Batch, EpochSampler, NeighbourSampler
from tests.seeded import seeded

NODES = 12
node = st.integers(0, NODES - 1)


def adjacency_of(edges, count=NODES):
    sources, targets = np.array(list(edges), np.int32).reshape(-1, 2).T
    return Adjacency.from_edges(sources, targets, count, directed=True)


def epoch_sampler(**changes):
    edges = np.random.default_rng(0).integers(200, size=(3000, 2))
    seeds = np.arange(0, 200, 2, dtype=np.int32)
    return EpochSampler(adjacency_of(edges, 200), seeds, SamplingSettings(batch_size=32, **changes))


def packed(batches):
    return [batch.pack().tolist() for batch in batches]


@seeded(100)
@given(
    edges=st.lists(st.tuples(node, node), min_size=0, max_size=120),
    seeds=st.lists(node, unique=True),
    fanouts=st.lists(st.sampled_from([1, 2, 3, 20, -1]), min_size=1, max_size=3),
    self_loops=st.booleans(),
    key=st.integers(0, 2**64 - 1),
)
def test_blocks_hold_real_distinct_neighbours(edges, seeds, fanouts, self_loops, key):
    sampler = NeighbourSampler(adjacency_of(edges), fanouts, self_loops=self_loops)
    batch = Batch.unpack(sampler.sample(np.array(seeds, np.int32), key).pack())

    assert batch.seeds.tolist() == seeds
    assert len(set(batch.nodes)) == len(batch.nodes)
    reached = set(seeds)
    for block, fanout in zip(reversed(batch.blocks), fanouts, strict=True):
        targets = batch.nodes[: block.target_count]
        assert set(targets) == reached
        for target, local_ids in zip(targets, np.split(block.sources, block.offsets[1:]), strict=False):
            drawn = batch.nodes[local_ids].tolist()
            if self_loops:
                assert drawn.pop(0) == target
            neighbours = {source for source, to in edges if to == target and source != target}
            assert set(drawn) <= neighbours
            assert len(drawn) == len(set(drawn)) == min(len(neighbours), NODES if fanout < 0 else fanout)
            reached.update(drawn)
    assert set(batch.nodes) == reached


def test_every_subset_of_neighbours_is_equally_likely():
    hubs = np.arange(7, 507, dtype=np.int32)
    adjacency = adjacency_of(((leaf, hub) for hub in hubs for leaf in range(7)), 507)
    sampler = NeighbourSampler(adjacency, [3], self_loops=False)
    counts = Counter()
    for key in range(40):
        batch = sampler.sample(hubs, key)
        counts.update(map(frozenset, batch.nodes[batch.blocks[0].sources].reshape(-1, 3).tolist()))
    assert chisquare([counts[frozenset(subset)] for subset in combinations(range(7), 3)]).pvalue > 0.001


def test_every_order_of_seeds_is_equally_likely():
    sampler = EpochSampler(adjacency_of([]), np.arange(4, dtype=np.int32), SamplingSettings())
    counts = Counter(tuple(batch.seeds) for batch in sampler.batches(range(2400)))
    assert len(counts) == 24
    assert chisquare(list(counts.values())).pvalue > 0.001


def test_an_epoch_uses_each_seed_once():
    seeds = [batch.seeds for batch in epoch_sampler().batches([5])]
    assert list(map(len, seeds)) == [32, 32, 32, 4]
    assert sorted(np.concatenate(seeds)) == list(range(0, 200, 2))


def test_a_batch_depends_on_seed_epoch_and_number_alone():
    batches = packed(epoch_sampler().batches(range(6)))
    assert packed(epoch_sampler().batches(range(6), threads=3)) == batches
    assert packed(epoch_sampler().batches([2], numbers=[3, 1])) == [batches[11], batches[9]]
    assert batches[:4] != batches[4:8]
    assert packed(epoch_sampler(seed=1).batches([0])) not in (batches[:4], batches[4:8])


@pytest.mark.parametrize("seed", [-1, NODES])
def test_a_seed_outside_the_graph_is_refused(seed):
    with pytest.raises(IndexError, match="from 0 to 11"):
        NeighbourSampler(adjacency_of([]), [1], self_loops=False).sample(np.array([seed], np.int32))


@pytest.mark.parametrize(("given", "fanouts"), [(5, (5, 5)), ([10, 5], (10, 5)), ("10,5", (10, 5))])
def test_neighbours_is_one_number_or_one_per_hop(given, fanouts):
    assert SamplingSettings(neighbours=given).fanouts == fanouts


@pytest.mark.parametrize(("given", "message"), [([3, 3, 3], "makes 2 hops"), (0, "must be positive")])
def test_bad_neighbours_are_refused(given, message):
    with pytest.raises(ValidationError, match=message):
        SamplingSettings(neighbours=given)

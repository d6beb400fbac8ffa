import numpy as np
import pytest
import torch

from submitter_plugins.stages.gcn.network import GCN, drop, weigh
from submitter_plugins.stages.graph import Adjacency
from submitter_plugins.stages.sampler import NeighbourSampler

COUNT = 30
SOURCES, TARGETS = np.random.default_rng(0).integers(COUNT - 1, size=(2, 90))  # the last node is isolated
ADJACENCY = Adjacency.from_edges(SOURCES, TARGETS, COUNT, directed=False)
FEATURES = torch.rand(COUNT, 5, generator=torch.Generator().manual_seed(0))
SEEDS = np.array([29, 3, 17, 8, 11], np.int32)


def normalised_adjacency(self_loops):
    matrix = torch.zeros(COUNT, COUNT)
    matrix[SOURCES, TARGETS] = matrix[TARGETS, SOURCES] = 1
    matrix.fill_diagonal_(float(self_loops))
    norms = matrix.sum(dim=1).clamp(min=1).rsqrt()
    return norms[:, None] * matrix * norms


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("step", [1, 4, 1000])
def test_full_neighbourhoods_give_the_dense_formula(self_loops, step):
    generator = torch.Generator().manual_seed(0)
    model = GCN([5, 4, 3], dropout=0, generator=generator)
    matrix = normalised_adjacency(self_loops)
    expected = (matrix @ (matrix @ FEATURES @ model.weights[0]).relu() @ model.weights[1])[SEEDS]

    batch = NeighbourSampler(ADJACENCY, [-1, -1], self_loops=self_loops).sample(SEEDS)
    blocks, rows = weigh(batch, ADJACENCY, self_loops=self_loops), FEATURES[batch.nodes]
    torch.testing.assert_close(model(blocks, rows, 0), expected)
    torch.testing.assert_close(model.infer(blocks, rows.__getitem__, len(rows), step), expected)


def test_sampled_blocks_are_unbiased():
    sampler = NeighbourSampler(ADJACENCY, [2], self_loops=True)
    batches = (sampler.sample(SEEDS, key) for key in range(2000))
    draws = [weigh(b, ADJACENCY, self_loops=True)[0].aggregate(FEATURES[b.nodes]) for b in batches]
    expected = (normalised_adjacency(True) @ FEATURES)[SEEDS]
    torch.testing.assert_close(torch.stack(draws).mean(dim=0), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("shape", [(40, 2), (2, 40)])
def test_either_order_of_multiplying_gives_the_same_layer(shape):
    batch = NeighbourSampler(ADJACENCY, [-1], self_loops=True).sample(SEEDS)
    (block,) = weigh(batch, ADJACENCY, self_loops=True)
    values, projection = torch.rand(COUNT, shape[0]), torch.rand(shape)
    expected = (normalised_adjacency(True) @ values @ projection)[SEEDS]
    torch.testing.assert_close(block.convolve(values[batch.nodes], projection), expected)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.99999999])
def test_dropout_is_independent_and_depends_on_its_key_alone(rate):
    kept, again, other = (drop(torch.ones(1001, 99), rate, key) for key in (1, 1, 2))
    assert torch.equal(kept, again)
    assert set(kept.unique().tolist()) <= {0, 1}
    assert kept.mean().item() == pytest.approx(1 - rate, abs=0.01)
    for both in (kept * other, kept[1:] * kept[:-1], kept[:, 1:] * kept[:, :-1]):
        assert both.mean().item() == pytest.approx((1 - rate) ** 2, abs=0.01)


def test_dropped_values_get_no_gradient():
    values = torch.ones(50, 7, requires_grad=True)
    kept = drop(values, 0.5, 1)
    kept.sum().backward()
    assert torch.equal(values.grad, kept)
    assert values.all() and not kept.all()

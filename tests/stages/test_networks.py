"""The networks compute what their papers define, and what PyTorch Geometric's layers compute."""

import numpy as np
import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from submitter_plugins.stages.gcn import inference
from submitter_plugins.stages.gcn.blocks import TensorBatch
from submitter_plugins.stages.gcn.dropout import drop
from submitter_plugins.stages.gcn.inference import Inference
from submitter_plugins.stages.gcn.network import GAT, GCN, GraphSAGE, Network
from submitter_plugins.stages.graph import Adjacency, Graph, encode_ids
from submitter_plugins.stages.graph_settings import SamplingSettings, TrainingSettings
from submitter_plugins.stages.sampler import NeighbourSampler
from submitter_plugins.stages.table import SparseRows, Table, write_table

COUNT, CPU = 30, torch.device("cpu")
SOURCES, TARGETS = np.random.default_rng(0).integers(COUNT - 1, size=(2, 90))  # the last node is isolated
ADJACENCY = Adjacency.from_edges(SOURCES, TARGETS, COUNT, directed=False)
EDGE_INDEX = torch.tensor(np.stack([ADJACENCY.sources, np.repeat(np.arange(COUNT), np.diff(ADJACENCY.offsets))]))
GRAPH = Graph(ADJACENCY, np.zeros(COUNT, np.int32), np.zeros(COUNT, np.uint8), ["a"], encode_ids([""] * COUNT))
FEATURES = torch.randn(COUNT, 5, generator=torch.Generator().manual_seed(0)).relu()
TABLE = Table.from_rows(range(COUNT), FEATURES.numpy())
SEEDS = np.array([29, 3, 17, 8, 11], np.int32)


@pytest.fixture(params=["dense", "sparse"])
def table(request, tmp_path):
    if request.param == "dense":
        return TABLE

    def rows_of(keys):
        rows = FEATURES.numpy()[keys]
        offsets, columns = np.r_[0, np.count_nonzero(rows, axis=1).cumsum()], rows.nonzero()[1].astype(np.int32)
        return SparseRows(offsets, columns, rows[rows != 0], 5)

    write_table(tmp_path, range(COUNT), rows_of, 5, sparse=True)
    return Table.load(tmp_path)


def sampled(fanouts, *, self_loops, key=0, table=TABLE):
    batch = NeighbourSampler(ADJACENCY, fanouts, self_loops=self_loops).sample(SEEDS, key)
    return TensorBatch(batch, GRAPH, table, CPU, self_loops=self_loops)


def evaluated(model, *, self_loops=False, step=1000, table=TABLE, hidden=False):
    sampling, settings = SamplingSettings(self_loops=self_loops), TrainingSettings(test_batch_size=step)
    return Inference(GRAPH, SEEDS, sampling, settings, CPU).outputs(model, table, hidden=hidden)


def normalised_adjacency(self_loops):
    matrix = torch.zeros(COUNT, COUNT)
    matrix[SOURCES, TARGETS] = matrix[TARGETS, SOURCES] = 1
    matrix.fill_diagonal_(float(self_loops))
    norms = matrix.sum(dim=1).clamp(min=1).rsqrt()
    return norms[:, None] * matrix * norms


def reference_layer(model, index, self_loops):
    """Build PyTorch Geometric's layer from the parameters of ours."""
    weights, bias = model.weights[index].T, model.biases[index]
    sizes = weights.shape[1], len(bias)
    if isinstance(model, GCN):
        layer, state = GCNConv(*sizes, add_self_loops=self_loops), {"lin.weight": weights, "bias": bias}
    elif isinstance(model, GraphSAGE):
        neighbours, own = weights.chunk(2)
        layer, state = SAGEConv(*sizes), {"lin_l.weight": neighbours, "lin_l.bias": bias, "lin_r.weight": own}
    else:
        source, target = model.source_attention[index], model.target_attention[index]
        layer = GATConv(sizes[0], source.shape[1], heads=len(source))
        state = {"lin.weight": weights, "bias": bias, "att_src": source[None], "att_dst": target[None]}
    layer.load_state_dict(state)
    return layer


@pytest.mark.parametrize(
    ("kind", "self_loops"), [(GCN, False), (GCN, True), (GraphSAGE, False), (GAT, False), (GAT, True)]
)
@pytest.mark.parametrize("hidden", [2, 40])  # for either order of multiplying
def test_a_built_in_network_equals_that_of_pytorch_geometric(kind, self_loops, hidden, table):
    generator = torch.Generator().manual_seed(0)
    model = kind([5, hidden, 3], 0, generator, *([2] if kind is GAT else []))
    for bias in model.biases:
        bias.data.normal_(generator=generator)
    first, second = (reference_layer(model, index, self_loops) for index in range(2))
    states = first(FEATURES, EDGE_INDEX).relu()
    expected = second(states, EDGE_INDEX)[SEEDS]

    batch = sampled([-1, -1], self_loops=self_loops, table=table)
    outputs = model(batch.blocks, batch.rows)
    torch.testing.assert_close(outputs, expected)
    (outputs.square().sum() + expected.square().sum()).backward()
    matrices = [parameter.grad for name, parameter in first.named_parameters() if name.endswith(".weight")]
    torch.testing.assert_close(model.weights[0].grad.T, torch.cat(matrices), atol=1e-4, rtol=1e-4)
    for step in (1, 4, 1000):
        torch.testing.assert_close(evaluated(model, self_loops=self_loops, step=step, table=table), expected)
    torch.testing.assert_close(evaluated(model, self_loops=self_loops, table=table, hidden=True), states[SEEDS])


class Plain(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = torch.nn.ModuleList([layer(5, 4), layer(4, 3)])

    def forward(self, x, edge_index):
        return self.layers[1](self.layers[0](x, edge_index).relu(), edge_index)


class Layered(Network):
    def __init__(self, plain):
        super().__init__()
        self.layers = plain.layers

    def layer(self, index, block, values):
        values = self.layers[index]((values, values[: block.target_count]), block.edge_index)
        return values if index else values.relu()


def test_own_networks_of_both_forms_see_what_they_would_in_the_whole_graph(table, monkeypatch):
    plain, batch = Plain(SAGEConv), sampled([-1, -1], self_loops=False, table=table)
    expected = plain(FEATURES, EDGE_INDEX)[SEEDS]
    torch.testing.assert_close(plain(batch.x, batch.edge_index)[: batch.batch_size], expected)
    torch.testing.assert_close(Layered(plain)(batch.blocks, batch.rows), expected)
    torch.testing.assert_close(evaluated(Layered(plain), step=2, table=table), expected)
    monkeypatch.setattr(inference, "WHOLE_GRAPH_VALUES", 0)
    torch.testing.assert_close(evaluated(plain, step=2, table=table), expected)


def test_a_plain_network_that_counts_degrees_is_evaluated_exactly():
    plain = Plain(GCNConv)
    torch.testing.assert_close(evaluated(plain, step=2), plain(FEATURES, EDGE_INDEX)[SEEDS])


def test_the_edges_for_all_layers_give_each_node_one_draw_of_neighbours():
    batch = sampled([2, 3], self_loops=False)
    edges = batch.n_id[batch.edge_index].T.tolist()
    assert len({*map(tuple, edges)}) == len(edges)
    assert all(edge in EDGE_INDEX.T.tolist() for edge in edges)
    expanded = batch.blocks[0].target_count
    fanouts = np.where(np.arange(expanded) < len(SEEDS), 2, 3)
    degrees = np.diff(ADJACENCY.offsets)[batch.n_id[:expanded]]
    assert np.bincount(batch.edge_index[1], minlength=expanded).tolist() == np.minimum(degrees, fanouts).tolist()


def test_sampled_blocks_are_unbiased():
    batches = (sampled([2], self_loops=True, key=key) for key in range(2000))
    draws = [batch.blocks[0].normalised @ batch.x for batch in batches]
    expected = (normalised_adjacency(True) @ FEATURES)[SEEDS]
    torch.testing.assert_close(torch.stack(draws).mean(dim=0), expected, atol=0.04, rtol=0)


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

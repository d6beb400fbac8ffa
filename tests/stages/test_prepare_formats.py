"""Graphs as they are published: named files and columns, and the formats besides the usual folder's."""

import gzip
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv
from pydantic import ValidationError
from scipy import sparse

from submitter.stage import InputError
from submitter_plugins.stages import csr
from submitter_plugins.stages.ctr.reader import read_clicks
from submitter_plugins.stages.ctr.settings import DataSettings
from submitter_plugins.stages.data_settings import PrepareArgs
from submitter_plugins.stages.graph import Adjacency
from tests.stages.preparing import (
    EDGES,
    FEATURES,
    LABELS,
    LINKS,
    NODES,
    USUAL,
    Preparer,
    instead,
    links_of,
    nodes_of,
    save,
)

PAIRS = np.array([[0, 1], [1, 2], [3, 1]])
MATRIX = sparse.coo_matrix((np.ones(3), PAIRS.T), (5, 5))
NOTHING = dict.fromkeys(USUAL)
ORDER = [3, 0, 4, 1, 2]
WORDS = {"3": [9, 2], "0": [0], "4": [], "1": [2, 2, 5], "2": [1]}


@pytest.fixture
def prepare(tmp_path):
    return Preparer(tmp_path)


def rows(header, row, order=ORDER):
    return header + "".join(row.format(node, *FEATURES[node]) + "\n" for node in order)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("edges.npy", PAIRS, {}),
        ("edges.npy", PAIRS.T.astype(">u2"), {}),
        ("edges.npy", np.c_[np.r_[PAIRS, PAIRS], np.full(6, 0.5)], {}),
        ("edges.npy", PAIRS.astype(str), {}),
        ("edges.npy", MATRIX.toarray(), {}),
        ("edges.npz", MATRIX, {}),
        ("edges.npz", {"dst": PAIRS[:, 1], "src": PAIRS[:, 0]}, {}),
        ("edges.npz", {"x": FEATURES, "edge_index": PAIRS.T}, {"array": "edge_index"}),
        ("edges.parquet", {"weight": [0.5] * 3, "Source": PAIRS[:, 0], "Target": PAIRS[:, 1].astype(str)}, {}),
        ("edges.parquet/part-0.parquet", {"a": PAIRS[:, 0] * 1.0, "b": PAIRS[:, 1]}, {}),
        ("edges.csv", "when,cited,by\n9,1,0\n9,2,1\n9,1,3\n", {"src": "By", "dst": "cited"}),
        ("edges.csv", "9,1,0\n9,2,1\n9,1,3\n9,1,3\n", {"src": 3, "dst": 2}),
        ("edges.csv", ",0,1\n0,0,1\n1,1,2\n2,3,1\n", {}),
    ],
)
def test_edges_in_any_form(prepare, name, content, settings):
    graph, _ = prepare(instead(name, content), edges=settings, directed=True)
    assert links_of(graph) == sorted(LINKS)


@pytest.mark.parametrize("directed", [True, False])
def test_the_adjacency_is_that_of_scipy(directed, monkeypatch):
    monkeypatch.setattr(csr, "SORT_EDGES", 50)
    sources, targets = np.random.default_rng(0).zipf(1.5, (2, 3000)) % 200 + 3
    expected = sparse.csr_matrix((sources != targets, (targets, sources)), (210, 210))
    expected = expected if directed else expected + expected.T
    expected.eliminate_zeros()
    adjacency = Adjacency.from_edges(sources, targets, 210, directed=directed)
    assert (adjacency.offsets.tolist(), adjacency.sources.tolist()) == (list(expected.indptr), list(expected.indices))


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("features.csv", rows("id,a,b\n", "{},{},{}"), {}),
        ("features.csv", rows("paper;a;title;b\n", "{0};{1};On {0};{2}").replace(".0", ",0"), {}),
        ("features.csv", rows("a,year,key,b\n", "{1},2020,{0},{2}"), {"node": "key", "columns": ["a", "b"]}),
        ("features.csv", rows(",0,1\n", "{},{},{}"), {}),
        ("features.txt", rows("", "{} {:e} {:e}"), {}),
        ("features.txt", rows("", "{1} {2}", range(5)), {"node": "none"}),
        ("features.parquet", {"id": ORDER, "a": FEATURES[ORDER, 0], "b": FEATURES[ORDER, 1].astype(int)}, {}),
        ("features.parquet", {"vector": FEATURES[ORDER].tolist(), "id": ORDER, "photo": [b"\xff"] * 5}, {}),
        ("features.npy", np.c_[ORDER, FEATURES[ORDER]], {"node": 1}),
        ("features.json", {node: FEATURES[node].tolist() for node in ORDER}, {}),
        ("features.json", {node: FEATURES[node].astype(int).tolist() for node in ORDER}, {"lists": "vectors"}),
        ("features.json", {node: {"b": 2 * node + 1, "a": 2 * node} for node in ORDER}, {}),
    ],
)
def test_features_in_any_form(prepare, name, content, settings):
    graph, features = prepare(instead(name, content), features=settings)
    assert list(nodes_of(graph).items()) == list(NODES.items())
    np.testing.assert_array_equal(features, FEATURES)


def test_a_map_of_feature_numbers_is_found_and_stays_sparse(prepare):
    files = {"wiki_edges.csv": EDGES, "wiki_target.csv": LABELS, "wiki.json": WORDS, "LICENSE": "text"}
    graph, features = prepare(NOTHING | files)
    assert prepare.table.sparse
    assert nodes_of(graph) == NODES
    assert np.argwhere(features == 1).tolist() == [[0, 0], [1, 2], [1, 5], [2, 1], [3, 2], [3, 9]]


def test_the_labels_of_a_node_table_are_not_among_its_features(prepare, capsys):
    table = rows("key,a,kind,b,train_mask,test_mask\n", "{0},{1},7,{2},1,0").replace("7,9.0,1,0", "8,9.0,0,1")
    files = NOTHING | {"edges.csv": EDGES, "pages.csv": table}
    graph, features = prepare(files, features="pages.csv", labels={"file": "pages.csv", "node": "key", "label": "kind"})
    np.testing.assert_array_equal(features, FEATURES)
    assert (graph.labels.tolist(), graph.splits.tolist()) == ([0, 0, 0, 0, 1], [1, 1, 1, 1, 3])
    assert "features: a, b; ignored: kind, train_mask, test_mask" in capsys.readouterr().out


def test_without_features_every_id_is_a_node(prepare, capsys):
    edges = 'src,dst\n10,"say ""é"""\n9,99999999999\nb,10\n'
    graph, features = prepare({"edges.csv": edges, "labels.csv": "id,y,split\na,x,train\n9,y,test"}, features="None")
    assert graph.node_ids() == ["9", "10", "a", "b", 'say "é"', "99999999999"]
    assert ("b", "10") in links_of(graph)
    assert features.shape == (6, 0)
    assert "3 ids, such as 'a', are not whole numbers" in capsys.readouterr().out


def test_without_features_an_unknown_header_does_not_become_nodes(prepare):
    files = {"edges.csv": "fan,idol\nann,bo\nbo,cy\ncy,ann\n", "labels.csv": "who,team\nann,a\nbo,b\ncy,a\n"}
    with pytest.raises(InputError, match="line 1: fan, idol could be a header or a row"):
        prepare(files, features="none")
    with pytest.raises(InputError, match="line 1: who, team could be"):
        prepare(files, features="none", edges={"src": "fan", "dst": "idol"})
    graph, _ = prepare(files, features="none", edges={"src": 1, "dst": 2}, labels={"node": "who"})
    assert graph.node_ids() == ["bo", "cy", "ann", "fan", "idol"]


OGB = {
    "raw/edge.csv.gz": "0,1\n1,2\n3,1\n",
    "raw/edge-feat.csv.gz": "7\n7\n7\n",
    "raw/node-feat.csv.gz": rows("", "{1},{2}", range(5)),
    "raw/node-label.csv.gz": "4\n2\n4\n2\nnan\n",
    "raw/num-node-list.csv.gz": "5\n",
    "raw/num-edge-list.csv.gz": "3\n",
    "split/time/train.csv.gz": "1\n0\n",
    "split/time/valid.csv.gz": "2\n",
    "split/time/test.csv.gz": "3\n4\n",
}


def gzipped(files):
    return NOTHING | {name: gzip.compress(text.encode()) for name, text in files.items()}


def test_an_ogb_folder(prepare):
    graph, features = prepare(gzipped(OGB), directed=True)
    assert links_of(graph) == sorted(LINKS)
    assert list(nodes_of(graph).values()) == [("4", 1), ("2", 1), ("4", 2), ("2", 3), (None, 3)]
    np.testing.assert_array_equal(features, FEATURES)

    raw = str(prepare.out.parent / "my data/raw")
    assert nodes_of(prepare(data=raw, features="none")[0]) == nodes_of(graph)
    assert PrepareArgs(data=raw).input_paths() == [raw, f"{raw}/../split"]


def test_one_of_several_ogb_splits_is_chosen(prepare):
    files = gzipped(OGB | {"split/random/train.csv.gz": "3\n", "raw/node-label.csv.gz": "0,1\n1,1\n1,0\n0,0\n0,1\n"})
    with pytest.raises(InputError, match="one of random, time, none"):
        prepare(files, task="multilabel")
    graph, _ = prepare(files, task="multilabel", labels={"split": "random"})
    assert (graph.splits.tolist(), graph.labels[:2].tolist()) == ([0, 0, 0, 1, 0], [[0, 1], [1, 1]])


def test_a_relative_path_starts_in_the_data_folder_or_else_in_the_current_one(prepare, tmp_path, monkeypatch):
    for name, content in {"data/e.csv": EDGES, "e.csv": "0,4\n", "l.csv": LABELS}.items():
        save(tmp_path / name, content)
    args = {"data": "data", "edges": "e.csv", "labels": {"file": "l.csv"}, "features": "none", "directed": True}
    assert PrepareArgs(**args).input_paths(tmp_path) == ["data", "data/e.csv", "l.csv"]
    monkeypatch.chdir(tmp_path)
    assert links_of(prepare(**args)[0]) == sorted(LINKS)
    assert links_of(prepare(**args | {"data": ""})[0]) == [("0", "4")]


def test_settings_that_are_not_given_stay_out_of_a_nodes_key():
    args = PrepareArgs(data="folder", edges="", features=None)
    assert (list(args.model_dump()), args.input_paths()) == (
        ["data", "directed", "scaling", "shards", "seed"],
        ["folder"],
    )
    args = PrepareArgs(edges=Path("e.csv"), labels={"file": "l.csv", "label": 2})
    assert args.model_dump(mode="json")["labels"] == {"file": "l.csv", "label": ["2"]}
    assert PrepareArgs(**args.model_dump()) == args


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"edges": ["a.csv"]}, "Write a path, or a mapping"),
        ({"edges": {"file": "a.csv", "source": "a"}}, "edges.source"),
        ({"labels": "l.csv"}, "no file is given for the edges"),
        ({"data": "d", "labels": {"transform": "log"}, "task": "link"}, "is for amounts"),
    ],
)
def test_bad_settings_are_refused_at_planning(args, message):
    with pytest.raises(ValidationError, match=message) as refusal:
        PrepareArgs(**args)
    assert refusal.value.error_count() == 1


BAD_INPUT = [
    ("features.npy", None, {}, "set `features: none`"),
    ("labels.csv", None, {}, "set `task: link`"),
    ("edges.csv", EDGES, {"edges": "other.csv"}, "other.csv: no such file"),
    ("edges.csv", EDGES, {"edges": {"src": "from"}}, "no column is called 'from'"),
    ("edges.csv", EDGES, {"edges": {"src": "dst", "dst": 2}}, "names one column twice"),
    ("edges.npy", PAIRS[[0, 2]], {}, "an array of shape (2, 2)"),
    ("edges.npy", PAIRS + 0.5, {}, "row 0 (from 0): node '0.5' has no feature row"),
    ("edges.npz", sparse.eye(4, format="csr"), {}, "matrix of 4 nodes, where the other files have 5"),
    ("edges.npz", sparse.eye(4, 5, format="csr"), {}, "is not an adjacency matrix"),
    ("edges.parquet", EDGES, {}, "cannot be read as Parquet"),
    ("edges.parquet", {"src": [0, None], "dst": [1, 2]}, {}, "row 1 (from 0): a node id is missing"),
    ("edges.parquet", {"src": pa.array([{"a": 1}]), "dst": [1]}, {}, "column src holds struct"),
    ("labels.npy", np.arange(4), {}, "4 labels for 5 nodes"),
    ("features.csv", rows("id,a,b\n", "{},{},{}").replace("8.0", ""), {}, "line 4: a number is missing in column a"),
    ("features.csv", rows("id,a,b\n", "{},{},{}").replace("8.0", "8kg"), {}, "line 4: '8kg' in column a is not"),
    ("features.csv", rows("id;a\n", "{};1,000"), {}, "line 2: '1,000' in column a is not"),
    ("features.csv", rows("id,a,b\n", "{},{},{}", [0, 1, 2, 3, 1]), {}, "line 6: node '1' is also on line 3"),
    ("features.csv", rows("id,a,b\n", "{},{},{}", [0, 1, 2]), {}, "node '3' has no feature row"),
    ("features.parquet", {"x": [[1.0], [1.0, 2.0]]}, {}, "row 1 (from 0): 2 values in column x"),
    ("features.json", {node: [node, 9] for node in ORDER}, {}, "could be feature numbers or a vector"),
    ("features.json", WORDS | {"2": [0.5]}, {}, "node '0': 1 values, where the first node has 2"),
    ("features.json", WORDS | {"2": [[1]]}, {}, "node '2': [1] is not a finite"),
    ("features.json", '{"0": [1], "0": [1, 2]}', {}, "entry 2: node '0' is also on entry 1"),
    ("features.json", "[1]", {}, "expected a map"),
    ("features.json", "{", {}, "not JSON"),
    ("features.npz", sparse.eye(5, format="csr") * np.inf, {}, "row 0, column 0 (from 0): inf is not"),
]


@pytest.mark.parametrize(("name", "content", "args", "message"), BAD_INPUT, ids=[case[3] for case in BAD_INPUT])
def test_bad_input_is_refused_with_place_cause_and_remedy(prepare, name, content, args, message):
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        prepare(instead(name, content), **args)
    assert "my data" in refusal.value.file
    assert refusal.value.remedy


def test_a_click_log_may_be_parquet(tmp_path):
    log = {"site": ["a", "b", None] * 20, "price": np.arange(60) / 8, "clicked": [True, False] * 30}
    save(tmp_path / "new/log.parquet", log)
    csv.write_csv(pa.table(log), tmp_path / "log.csv")
    from_parquet, from_text = (read_clicks(DataSettings(data=str(folder))) for folder in (tmp_path / "new", tmp_path))
    assert from_parquet.columns == ["site", "price"]
    assert from_parquet.identity == from_text.identity

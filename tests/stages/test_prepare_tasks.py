"""The labels of each task, the scaling of features, and new data for a trained model."""

import re

import numpy as np
import pytest
from scipy import sparse

from submitter.stage import InputError
from submitter_plugins.stages.graph import NO_LABEL, Split
from tests.stages.preparing import FEATURES, LABELS, NODES, Preparer, instead, links_of, nodes_of

SPARSE = sparse.csr_matrix([[3, 0, 0, 0], [0, -2, 0, 0], [4, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]])


@pytest.fixture
def prepare(tmp_path):
    return Preparer(tmp_path)


def labelled(*cells, header="node,label"):
    return {"labels.csv": "\n".join([header, *(f"{node},{cell}" for node, cell in enumerate(cells))])}


@pytest.mark.parametrize(
    ("header", "extra"),
    [("node,label,name", "Ann"), ("node,label,name,year", "Ann,2020"), ("node,label,note", ""), ("", "Ann")],
)
def test_other_columns_of_the_labels_are_ignored(prepare, header, extra):
    plain, _ = prepare(labelled(*"ababa"))
    graph, _ = prepare(labelled(*(f"{label},{extra}" for label in "ababa"), header=header))
    assert nodes_of(graph) == nodes_of(plain)


def test_classes_may_have_the_names_of_splits(prepare):
    assert prepare(labelled("dev", "test", "dev", header="node,stage"))[0].classes == ["dev", "test"]


def test_a_split_is_known_by_its_values_unless_it_is_turned_off(prepare):
    files = {"labels.csv": re.sub(r",(t\w+|val)\n", r",2020,\1\n", LABELS.replace("split", "year,fold"))}
    assert nodes_of(prepare(files)[0]) == NODES
    assert nodes_of(prepare(files, labels={"split": "none"})[0]) != NODES


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.npy", np.array([1, 0, -1, 1, 0])),
        ("labels.npy", np.array([[1], [0], [np.nan], [1], [0]])),
        ("labels.npy", np.array([[0, 1], [1, 0], [0, 0], [0, 1], [1, 0]])),
        ("labels.txt", "1\n0\nNA\n1\n0\n"),
        ("labels.csv", "kind\n1\n0\nNA\n1\n0\n"),
        ("labels.parquet", {"y": [1, 0, None, 1, 0]}),
    ],
)
def test_labels_without_ids_are_in_the_order_of_the_nodes(prepare, name, content):
    graph, _ = prepare(instead(name, content), task="classify")
    assert (graph.classes, graph.labels.tolist()) == (["0", "1"], [1, 0, NO_LABEL, 1, 0])


@pytest.mark.parametrize("mark", ["", "?", "-1"])
def test_unlabelled_test_nodes_keep_their_split(prepare, mark):
    graph, _ = prepare(labelled("0,train", "1,train", f"{mark},test", header="node,label,split"))
    assert (graph.classes, graph.splits.tolist()) == (["0", "1"], [1, 1, 3, 0, 0])
    assert len(graph.nodes_in(Split.TEST)) == 0


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [
        ([171, 8089, 8568, 47178, 3634], "look like amounts"),
        ([0.5, 1.5, 0.5, 1.5, 0.5], "look like amounts"),
        (["a", "b", "a|b", "a", "b"], "line 4: label 'a|b' looks like several classes"),
        (["a", "b", "a;b", "a", "b"], "looks like several classes"),
    ],
)
def test_doubtful_labels_become_classes_only_if_the_task_says_so(prepare, cells, doubt):
    with pytest.raises(InputError, match=re.escape(doubt)):
        prepare(labelled(*cells))
    assert set(prepare(labelled(*cells), task="classify")[0].classes) == set(map(str, cells))


def test_amounts_are_kept_unless_their_logarithms_are_asked_for(prepare, capsys):
    files, amounts = labelled(1, '"2,000.5"', "NA", 3, "1e1"), [1, 2000.5, np.nan, 3, 10]
    graph, _ = prepare(files, task="regress")
    np.testing.assert_array_equal(graph.labels, amounts)
    assert graph.splits[2] == Split.NONE
    assert "very skewed" in capsys.readouterr().out
    graph, _ = prepare(files, labels={"transform": "log"})
    np.testing.assert_allclose(graph.labels, np.log(amounts), rtol=1e-6)
    assert (graph.task, graph.transform, graph.labels.dtype) == ("regress", "log", np.float32)


@pytest.mark.parametrize("cells", [("1 234,5", "0,25"), ("1.234,5", "0,25"), ("1,234.5", ".25"), ("1'234.5", "2.5E-1")])
def test_amounts_as_spreadsheets_write_them(prepare, cells):
    graph, _ = prepare({"labels.csv": "id;price\n0;{}\n1;{}\n2;NA\n3;7\n".format(*cells)}, task="regress")
    assert graph.labels[[0, 1, 3]].tolist() == [1234.5, 0.25, 7]


TAGS = [[1, 0], [1, 1], [NO_LABEL] * 2, [0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        (labelled("a", "b | a", "", "b", "a"), {}),
        ({"labels.csv": "id,tags\n0,a|\n1,a|b\n3,b|\n4,a|\n"}, {}),
        ({"labels.csv": "0,a\n1,a|b\n3,b\n4,a|a\n"}, {}),
        (labelled("['a']", "\"['a', 'b']\"", "", "['b']", "['a']"), {}),
        (labelled("1,0", "1,1", ",", "0,1", "1,0", header="id,a,b"), {}),
        (
            labelled("True,1,no", "True,0,yes", ",0,", "False,1,yes", "True,1,no", header="id,a,c,b"),
            {"label": ["a", "b"]},
        ),
        ({"labels.csv": "0,a\n1,a\n1,b\n3,b\n4,a\n"}, {}),
        (instead("labels.parquet", {"id": [0, 1, 3, 4], "tags": [["a"], ["a", "b"], ["b"], ["a"]]}), {}),
        (instead("labels.npz", {"a": np.array(TAGS)[:, 0], "b": np.array(TAGS)[:, 1]}), {}),
    ],
)
def test_several_classes_for_a_node(prepare, files, settings):
    graph, _ = prepare(files, task="multilabel", labels=settings)
    assert (graph.classes, graph.labels.tolist(), graph.labels.dtype) == (["a", "b"], TAGS, np.int8)


@pytest.mark.parametrize(
    ("files", "args", "message"),
    [
        (labelled("1,0", "1,1", "0,1", header="id,a,b"), {}, "Set `task: multilabel`"),
        (labelled("1,0", "1,1", "0,1", header="id,a,b"), {"task": "classify"}, "line 3: the node has several classes"),
        (labelled("1,0", "1,", "0,1", header="id,a,b"), {"task": "multilabel"}, "line 3: nan does not say whether"),
        (labelled("Ann,a", "Bo,b", header="id,who,topic"), {}, "Name them in `labels.node` and `labels.label`"),
        (labelled("Ann,", "Bo,", header="id,who,topic"), {}, "cannot tell which of the columns id, who, topic"),
        (labelled(1, 0, 2), {"labels": {"transform": "log"}}, "line 3: 0 has no logarithm"),
        (labelled(1, "many", 2), {"task": "regress"}, "line 3: 'many' in column label is not"),
        ({"edges.csv": "0,1\n1,0\n"}, {"task": "link"}, "no edge is left for training"),
        (
            {"edges.csv": "0,1\n1,2\n2,0\n"},
            {"task": "link", "features": "none"},
            "only 0 pairs of nodes are not linked",
        ),
    ],
)
def test_labels_that_do_not_suit_the_task_are_refused(prepare, files, args, message):
    with pytest.raises(InputError, match=re.escape(message)):
        prepare(files, **args)


def pairs_in(array):
    return set(map(tuple, array.tolist()))


def both_ways(pairs):
    return pairs | {(b, a) for a, b in pairs}


@pytest.mark.parametrize("directed", [True, False])
def test_held_out_links_are_hidden_in_both_directions(prepare, directed):
    edges = np.random.default_rng(0).integers(40, size=(600, 2))
    files = instead("edges.npy", edges) | {"labels.csv": None}
    graph, _ = prepare(files, task="link", features="none", directed=directed)
    train, val, test = (graph.links[split] for split in (Split.TRAIN, Split.VAL, Split.TEST))
    distinct = {(a, b) if directed else (min(a, b), max(a, b)) for a, b in edges.tolist() if a != b}
    assert sorted(map(tuple, np.r_[train.present, val.present, test.present].tolist())) == sorted(distinct)
    assert [len(part.present) / len(distinct) for part in (val, test)] == pytest.approx([0.05, 0.1], abs=0.015)

    stored = {(int(a), int(b)) for a, b in links_of(graph)}
    assert stored == (pairs_in(train.present) if directed else both_ways(pairs_in(train.present)))
    assert not stored & both_ways(pairs_in(val.present) | pairs_in(test.present))

    assert [len(part.absent) for part in (train, val, test)] == [0, len(val.present), len(test.present)]
    absent = both_ways(pairs_in(val.absent) | pairs_in(test.absent))
    assert len(absent) == 2 * (len(val.absent) + len(test.absent))
    assert not absent & distinct

    again, other = (prepare(files, task="link", features="none", directed=directed, seed=seed)[0] for seed in (0, 1))
    assert links_of(graph) == links_of(again) != links_of(other)


def test_the_edges_may_have_a_split_of_their_own(prepare):
    files = {"edges.csv": "a,b,part\n0,1,train\n1,2,train\n2,1,test\n3,4,valid\n0,4,\n"}
    graph, _ = prepare(files, task="link", edges={"split": "part"})
    assert [links.present.tolist() for links in graph.links.values()] == [[[0, 1]], [[3, 4]], [[1, 2]]]


@pytest.mark.parametrize(
    ("task", "shape"), [("regress", (3000,)), ("multilabel", (3000, 3)), ("link", (3000,))], ids=lambda value: value[0]
)
def test_a_generated_graph_suits_the_task(prepare, task, shape):
    graph, features = prepare(data="", task=task, features="none")
    assert (graph.task, graph.labels.shape, features.shape) == (task, shape, (3000, 0))
    assert len(graph.links[Split.TEST].present if task == "link" else graph.nodes_in(Split.TEST)) > 500


@pytest.mark.parametrize("value", [1, 0.1])
def test_one_constant_feature_is_kept(prepare, value):
    _, rows = prepare({"features.npy": np.full(5, value)}, scaling="auto")
    np.testing.assert_array_equal(rows, np.full((5, 1), value, np.float32))


def test_sparse_features_are_centred_only_if_that_is_asked_for(prepare):
    _, rows = prepare(instead("features.npz", SPARSE), scaling="auto")
    assert prepare.table.sparse
    np.testing.assert_allclose(rows, SPARSE.toarray() / np.sqrt([5, 0.8, 1, 0.2]), rtol=1e-6)
    _, rows = prepare(instead("features.npz", SPARSE), scaling="columns")
    np.testing.assert_allclose(rows, prepare({"features.npy": SPARSE.toarray()}, scaling="columns")[1], rtol=1e-6)
    _, rows = prepare(instead("features.npz", abs(SPARSE)), scaling="auto")
    np.testing.assert_array_equal(rows, SPARSE.toarray() != 0)


def test_new_data_gets_the_columns_classes_and_scaling_of_the_old(prepare):
    old = "id,a,b\n" + "".join(f"{node},{a},{b}\n" for node, (a, b) in enumerate(FEATURES))
    _, scaled = prepare(instead("features.csv", old), scaling="columns", directed=True)
    like = prepare.out
    files = instead("features.csv", "B,c,id,A\n9,7,x,8\n1,7,y,0\n") | {"edges.csv": "x,y\n", "labels.csv": None}
    graph, rows = prepare(files, like=like, labels="labels.csv")
    np.testing.assert_array_equal(rows, scaled[[4, 0]])
    assert (graph.classes, links_of(graph), graph.labelled.any()) == (["café", "tea"], [("x", "y")], False)
    graph, _ = prepare(files | {"labels.csv": "x,tea\ny,milk\n"}, like=like)
    assert nodes_of(graph) == {"x": ("tea", 0), "y": (None, 0)}
    graph, _ = prepare(files, like=like, labels={"file": "features.csv", "label": "kind"})
    assert not graph.labelled.any()
    with pytest.raises(InputError, match="1 features, where the model was trained on 2"):
        prepare({"features.npy": np.ones(5)}, like=like)


def test_new_data_keeps_all_its_edges_and_only_the_known_features(prepare):
    files = instead("features.json", {node: list(range(node % 3, 9, 4)) for node in range(5)})
    prepare(files, task="link")
    graph, rows = prepare(files | {"features.json": {node: [node, 20] for node in range(5)}}, like=prepare.out)
    assert (graph.task, len(links_of(graph)), len(graph.links[Split.TEST].present)) == ("link", 6, 0)
    np.testing.assert_array_equal(rows, np.eye(5, 9))


def test_a_folder_without_statistics_leaves_the_scaling_to_the_new_data(prepare, capsys):
    _, scaled = prepare(scaling="columns")
    (prepare.out / "scaling.npz").unlink()
    _, rows = prepare({"features.npy": 2 * FEATURES}, like=prepare.out, scaling="auto")
    np.testing.assert_array_equal(rows, scaled)
    assert "has no scaling statistics" in capsys.readouterr().out


def test_a_copy_of_the_labels_is_no_feature(prepare):
    table = "id,size,Label\n" + "".join(f"{node},{node + 0.5},{node % 2}\n" for node in range(5))
    assert prepare(instead("features.csv", table))[1].tolist() == [[node + 0.5] for node in range(5)]
    assert prepare(instead("features.csv", table), features={"columns": ["size", "label"]})[1].shape == (5, 2)


def test_lists_as_pandas_writes_them_are_not_taken_for_classes(prepare):
    with pytest.raises(InputError, match="looks like several classes"):
        prepare(labelled("['a']", "\"['a', 'b']\"", "['b']"))


@pytest.mark.parametrize("word", ["unknown", "NA"])
def test_a_class_that_may_mean_no_label_is_named(prepare, capsys, word):
    prepare(labelled("a", "b", word, word, word))
    assert f"warning: {word!r} counts as a class" in capsys.readouterr().out


def test_the_header_of_an_unnamed_pandas_series(prepare):
    assert prepare(labelled(1, 0, 1, 0, 1, header=",0"))[0].labels.tolist() == [1, 0, 1, 0, 1]


def test_an_unknown_header_is_given_a_remedy_that_works(prepare):
    files = labelled("x", "y", "x", "y", "x", header="txId,kind") | instead("edges.csv", "src,dst\nu0,u1\n")
    files["labels.csv"] = re.sub(r"\n(\d)", r"\nu\1", files["labels.csv"])
    files |= instead("features.csv", "id,size\n" + "".join(f"u{node},{node}.5\n" for node in range(5)))
    with pytest.raises(InputError, match=r"If this row is a header.*`labels.node`"):
        prepare(files)
    assert prepare(files, labels={"node": "txId", "label": "kind"})[0].classes == ["x", "y"]


def test_labels_in_json_are_refused_as_such(prepare):
    with pytest.raises(InputError, match="JSON is read only for features"):
        prepare({"classes.json": {"0": 1}}, labels="classes.json")


def test_links_heed_a_split_column_and_refuse_rows_that_are_no_edges(prepare):
    edges = "src,dst,Split,{}\n0,1,train,1\n1,2,train,0\n2,3,val,1\n3,4,test,1\n"
    graph, _ = prepare({"edges.csv": edges.format("weight")}, task="link")
    assert [sorted(graph.links[split].present[0]) for split in (Split.VAL, Split.TEST)] == [[2, 3], [3, 4]]
    with pytest.raises(InputError, match="a 0 in column label may mean that there is no edge"):
        prepare({"edges.csv": edges.format("label")}, task="link")

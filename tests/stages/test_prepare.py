import gzip
import re

import numpy as np
import pytest
from scipy import sparse

from submitter.stage import InputError
from submitter_plugins.stages.definitions import Prepare
from submitter_plugins.stages.graph import NO_LABEL, Graph, Split
from submitter_plugins.stages.reading import text as text_reader
from tests.stages.preparing import EDGES, FEATURES, LABELS, LINKS, NODES, Preparer, links_of, nodes_of
from tests.stages.running import run_stage


@pytest.fixture
def prepare(tmp_path):
    return Preparer(tmp_path)


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def headless(text):
    return text.split("\n", 1)[1]


SPELLINGS = {
    "plain": str,
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " "),
    "aligned": each_line(lambda line: "".join(f"{cell:>8}" for cell in line.split(","))),
    "tabs and spaces": lambda text: text.replace(",", "\t").replace("3\t1", "3 1"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";"),
    "padded": lambda text: text.replace(",", " , "),
    "quoted": each_line(lambda line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "no header": headless,
    "upper-case header": lambda text: text.split("\n")[0].upper() + "\n" + headless(text),
    "other headings": lambda text: text.replace("src,dst", "citing,cited").replace("node,label", "paper,topic"),
    "columns reversed": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "index column": lambda text: "".join(f"{n or ''},{line}\n" for n, line in enumerate(text.splitlines())),
    "comments": lambda text: '# a "graph\n' + text.replace("\n1", " # note\n  # more\n1"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,,\n \n"),
    "title": lambda text: "Citations, all years\nExported today\n\n" + text,
    "title and no header": lambda text: "Citations\n" + headless(text),
    "trailing delimiters": lambda text: text.replace("\n", ",\n").replace(",\n", "\n", 1),
    "float ids": lambda text: re.sub(r"(\d)", r"\1.0", text),
    "exponents": lambda text: re.sub(r"(\d)", r"\1.000e+00", text),
    "no last line end": str.rstrip,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: headless(text).encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "utf-32": lambda text: text.encode("utf-32"),
    "two encodings": lambda text: text.encode().replace("é".encode(), b"\xe9", 1),
    "bom and windows-1252": lambda text: b"\xef\xbb\xbf" + text.encode("cp1252"),
    "accents apart": lambda text: text.replace("é", "e\u0301", 1),
    "joined files": lambda text: text.replace("\n3", "\n\ufeff3"),
    "converted twice": lambda text: text.replace("\n", "\r\r\n") + "\x1a",
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_graph(prepare, spelling):
    spell = SPELLINGS[spelling]
    graph, _ = prepare({"edges.csv": spell(EDGES), "labels.csv": spell(LABELS)}, directed=True)
    assert links_of(graph) == sorted(LINKS)
    assert nodes_of(graph) == NODES


def test_a_file_of_many_blocks_is_read_whole_and_its_lines_are_counted(prepare, monkeypatch):
    monkeypatch.setattr(text_reader, "BLOCK_BYTES", 64)
    pairs = np.random.default_rng(0).integers(5, size=(300, 2)).astype(str).tolist()
    spellings = ["{},{}\n"] * 40 + ["# note\n{}.0, {}\n", '\n"{}",{},\n']
    edges = "src,dst\n" + "".join(spellings[n % 42].format(*pair) for n, pair in enumerate(pairs) if pair[1] < "3")
    graph, _ = prepare({"edges.csv": edges}, directed=True)
    assert links_of(graph) == sorted({(a, b) for a, b in pairs if a != b < "3"})
    with pytest.raises(InputError, match=f"line {edges.count(chr(10)) + 1}: node '9'"):
        prepare({"edges.csv": edges + "1,9\n"})


def test_a_padded_id_is_its_row_number_or_else_an_id_of_its_own(prepare):
    edges = "src,dst\n" + "0,1\n" * 200 + "002,1\n2,3\n"
    graph, _ = prepare({"edges.csv": edges}, directed=True)
    assert links_of(graph) == [("0", "1"), ("002", "1"), ("002", "3")]
    graph, _ = prepare({"edges.csv": edges, "nodes.csv": "0\n1\n2\n3\n002"}, directed=True)
    assert links_of(graph) == [("0", "1"), ("002", "1"), ("2", "3")]


def test_file_names_take_any_case_and_the_usual_endings(prepare):
    files = {"edges.csv": None, "Edges.TSV.GZ": gzip.compress(EDGES.encode()), "labels.csv": None}
    graph, _ = prepare(files | {"LABELS.TXT": LABELS, "features.npy": None, "FEATURES.NPY": FEATURES})
    assert nodes_of(graph) == NODES


def test_edges_are_made_two_way_without_repeats_or_loops(prepare):
    graph, _ = prepare({"edges.csv": EDGES + "1,0\n0,1\n2,2\n"})
    assert links_of(graph) == sorted(LINKS | {link[::-1] for link in LINKS})


@pytest.mark.parametrize(
    "matrix",
    [sparse.coo_matrix(FEATURES), {"x": FEATURES}, np.asfortranarray(FEATURES.astype(">i2"))],
    ids=["sparse", "archive", "fortran"],
)
def test_features_may_be_any_matrix(prepare, matrix):
    _, rows = prepare({"features.npy": None, "features.npz": matrix})
    np.testing.assert_array_equal(rows, FEATURES)


def test_counts_are_scaled_by_row(prepare):
    counts = np.array([[1, 3, 0], [0, 0, 2], *[[0, 0, 0]] * 3])
    _, rows = prepare({"features.npy": counts}, scaling="auto")
    assert rows[:3].tolist() == [[0.25, 0.75, 0], [0, 0, 1], [0, 0, 0]]


def test_measurements_are_scaled_by_column(prepare):
    _, rows = prepare({"features.npy": np.c_[FEATURES * 1000, np.ones(5)]}, scaling="auto")
    np.testing.assert_allclose([rows.mean(axis=0), rows.std(axis=0)], [[0, 0, 1], [1, 1, 0]], atol=1e-6)


def renamed(text, ids):
    return re.sub(r"\d", lambda digit: ids[int(digit[0])], text)


@pytest.mark.parametrize("ids", ["zoe ann NA bo cy", "900 35 18446744073709551615 7 -2", "1 2 3 4 5", "00 01 02 03 04"])
def test_the_users_ids_are_kept(prepare, ids):
    ids = ids.split()
    files = {"edges.csv": renamed(headless(EDGES), ids), "labels.csv": renamed(LABELS + "4\n", ids)}
    graph, _ = prepare(files, directed=True)
    assert graph.node_ids() == ids
    assert links_of(graph) == sorted((ids[int(source)], ids[int(target)]) for source, target in LINKS)


def test_numbered_nodes_keep_their_rows_whatever_the_order_of_labels(prepare):
    graph, _ = prepare({"labels.csv": "".join(reversed(headless(LABELS + "4,,\n").splitlines(True)))})
    assert list(nodes_of(graph).items()) == list(NODES.items())


@pytest.mark.parametrize(
    ("header", "row"),
    [("", "{}"), ("paper\n", "{}"), ("Papers\n\nID\n", "{}"), ("sep=;\nname;id\n", "a, b;{}"), ("", "{}\tx")],
)
def test_a_node_list_gives_the_order_of_the_rows(prepare, header, row):
    graph, _ = prepare({"NODES.CSV": header + "\n".join(map(row.format, "42013"))})
    assert graph.node_ids() == ["4", "2", "0", "1", "3"]
    assert nodes_of(graph) == NODES


@pytest.mark.parametrize("row", ["4,,train", "4,NaN,Train", "4,-1,none", "4"])
def test_unlabelled_nodes_are_in_no_split(prepare, row):
    graph, _ = prepare({"labels.csv": LABELS.replace("café", "10").replace("tea", "0.0") + row})
    assert graph.classes == ["0", "10"]
    assert nodes_of(graph)["4"] == (None, Split.NONE)


def test_a_split_is_drawn_if_there_is_none(prepare, capsys):
    graph, _ = prepare({"labels.csv": re.sub(r",\w+\n", "\n", LABELS)})
    assert np.bincount(graph.splits).tolist() == [1, 2, 1, 1]
    assert "no split column" in capsys.readouterr().out


def test_values_may_hold_another_delimiter(prepare):
    graph, _ = prepare({"labels.csv": LABELS.replace("café", "a;b").replace("tea", "c;d")})
    assert graph.classes == ["a;b", "c;d"]


def test_another_code_page_keeps_labels_apart_and_draws_a_warning(prepare, capsys):
    graph, _ = prepare({"labels.csv": LABELS.replace("café", "Ѓод").replace("tea", "чай").encode("cp1251")})
    assert graph.labels.tolist() == [0, 1, 0, 1, NO_LABEL]
    assert "labels.csv, line 2: reading the bytes that are not UTF-8 as Windows-1252" in capsys.readouterr().out


def test_labels_that_look_alike_draw_a_warning(prepare, capsys):
    prepare({"labels.csv": LABELS + "4,Tea,train"})
    assert "labels 'Tea' and 'tea' look alike" in capsys.readouterr().out


BAD_INPUT = [
    ("edges.csv", None, "there is no edges.csv"),
    ("edges.txt", EDGES, "both edges.csv and edges.txt"),
    ("edges.csv", "", "edges.csv: the file has no data"),
    ("edges.csv", "src,dst\n", "a header and no data"),
    ("edges.csv", "1\n2\n", "line 1: found only one column"),
    ("edges.csv", "a,b,c\n0,1,2\n", "line 1: cannot tell which"),
    ("edges.csv", "0,1,3,2\n1,2,1,4\n", "two long rows"),
    ("edges.csv", ",0,1,2\n0,0,1,3\n1,1,2,1\n", "2 rows of 4 values look like edges in two long rows"),
    ("edges.csv", "0 1 0 0 0\n1 0 0 0 1\n0 0 0 1 0\n0 0 1 0 0\n0 1 0 0 0\n", "looks like an adjacency matrix"),
    ("edges.csv", EDGES + "# note\n\n2,5\n", "line 7: node '5' has no feature row"),
    ("edges.csv", EDGES + "#N/A,1\n", "line 5: node '#N/A' has no feature row"),
    ("edges.csv", EDGES + "2,-1\n", "line 5: node '-1' has no feature row"),
    ("edges.csv", "x,1\n" + headless(EDGES), "line 1: node 'x' has no feature row"),
    ("edges.csv", EDGES + "2\n0,1\n", "line 5: a node id is missing"),
    ("edges.csv", EDGES + "2,1,0\n", "line 5: 3 values in a table of 2 columns"),
    ("edges.csv", EDGES + '2,"1\n0,1\n', "line 5: a quote is not closed"),
    ("edges.csv", gzip.compress(EDGES.encode())[:-9], "damaged gzip"),
    ("edges.csv", b"PK\3\4\0\0", "not a text file"),
    ("edges.csv", EDGES.encode("utf-16")[:-1], "line 4: damaged UTF-16"),
    ("edges.csv", EDGES + "2" * 200_000, "line 5: this line is over the limit"),
    ("nodes.csv", "id\n0\n1\n2\n3\n", "a header and 4 lines for 5 feature rows"),
    ("labels.csv", LABELS + "4,tea,tset\n", "line 6: unknown split 'tset'"),
    ("labels.csv", LABELS + "0,tea,train\n", "line 2: node '0' is listed again"),
    ("labels.csv", LABELS.replace("train", "test"), "no labelled node is in split 'train'"),
    ("labels.csv", LABELS.replace("tea", "-1").replace("café", "0"), "line 3: label -1 could be a class"),
    ("labels.csv", renamed(LABELS, "abcd"), "line 2: node 'a' has no feature row"),
    ("nodes.csv", "0\n1\n", "2 lines for 5 feature rows"),
    ("nodes.csv", "0\n1\n2\n3\n1\n", "line 5: node '1' is also on line 2"),
    ("features.npy", np.where(FEATURES == 7, np.nan, FEATURES), "row 3, column 1 (from 0): nan is not"),
    ("features.npy", np.zeros((5, 2, 2)), "shape (5, 2, 2)"),
    ("features.npy", FEATURES.astype(object), "not a NumPy or SciPy matrix"),
    ("features.npy", {"x": FEATURES.astype(object)}, "pickles are not loaded"),
    ("features.npy", {"x": FEATURES, "y": FEATURES}, "expected one array, found x, y"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_INPUT, ids=[case[2] for case in BAD_INPUT])
def test_bad_input_is_refused_with_place_cause_and_remedy(prepare, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        prepare({name: content})
    assert "my data" in refusal.value.file
    assert refusal.value.remedy


def test_a_missing_folder_is_refused(prepare, tmp_path):
    with pytest.raises(InputError, match="absent: No such file"):
        prepare(data=str(tmp_path / "absent"))


def test_a_generated_graph_follows_its_seed_and_says_what_it_is(tmp_path, capsys):
    first, again, other = (
        Graph.load(run_stage(Prepare, tmp_path / str(index), {"seed": seed}) / "graph")
        for index, seed in enumerate([0, 0, 1])
    )
    assert links_of(first) == links_of(again) != links_of(other)
    assert "generated graph" in capsys.readouterr().out

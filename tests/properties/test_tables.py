"""Graph folders and click logs read back as written. Whatever is done to one, it is read or refused."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from submitter import InputError
from submitter_plugins.stages.ctr.reader import read_clicks
from submitter_plugins.stages.ctr.settings import DataSettings
from submitter_plugins.stages.data_settings import PrepareArgs
from submitter_plugins.stages.reading.graph_folder import read_graph
from tests.seeded import seeded, text_of

FILES = {
    "edges.csv": b"src,dst\n0,1\n1,2\n3,1\n",
    "labels.csv": b"node,label,split\n0,a,train\n1,b,train\n2,a,val\n3,b,test\n",
    "nodes.csv": b"id,name\n0,a\n1,b\n2,c\n3,d\n",
}
CLICKS = b"click,site\n" + b"1,a\n0,b\n" * 4
DAMAGE = [bytes([byte]) for byte in b',;\t |"\n\r#%\0\xff\x81-.1e\x0b\x1c\x1a']
DAMAGE += [b"", b"\xef\xbb\xbf", b"\xc2\xa0", b"\xc2\x85", b" # ", b'""', b"\xc2\xb2", b"1e+19", b"x" * 140_000]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def read_files(folder, files):
    np.save(folder / "features.npy", np.ones((4, 1)))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return read_graph(PrepareArgs(data=str(folder), directed=True), scratch=folder)[0]


def damaged(content, random):
    for _ in range(random.randint(1, 4)):
        start = random.randint(0, len(content))
        content = content[:start] + random.choice(DAMAGE) + content[start + random.choice([0, 0, 1, 5, 99]) :]
    return content


IDS = st.lists(text_of("a", "é", "7", " x", ",", ";", '"x', "'", most=3).map("n{}".format), unique=True, min_size=4)


@seeded(40)
@given(IDS, st.sampled_from(",;\t|"), st.sampled_from(["utf-8-sig", "utf-16", "cp1252"]), st.booleans())
def test_a_graph_reads_back(folder, ids, delimiter, encoding, has_title):
    def table(*rows):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows([["A title"]] * has_title + list(rows))
        return text.getvalue().encode(encoding)

    a, b, c, d = ids = ids[:4]
    labels = zip(ids, "xyxy", ["train", "train", "val", "test"], strict=True)
    files = {
        "edges.csv": table(["src", "dst"], [a, b], [c, b], [a, d]),
        "labels.csv": table(["node", "label", "split"], *labels),
        "nodes.csv": table(["year", "id"], *([2024, node] for node in ids)),
    }
    graph = read_files(folder, files)
    assert graph.node_ids() == ids
    assert (graph.adjacency.offsets.tolist(), graph.adjacency.sources.tolist()) == ([0, 0, 2, 2, 3], [0, 2, 0])
    assert graph.labels.tolist() == [0, 1, 0, 1]


@seeded(100)
@given(st.sampled_from(list(FILES)), st.randoms(use_true_random=True))
def test_a_damaged_graph_is_read_or_refused_with_a_remedy(folder, name, random):
    try:
        assert len(read_files(folder, FILES | {name: damaged(FILES[name], random)}).node_ids()) == 4
    except InputError as refusal:
        assert refusal.remedy


@seeded(60)
@given(st.randoms(use_true_random=True))
def test_a_damaged_click_log_is_read_or_refused_with_a_remedy(folder, random):
    (folder / "clicks").write_bytes(damaged(CLICKS, random))
    try:
        assert read_clicks(DataSettings(data=str(folder / "clicks"))).test.clicked.sum() == 1
    except InputError as refusal:
        assert refusal.remedy

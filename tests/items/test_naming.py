"""Items in what commands print, and `NODE@ITEMS` in what they take."""

import csv

import pytest

from submitter import InputError
from submitter.planning.chunks import Chunks
from submitter.planning.selection import name_tasks, select, split_selector

FRAMES = Chunks.of_items(["0998", "0999", "1000", "1001", "1-2", "a,b"])
SHOTS = Chunks.of_items(["s1/1", "s1/2", "s2/1", "s2/2"])._replace(
    fields={"shot": ["s1", "s1", "s2", "s2"], "frame": list("1212")}
)


@pytest.mark.parametrize(
    ("chunks", "text", "expected"),
    [
        (FRAMES, "999-1000", [1, 2]),
        (FRAMES, "998-1001x3,1000", [0, 2, 3]),
        (FRAMES, "1-2", [4]),
        (FRAMES, "a,b", [5]),
        (SHOTS, "s2", [2, 3]),
        (SHOTS, "s2/2-9", [3]),
        (SHOTS, "2", [1, 3]),
        (SHOTS, "Shot=s1,s2,frame=1", [0, 2]),
    ],
)
def test_items_are_selected(chunks, text, expected):
    assert select("n", chunks, text) == expected


@pytest.mark.parametrize(
    ("text", "message"), [("s3", "no item 's3'"), ("take=1", "no field 'take'"), ("", "no item ''")]
)
def test_an_unknown_item_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        select("n", SHOTS, text)


def test_a_nodes_own_name_wins():
    nodes = ["shot", "shot@v2"]
    assert [split_selector(t, nodes) for t in ("shot@v2", "shot@v2@1", "shot@a@b")] == [
        ("shot@v2", None),
        ("shot@v2", "1"),
        ("shot", "a@b"),
    ]


def test_names_of_several_tasks_can_be_typed_back():
    assert name_tasks("n", FRAMES, [0, 1, 2]) == "n@0998-1000"
    assert select("n", SHOTS, name_tasks("n", SHOTS, [0, 1, 3]).removeprefix("n@")) == [0, 1, 3]


def test_every_view_names_the_item(project):
    nodes = {
        "render": {
            "chunks": {"frames": "1010-1013"},
            "command": "echo f{{ item.frame }}; [ {{ item.frame }} != 1012 ]",
        },
        "movie": {"command": "true", "needs": "render"},
    }
    project.pipeline(nodes)
    assert "render@1012 on " in project.cli("pipeline.json", code=1).stderr
    assert project.cli("logs", "render@1011-1012").stdout == "==> render@1011 <==\nf1011\n==> render@1012 <==\nf1012\n"
    by_number = project.cli("logs", "render:2")
    assert (by_number.stdout, by_number.stderr) == ("f1012\n", "Chunk 2 is render@1012.\n")
    assert project.cli("explain", "render", 2).stdout.startswith("render@1012 failed")
    explained = project.cli("explain").stdout
    assert "render@1010-1011,1013 succeeded." in explained
    assert "movie[0] is blocked: render@1012 failed." in explained
    project.cli("report", "--html", "report.html")
    assert "render@1012" in (project.folder / "report.html").read_text()
    assert project.latest().log("render@1013") == "f1013\n"
    assert "Did you mean" in project.cli("logs", "render@2012", code=2).stderr


def test_results_are_fields_and_metrics_in_one_table(project):
    metrics = """echo '{"loss": {{ item.lr }}, "val": {"auc": NaN}, "name": "=1+1"}' > {{ chunk.out }}/metrics.json"""
    node = {
        "chunks": {"matrix": {"lr": [0.5, 0.1, 9]}},
        "command": metrics + "; [ {{ item.lr }} != 9 ]",
        "allow_failures": 1,
    }
    project.pipeline({"fit": node})
    project.run()
    rows = project.json("results", "fit", "--sort", "loss", "--csv", "table.csv")["rows"]
    assert rows[0] == {"item": "0.1", "state": "succeeded", "lr": 0.1, "loss": 0.1, "val.auc": "NaN", "name": "=1+1"}
    assert [(row["state"], row["loss"]) for row in rows[1:]] == [("succeeded", 0.5), ("failed", None)]
    assert next(csv.DictReader(project.lines("table.csv")))["name"] == "'=1+1"
    assert project.cli("results", "fit@lr=0.5").stdout.split()[6:] == ["0.5", "succeeded", "0.5", "0.5", "NaN", "=1+1"]


def test_results_of_a_node_without_chunks_say_so(project):
    fit = {"chunks": {"from": "{{ nodes.list.out }}/items"}, "command": "true"}
    project.pipeline({"list": {"command": "touch {{ out }}/items"}, "fit": fit})
    project.run()
    assert "fit has no chunks" in project.cli("results", "fit").stderr

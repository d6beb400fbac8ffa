"""`include`."""

import pytest

from tests.helpers import task_states

INNER = {
    "params": {"reads": None, "word": "default", "extra": False},
    "defaults": {"retries": 1},
    "nodes": {
        "count": {
            "chunks": {"table": "sheet.csv"},
            "inputs": ["{{ item.file }}", "tool.sh"],
            "command": "sh tool.sh {{ item.file }} {{ params.reads }} > {{ chunk.out }}/f",
        },
        "extra": {"command": "false", "when": "{{ params.extra }}"},
        "sum": {
            "command": "echo {{ params.word }} $(cat {{ nodes.count.outs }}/f) > {{ out }}/f; touch made",
            "outputs": "made",
            "publish": {"{{ params.word }}.txt": "f"},
        },
    },
}


def test_an_included_pipeline_has_its_own_folder_and_parameters(project):
    for name, text in {"qc.json": INNER, "tool.sh": 'cat "$@"', "sheet.csv": "file\nown\n", "own": "1\n"}.items():
        project.write(f"lib (1)/{name}", text)
    nodes = {
        "prep": {"command": "echo {{ params.word }} > {{ out }}/f"},
        "qc": {
            "include": "lib (1)/qc.json",
            "params": {"reads": "{{ nodes.prep.out }}/f", "word": "{{ params.word }}!"},
        },
        "last": {"command": "cat {{ nodes.qc/sum.out }}/f > last", "needs": "qc"},
    }
    project.pipeline(nodes, params={"word": "w"})
    assert list(task_states(project.run())) == ["prep", "qc/count", "qc/extra", "qc/sum", "last"]
    assert project.lines("last") == project.lines("lib (1)/w!.txt") == ["w! 1 w"]
    assert project.json("why", "lib (1)/made")["params"]["qc/word"] == "w!"
    project.write("lib (1)/own", "22\n")
    assert "the input lib (1)/own changed" in project.cli("pipeline.json", "--to", "qc").stderr
    plan = project.json("plan", "pipeline.json", "--redo", "qc")["nodes"]
    assert [(node["to_run"], node["retries"]) for node in plan] == [(0, 0), (1, 1), (0, 1), (1, 1), (1, 0)]


def test_includes_nest_and_wait_for_what_they_need(project):
    project.write("a/b/leaf.json", {"params": {"x": 0}, "nodes": {"n": {"command": "cat {{ params.x }} > seen"}}})
    project.write(
        "a/mid.json",
        {"params": {"y": 0}, "nodes": {"m": {"include": "b/leaf.json", "params": {"x": "{{ params.y }}/f"}}}},
    )
    top = {"include": "a/mid.json", "params": {"y": "{{ nodes.first.out }}"}, "needs": "also"}
    project.pipeline({"top": top, "first": {"command": "echo 7 > {{ out }}/f"}, "also": {"command": "true"}})
    assert project.json("plan", "pipeline.json")["nodes"][-1]["needs"] == ["also", "first"]
    assert "top/m/n" in project.run()["nodes"]
    assert project.lines("a/b/seen") == ["7"]


@pytest.mark.parametrize(
    ("node", "inner", "message"),
    [
        ({}, {"back": {"include": "../pipeline.json"}}, "cycle: pipeline.json -> sub/in.json -> pipeline.json"),
        ({}, {"n": {"command": "{{ params.lost }}"}}, "sub/in.json:4: nodes.n.command: unknown parameter 'lost'"),
        ({}, {"n": {"command": "true", "needs": "outer"}}, "unknown node 'outer'"),
        ({"params": {"x": 1}}, {"n": {"command": "true"}}, "nodes.inc.params: cannot set the unknown parameter 'x'"),
        ({"cpu": "intensive"}, {"n": {"command": "true"}}, "an include cannot have 'cpu'"),
        ({"include": "lost.json"}, {}, "there is no file lost.json"),
    ],
)
def test_a_bad_include_is_refused_with_its_place(project, node, inner, message):
    project.write("sub/in.json", {"nodes": inner})
    project.pipeline({"outer": {"command": "true"}, "inc": {"include": "sub/in.json", **node}})
    assert message in project.cli("plan", "pipeline.json", code=2).stderr

"""`when` and `allow_failures`."""

import pytest

from tests.helpers import task_states

NOTE = "echo $SUBMIT_NODE.${SUBMIT_ITEM:-} >> trace"
WORK = NOTE + "; echo {{ chunk.item }} > {{ chunk.out }}/f; [ ! -e bad.{{ chunk.item }} ]"
GATHER = {"command": NOTE + "; cat {{ nodes.a.outs }}/f > all; cat {{ nodes.a.out }}/*/f > globbed"}


@pytest.mark.parametrize("allowed", [1, "34%"])
def test_an_allowed_failure_is_tried_again_by_the_next_submission(project, allowed):
    project.pipeline({"a": {"chunks": list("xyz"), "command": WORK, "allow_failures": allowed}, "all": GATHER})
    bad = project.write("bad.y", "")
    status = project.run()
    assert (status["state"], status["nodes"]["a"]["state"]) == ("succeeded", "succeeded")
    assert task_states(project.json("status"))["a"] == ["succeeded", "failed", "succeeded"]
    assert project.lines("all") == project.lines("globbed") == ["x", "z"]
    project.take_trace()
    project.run()
    assert project.take_trace() == ["a.y"]
    bad.unlink()
    project.run()
    assert (project.take_trace(), project.lines("all")) == (["a.y", "all."], ["x", "y", "z"])


def test_one_failure_too_many_fails_the_run_and_the_allowance_is_no_part_of_the_key(project):
    nodes = {"a": {"chunks": list("xyz"), "command": WORK, "allow_failures": "{{ params.n }}"}, "all": GATHER}
    project.pipeline(nodes, params={"n": "66%"})
    for item in "xy":
        project.write(f"bad.{item}", "")
    assert task_states(project.run(code=1))["all"] == ["blocked"]
    project.take_trace()
    project.run("--set", "n=2")
    assert project.take_trace() == ["a.x", "a.y", "all."]


def test_resume_leaves_alone_a_failure_that_dependents_went_on_without(project):
    last = {"command": "test -e mended", "needs": "all"}
    project.pipeline({"a": {"chunks": list("xy"), "command": WORK, "allow_failures": 1}, "all": GATHER, "last": last})
    bad = project.write("bad.y", "")
    project.run(code=1)
    bad.rename(project.folder / "mended")
    assert task_states(project.json("resume"))["a"] == ["succeeded", "failed"]


def test_a_skip_spreads_to_what_has_nothing_left_and_is_asked_again(project):
    nodes = {
        "a": {
            "chunks": {"matrix": {"g": ["p", "q"], "n": [1, 2]}},
            "command": NOTE,
            "when": "test -e go.{{ item.g }}{{ item.n }}",
        },
        "each": {"chunks": {"each": "a"}, "command": NOTE},
        "group": {"chunks": {"group": "each", "by": "g"}, "command": NOTE},
    }
    project.pipeline(nodes)
    project.write("go.p1", "")
    assert task_states(project.run())["group"] == ["succeeded", "skipped"]
    assert project.take_trace() == ["a.p/1", "each.p/1", "group.p"]
    assert "group@q is skipped: all that it waits for from each was skipped" in project.cli("explain").stdout
    project.run()
    assert project.take_trace() == []
    project.write("go.q2", "")
    project.run()
    assert project.take_trace() == ["a.q/2", "each.q/2", "group.q"]


def test_when_false_skips_a_node_and_all_that_needs_it(project):
    nodes = {
        "a": {"command": NOTE + "; echo x > {{ out }}/list", "when": "{{ params.qc }}"},
        "fan": {"chunks": {"from": "{{ nodes.a.out }}/list"}, "command": NOTE},
        "rows": {"chunks": {"table": "{{ nodes.a.out }}/list"}, "command": NOTE},
        "last": {"command": NOTE, "needs": "fan"},
        "apart": {"command": NOTE},
    }
    project.pipeline(nodes, params={"qc": True})
    project.run()
    project.take_trace()
    status = project.run("--set", "qc=no")
    assert [node["state"] for node in status["nodes"].values()] == [*["skipped"] * 4, "succeeded"]
    project.run()
    assert project.take_trace() == []


def test_a_field_is_a_boolean_and_never_a_command(project):
    node = {"chunks": {"matrix": {"go": ["Yes", "0", "", "id"]}}, "when": "{{ item.go }}", "command": "true"}
    project.pipeline({"a": node})
    assert task_states(project.run(code=1))["a"] == ["succeeded", "skipped", "skipped", "failed"]
    assert project.latest().log("a@id") == "when: id is neither true nor false\n"


@pytest.mark.parametrize(
    "keys", [{"when": "exit 2"}, {"when": "true;", "setup": "false"}, {"when": ["no-such-program"]}]
)
def test_only_the_commands_own_exit_code_1_is_a_no(project, keys):
    project.pipeline({"a": {"command": NOTE, **keys}})
    assert (task_states(project.run(code=1)), project.lines()) == ({"a": ["failed"]}, [])


@pytest.mark.parametrize("keys", [{"when": "test {{ chunk.item }} = x"}, {"allow_failures": 1}])
@pytest.mark.parametrize("gathered", ["a", "b"])
def test_a_shared_folder_is_gathered_only_if_each_chunk_declares_its_files(project, keys, gathered):
    write = "echo {{ chunk.item }} > {{ out }}/{{ chunk.item }}; test {{ chunk.item }} = x"
    nodes = {
        "a": {"chunks": list("xy"), "command": write, **keys},
        "b": {"chunks": {"each": "a"}, "command": write},
        "all": {"command": f"cat {{{{ nodes.{gathered}.out }}}}/* > all"},
    }
    assert "declare each of its chunks' `outputs`" in project.cli(project.pipeline(nodes), code=2).stderr
    nodes[gathered]["outputs"] = "{{ out }}/{{ chunk.item }}"
    project.pipeline(nodes)
    project.run()
    assert project.lines("all") == ["x"]

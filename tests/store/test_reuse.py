import shutil
from pathlib import Path

import pytest

from submitter import InputError, Pipeline, Run
from submitter.testing import TRACE, after, eventually

ITEM = "echo $SUBMIT_NODE.$SUBMIT_ITEM >> trace"
CHAIN = {
    "a": {"command": TRACE, "chunks": 2},
    "b": {"command": TRACE, "needs_each": ["a"]},
    "c": {"command": TRACE, "needs": ["b"]},
}


def changed(name, **keys):
    return {**CHAIN, name: {**CHAIN[name], **keys}}


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        (CHAIN, {}, []),
        (changed("a", cpu="intensive", retries=3, pack=2), {}, []),
        (changed("b", env={"X": "1"}), {}, ["b.0", "b.1", "c.0"]),
        (changed("c", setup="true"), {}, ["c.0"]),
        (changed("c", wrapper="env"), {}, ["c.0"]),
        (changed("b", reuse=False), {}, ["b.0", "b.1", "c.0"]),
        (changed("a", chunks=3), {}, ["a.2", "b.2", "c.0"]),
        (changed("a", chunks=1), {}, ["c.0"]),
        (CHAIN, {"redo": ["a:1"]}, ["a.1", "b.1", "c.0"]),
        (CHAIN, {"redo": ["b"]}, ["b.0", "b.1", "c.0"]),
        (CHAIN, {"force": True, "to": ["a"]}, ["a.0", "a.1"]),
    ],
)
def test_exactly_what_changed_runs_again(ran, nodes, options, expected):
    ran(CHAIN)
    assert ran(nodes, **options) == expected


def test_a_redo_under_to_is_noticed_by_the_rest_later(ran):
    ran(CHAIN)
    ran(CHAIN, to=["a"], redo=["a:0"])
    assert ran(CHAIN) == ["b.0", "c.0"]


def test_going_back_to_earlier_parameters_reuses_their_results(ran):
    nodes = {"a": {"command": f"{TRACE}; : {{{{ params.used }}}}"}}
    top = {"params": {"used": 1, "unused": 1}}
    runs = [ran(nodes, top=top, params=params) for params in ({}, {"unused": 2}, {"used": 2}, {})]
    assert runs == [["a.0"], [], ["a.0"], []]


def test_the_count_is_in_a_chunks_key_only_if_it_is_used(ran):
    nodes = {"a": {"command": f"{TRACE}; : $SUBMIT_CHUNKS", "chunks": 1}}
    ran(nodes)
    assert ran({"a": {**nodes["a"], "chunks": 2}}) == ["a.0", "a.1"]


def test_a_changed_block_reruns_the_changed_ranges(ran):
    ran({"a": {"command": TRACE, "chunks": {"size": 5, "block": 2}}})
    assert ran({"a": {"command": TRACE, "chunks": {"size": 6, "block": 2}}}) == ["a.2"]


def test_items_are_known_by_name_and_dependents_see_only_the_current_ones(ran, project):
    def nodes(*items):
        return {
            "a": {"command": f"{ITEM}; echo {{{{ chunk.item }}}} > {{{{ chunk.out }}}}/x", "chunks": {"items": items}},
            "sum": {"command": "cat {{ nodes.a.out }}/*/x > sum"},
        }

    ran(nodes("m", "n"))
    assert ran(nodes("first", "m", "n")) == ["a.first"]
    assert (ran(nodes("n")), project.lines("sum")) == ([], ["n"])
    assert (ran(nodes("first", "m", "n")), project.lines("sum")) == ([], ["first", "m", "n"])


def test_a_fan_out_is_reused_and_one_more_line_runs_one_more_chunk(ran, project):
    nodes = {"a": {"command": ITEM, "chunks": {"from": "list"}}, "b": {"command": ITEM, "needs_each": "a"}}
    project.write("list", "x\r\n\r\ny\r\n")
    assert ran(nodes) == ["a.x", "a.y", "b.x", "b.y"]
    project.write("list", "w\nx\ny")
    assert ran(nodes) == ["a.w", "b.w"]


def test_an_empty_node_passes_a_redo_on(ran):
    nodes = {
        "a": {"command": TRACE},
        "none": {"command": TRACE, "chunks": 0, "needs": "a"},
        "b": {"command": TRACE, "needs": "none"},
    }
    ran(nodes)
    assert (ran(nodes), ran(nodes, redo=["a"])) == ([], ["a.0", "b.0"])


def test_inputs(ran, project):
    nodes = {
        "folder": {"command": TRACE, "inputs": ["data"]},
        "glob": {"command": TRACE, "inputs": ["data/*.txt"]},
        "own": {"command": ITEM, "inputs": ["data/{{ chunk.item }}.txt"], "chunks": {"items": ["p", "q[1]"]}},
    }
    project.write("data/p.txt", "1")
    project.write("data/q[1].txt", "1")
    ran(nodes)
    project.write("data/deep/other", "1")
    assert ran(nodes) == ["folder.0"]
    project.write("data/q[1].txt", "22")
    assert ran(nodes) == ["folder.0", "glob.0", "own.q[1]"]
    assert ran(nodes) == []


def test_outputs_must_exist_to_succeed_and_to_be_reused(ran, project):
    nodes = changed("a", command=f"{TRACE}; touch made$SUBMIT_CHUNK", outputs="made{{ chunk.index }}")
    ran(nodes)
    (project.folder / "made1").unlink()
    assert ran(nodes) == ["a.1", "b.1", "c.0"]
    ran({"a": {"command": "true", "outputs": "never"}}, "failed")
    assert ran.status.failures()[0].reason == "missing_output"


def test_out_is_kept_for_another_try_and_emptied_for_a_redo(ran, project):
    command = """ls {{ out }} {{ chunk.out }} | grep -c mark >> trace || true
        touch {{ out }}/mark {{ chunk.out }}/mark; test -e gate"""
    nodes = {"up": {"command": "true"}, "a": {"command": command, "needs": "up"}}
    assert ran(nodes, "failed") == ["0"]
    project.write("gate", "")
    assert [ran(nodes), ran(nodes, redo=["a"]), ran(nodes, redo=["up"])] == [["1"], ["0"], ["0"]]
    assert (project.folder / ".submit/latest/a").resolve() == Path(ran.status.nodes["a"].out)
    shutil.rmtree(ran.status.nodes["a"].out)
    assert ran(nodes) == ["0"]


def test_a_moved_project_keeps_its_results(ran, project):
    ran(CHAIN)
    project.folder = project.folder.rename(project.folder.with_name("moved"))
    assert ran(CHAIN) == []


def test_runs_overlap_only_if_their_keys_differ(project):
    nodes = {"a": {"command": f"{TRACE}; : {{{{ params.n }}}}; {after('gate')}"}}
    pipeline = Pipeline.load(project.pipeline(nodes, params={"n": 1}))
    runs = [pipeline.submit(), pipeline.submit(params={"n": 2})]
    eventually(lambda: len(project.lines()) == 2)
    with pytest.raises(InputError, match=f"run {runs[0].id} is running"):
        pipeline.submit(force=True)
    project.pipeline({"a": {"command": "false"}})
    project.write("gate", "")
    assert [run.wait().state for run in runs] == ["succeeded"] * 2


def test_a_run_that_was_taken_over_does_not_resume(ran, project):
    ran({"a": {"command": "false"}}, "failed")
    ran({"a": {"command": "false"}}, "failed")
    with pytest.raises(InputError, match="taken over"):
        Run.open("1", work=project.folder / ".submit").resume()


def test_clean_previews_and_keeps_what_live_and_latest_runs_use(ran, project):
    def nodes(version):
        return {"a": {"command": f"{TRACE}; echo log"}, "b": {"command": f"{TRACE} # {version}", "needs": "a"}}

    for version in range(3):
        ran(nodes(version))
    live = Pipeline.load(project.pipeline({"live": {"command": after("gate")}})).submit()
    ran(nodes(3))
    before = sorted(project.folder.rglob("*.json"))
    preview = project.json("clean")
    assert ([run[0] for run in preview["runs"]], len(preview["results"])) == (["3", "2"], 3)
    assert set(before) <= set(project.folder.rglob("*.json"))
    assert project.json("clean", "--yes") == {**preview, "removed": True}
    project.write("gate", "")
    assert live.wait().state == "succeeded"
    assert (ran(nodes(3)), project.latest().log("a"), ran(nodes(0))) == ([], "log\n", ["b.0"])


def test_a_repeated_item_is_one_more_chunk(ran):
    ran({"a": {"command": ITEM, "chunks": ["x", "y"]}})
    assert ran({"a": {"command": ITEM, "chunks": ["x", "y", "x"]}}) == ["a.x"]


def test_files_named_by_position_do_not_outlive_their_chunks(ran, project):
    def nodes(chunks, text="{{ chunk.start }}"):
        return {
            "a": {"command": f"echo {text} > {{{{ out }}}}/{{{{ chunk.index }}}}", "chunks": chunks},
            "sum": {"command": "cat {{ nodes.a.out }}/* > sum"},
        }

    for block in (25, 50):
        ran(nodes({"size": 100, "block": block}))
    assert project.lines("sum") == ["0", "50"]
    for items in ("kab", "kcd", "kab"):
        ran(nodes(list(items), "{{ chunk.item }}"), warn=lambda _: None)
    assert project.lines("sum") == list("kab")
    with pytest.warns(UserWarning, match="--redo a"):
        ran(nodes(["k"], "{{ chunk.item }}"))


def test_an_output_that_other_parameters_wrote_over_is_made_again(ran, project):
    nodes = {"a": {"command": f"{TRACE}; echo {{{{ params.x }}}} > result", "outputs": "result"}}
    runs = [ran(nodes, top={"params": {"x": x}}) for x in (1, 2, 1, 1)]
    assert (runs, project.lines("result")) == ([["a.0"]] * 3 + [[]], ["1"])


def test_a_glob_does_not_match_the_work_folder(ran, project):
    project.write("in.txt", "")
    nodes = {"a": {"command": f"{TRACE}; touch {{{{ out }}}}/made.txt", "inputs": "**/*.txt"}}
    assert [ran(nodes, work=project.folder / "work") for _ in range(2)] == [["a.0"], []]


def test_a_run_does_not_resume_in_a_copy_or_without_its_outputs(ran, project):
    ran({"a": {"command": "touch made", "outputs": "made"}, "b": {"command": "false", "needs": "a"}}, "failed")
    with pytest.raises(InputError, match="moved or copied"):
        Run.open(shutil.copytree(project.folder, project.folder.with_name("copy"))).resume()
    (project.folder / "made").unlink()
    with pytest.raises(InputError, match="made has been removed"):
        project.latest().resume()


def test_a_run_that_repeats_another_shows_its_tasks_and_outlives_clean(ran, project):
    nodes = changed("a", command=f"{TRACE}; echo log")
    ran(nodes)
    ran(nodes, redo=["b:1"])
    then = ran.status.to_json()["nodes"]
    assert [ran(nodes), ran(nodes)] == [[], []]
    assert not (project.folder / ".submit/runs/4/inherited.json").exists()
    assert [run[0] for run in project.json("clean", "--yes")["runs"]] == ["3"]
    for name, node in project.json("status")["nodes"].items():
        assert node["tasks"] == [{**task, "reused": True} for task in then[name]["tasks"]]
    assert (project.latest().log("a"), "succeeded in run 2 and is reused" in project.latest().explain("c")) == (
        "log\n",
        True,
    )

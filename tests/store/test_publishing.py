"""`publish` and `temporary`."""

import os
import shutil
import signal

import pytest

from submitter import InputError, Pipeline, RunFailed
from submitter.testing import after, eventually

ITEM = "echo $SUBMIT_NODE.$SUBMIT_ITEM >> trace"
WRITE = f"{ITEM}; echo {{{{ chunk.item }}}} > {{{{ chunk.out }}}}/f"


def published(project):
    files = (path for path in project.folder.glob("results/**/*") if path.is_file())
    return {str(path.relative_to(project.folder / "results")): path.read_text().strip() for path in files}


def samples(items, **keys):
    return {"a": {"command": WRITE, "chunks": list(items), "publish": {"results/{{ chunk.item }}.txt": "f"}, **keys}}


def test_reused_results_are_published_too_and_survive_clean(ran, project):
    ran(samples("xy", publish={}))
    assert (ran(samples("xy")), published(project)) == ([], {"x.txt": "x", "y.txt": "y"})
    (project.folder / "results/x.txt").unlink()
    project.write("results/y.txt", "edited")
    assert (ran(samples("xy")), published(project)) == ([], {"x.txt": "x", "y.txt": "y"})
    project.cli("clean", "--yes")
    shutil.rmtree(project.folder / ".submit")
    assert published(project) == {"x.txt": "x", "y.txt": "y"}


def test_an_item_that_is_gone_is_withdrawn_unless_it_was_changed(ran, project):
    ran(samples("xyz"))
    project.write("results/y.txt", "edited")
    project.write("results/mine", "mine")
    project.cli("clean", "--yes")
    ran(samples("x"))
    assert published(project) == {"x.txt": "x", "y.txt": "edited", "mine": "mine"}


def test_a_sweep_keeps_what_other_parameters_published(ran, project):
    nodes = {"a": {"command": "echo {{ params.lr }} > {{ out }}/f", "publish": {"results/{{ params.lr }}": "f"}}}
    for lr in (1, 2):
        ran(nodes, top={"params": {"lr": lr}})
    assert published(project) == {"1": "1", "2": "2"}


@pytest.mark.parametrize(
    ("publish", "expected"),
    [
        ({"results/all": "d"}, ["all/1.png", "all/sub/2.png"]),
        ({"results": "."}, ["d/1.png", "d/sub/2.png", "n.txt"]),
        ({"results/": "n.txt"}, ["n.txt"]),
        ({"results": "d/*.png", "results/n": "{{ out }}/n.txt"}, ["1.png", "n"]),
        ({"results": "d/**/*.png"}, ["1.png", "sub/2.png"]),
    ],
)
def test_a_source_can_be_a_folder_or_a_glob(ran, project, publish, expected):
    ran({"a": {"command": "cd {{ out }}; mkdir -p d/sub; touch d/1.png d/sub/2.png n.txt", "publish": publish}})
    assert sorted(published(project)) == expected


@pytest.mark.parametrize("publish", [{"results": "."}, {"results/": "{{ chunk.item }}"}])
def test_files_in_a_shared_folder_are_published(ran, project, publish):
    ran(samples("xy", command="echo 1 > {{ out }}/{{ chunk.item }}", publish=publish))
    assert published(project) == {"x": "1", "y": "1"}


def test_a_dependent_finds_the_published_file(ran):
    nodes = {**samples("x"), "b": {"command": "cat results/x.txt >> trace", "needs": "a"}}
    assert ran(nodes) == ["a.x", "x"]


@pytest.mark.parametrize(
    ("publish", "cause"),
    [({"results/{{ chunk.item }}": "typo"}, "left no"), ({"blocked/{{ chunk.item }}": "f"}, "cannot write blocked/x")],
)
def test_a_failure_to_publish_fails_the_run_and_loses_no_work(ran, project, publish, cause):
    project.write("blocked", "")
    ran(samples("x", publish=publish), "failed")
    with pytest.raises(RunFailed, match=cause):
        project.latest().status().check()
    assert (ran(samples("x")), published(project)) == ([], {"x.txt": "x"})


@pytest.mark.parametrize(
    ("items", "publish", "cause"),
    [
        ("xy", {"results/all": "f"}, "every chunk would publish to this one path"),
        ("x", {"results/x": "../f"}, "outside the task's folder"),
        ("x", {"results/x": "/etc/passwd"}, "outside the task's folder"),
        ("x", {".submit/x": "f"}, "in the work folder"),
        (["../x"], {"results/{{ chunk.item }}": "f"}, "would lead out"),
    ],
)
def test_what_cannot_be_published_is_refused_beforehand(project, items, publish, cause):
    with pytest.raises(InputError, match=rf"pipeline.json:\d+: nodes.a.publish.*{cause}"):
        Pipeline.load(project.pipeline(samples(items, publish=publish))).plan()


def chain(items="xy", last="1", **keys):
    return {
        "map": {"command": WRITE, "chunks": list(items), "temporary": True, **keys},
        "call": {"command": f"{WRITE}; cat {{{{ nodes.map.out }}}}/$SUBMIT_ITEM-*/f", "needs_each": "map"},
        "join": {"command": f"{ITEM}; cat {{{{ nodes.call.out }}}}/*/f # {last}"},
    }


def temporary_files(project):
    return sorted(path.read_text().strip() for path in project.folder.glob(".submit/latest/map/*/f"))


def test_temporary_files_are_gone_before_later_work_and_stay_gone(ran, project):
    nodes = chain()
    nodes["join"]["setup"] = 'test -z "$(ls .submit/latest/map/)"'
    assert len(ran(nodes)) == 5
    assert [ran(nodes), ran(chain(last="2")), ran(chain("xyz"))] == [[], ["join."], ["call.z", "join.", "map.z"]]
    assert temporary_files(project) == []


def test_making_them_again_redoes_no_finished_dependent(ran, project):
    ran(chain())
    assert ran(chain(), redo=["call:1"]) == ["call.y", "join.", "map.y"]
    assert ran(more := {**chain(), "stats": {"command": f"{ITEM}; cat {{{{ nodes.map.out }}}}/*/f"}}) == [
        "map.x",
        "map.y",
        "stats.",
    ]
    assert (ran(more), temporary_files(project)) == ([], [])
    assert (ran(more, to=["map"]), temporary_files(project), ran(more)) == (["map.x", "map.y"], ["x", "y"], [])


def test_not_even_after_a_failure_to_make_them_again(ran, project):
    ran(nodes := chain(setup="test ! -e broken"))
    nodes["stats"] = {"command": ITEM, "needs": "map"}
    project.write("broken", "")
    ran(nodes, "failed")
    (project.folder / "broken").unlink()
    assert ran(nodes) == ["map.x", "map.y", "stats."]


def test_a_failed_dependent_keeps_only_its_own_files(ran, project):
    nodes = chain()
    nodes["call"]["setup"] = "test $SUBMIT_ITEM = x -o -e fixed"
    ran(nodes, "failed")
    assert temporary_files(project) == ["y"]
    project.write("fixed", "")
    project.cli("resume")
    assert (project.take_trace(), temporary_files(project)) == (["call.y", "join."], [])


def test_a_temporary_node_publishes_first_and_again_if_it_must(ran, project):
    ran(nodes := chain(publish={"results/{{ chunk.item }}": "f"}))
    (project.folder / "results/y").unlink()
    assert (ran(nodes), published(project), temporary_files(project)) == (["map.y"], {"x": "x", "y": "y"}, [])


def test_temporary_outputs_and_shared_folders(ran, project):
    def nodes(version):
        command = f"{ITEM}; echo 1 | tee {{{{ out }}}}/$SUBMIT_ITEM > $SUBMIT_ITEM.tmp"
        return {
            "map": {"command": command, "chunks": ["x", "y"], "outputs": "$SUBMIT_ITEM.tmp", "temporary": True},
            "join": {"command": f"cat {{{{ nodes.map.out }}}}/{{x,y}} x.tmp y.tmp # {version}"},
        }

    assert [ran(nodes(version)) for version in (1, 1, 2)] == [["map.x", "map.y"], [], ["map.x", "map.y"]]
    assert [*project.folder.glob("*.tmp"), *project.folder.glob(".submit/latest/map/*")] == []


def test_files_that_another_live_run_needs_stay_until_it_is_done(ran, project):
    ran(chain(temporary=False))
    nodes = {"map": chain()["map"], "slow": {"command": f"{after('gate')}; cat {{{{ nodes.map.out }}}}/*/f"}}
    slow = Pipeline.from_dict({"nodes": nodes}, folder=project.folder).submit()
    eventually(lambda: slow.status().counts["running"])
    assert (ran(chain()), temporary_files(project)) == ([], ["x", "y"])
    project.write("gate", "")
    assert (slow.wait().state, temporary_files(project)) == ("succeeded", [])


def test_files_that_a_killed_run_has_left_serve_the_next_submission(ran, project):
    freeze = "test -e driver || { cut -d' ' -f4 /proc/$PPID/stat > driver; kill -STOP $(cat driver); }"
    nodes = {"map": chain()["map"], "use": {"command": f"{ITEM}; {freeze}", "needs": "map"}}
    nodes["last"] = {"command": "true", "needs": "use"}
    run = Pipeline.load(project.pipeline(nodes)).submit()
    eventually(lambda: run.status().nodes["use"].state == "succeeded")
    os.kill(int(project.lines("driver")[0]), signal.SIGKILL)
    eventually(lambda: not run.status().is_live)
    project.take_trace()
    assert (ran(nodes, redo=["use"]), temporary_files(project)) == (["use."], [])


def test_a_temporary_node_deletes_no_file_of_the_users_and_none_that_is_linked_to(ran, project):
    project.write("log", "mine\n")
    nodes = {
        "a": {"command": "echo a | tee -a log > {{ out }}/f", "outputs": "log", "temporary": True},
        "b": {"command": "ln -s {{ nodes.a.out }}/f {{ out }}/f"},
        "c": {"command": "cat {{ nodes.b.out }}/f >> trace"},
    }
    assert (ran(nodes), ran(nodes), project.lines("log")) == (["a"], [], ["mine", "a"])


def test_a_file_behind_a_folder_that_the_task_turns_into_a_link_is_not_deleted(ran, project):
    project.write("library/f", "mine\n")
    (project.folder / "data").mkdir()
    nodes = {
        "a": {"command": "rmdir data; ln -s library data", "outputs": "data/f", "temporary": True},
        "b": {"command": "cat data/f >> trace", "needs": "a"},
    }
    assert (ran(nodes), project.lines("library/f")) == (["mine"], ["mine"])


def test_a_dependent_finds_published_files_that_chunks_share(ran):
    for x in "12":
        a = {"command": f"echo {x} > {{{{ out }}}}/$SUBMIT_CHUNK", "chunks": 2, "publish": {"results": "."}}
        assert ran({"a": a, "b": {"command": "cat results/* >> trace", "needs": "a"}}) == [x, x]


def test_a_link_to_a_folder_is_published_and_a_file_can_become_a_folder(ran, project):
    for command, expected in (("touch best", "model"), ("mkdir step9; touch step9/w; ln -s step9 best", "model/w")):
        ran({"a": {"command": f"cd {{{{ out }}}}; {command}", "publish": {"results/model": "best"}}})
        assert list(published(project)) == [expected]
    ran({"a": {"command": "ln -s /usr {{ out }}/best", "publish": {"results/model": "best"}}}, "failed")


def test_a_file_that_no_run_published_is_saved_before_it_is_replaced(ran, project):
    project.write("results/x.txt", "mine")
    ran(samples("x"))
    ran(samples("x", command=f"{WRITE}; echo more >> {{{{ chunk.out }}}}/f"))
    assert [path.read_text() for path in project.folder.glob(".submit/edited/**/x.txt")] == ["mine"]

"""`retry`, `skip` and `update` on the local engine. The conformance suite has them on every engine."""

import getpass
from pathlib import Path

import pytest

from submitter import InputError
from submitter.testing import TRACE, Bench, SiteUnderTest, after, eventually, states

OWN = "{{ chunk.out }}/f"
GATHER = "cat {{ nodes.render.outs }}/f"


@pytest.fixture
def bench(project):
    bench = Bench(SiteUnderTest("local", list, {"slots": 4}), project.folder)
    yield bench
    bench.cancel_all()


def render(then, frames="1-3", **keys):
    command = f"{TRACE}; echo {{{{ item.frame }}}} > {OWN}; case {{{{ item.frame }}}}.$SUBMIT_ATTEMPT in {then} esac"
    return {"chunks": {"frames": frames}, "command": command, "resources": {"slots": 1}, **keys}


def reach(bench, run, *wanted):
    return bench.until(run, lambda status: status.nodes["render"].states == list(wanted))


def test_the_next_submission_makes_up_for_a_skip(bench):
    nodes = {"render": render(f"2.*) {after('gate')};;")}
    nodes["movie"] = {"command": f"{GATHER} > {{{{ out }}}}/all", "publish": {"all": "all"}}
    run = bench.submit(nodes)
    reach(bench, run, "succeeded", "running", "succeeded")
    run.skip("render@2")
    assert sorted(path.read_text() for path in Path(bench.finish(run).nodes["render"].out).glob("*/f")) == [
        "1\n",
        "3\n",
    ]
    assert bench.lines("all") == ["1", "3"]
    assert f"{getpass.getuser()} skipped it" in run.explain("render@2")
    bench.open()
    again = bench.finish(bench.submit(nodes))
    assert bench.lines("all") == ["1", "2", "3"]
    assert [task.reused for task in again.nodes["render"].tasks] == [True, False, True]


def test_a_run_that_has_failed_starts_again_for_the_named_tasks_only(bench):
    run = bench.submit({"render": render("[12].1) exit 1;;"), "movie": {"command": GATHER}})
    bench.finish(run, "failed")
    assert "holds once it goes on" in run.update("render@1", memory="70M").summary
    assert run.status().state == "failed"
    assert "Other failed tasks stay failed" in run.retry("render@1").summary
    tasks = bench.finish(run, "failed").nodes["render"].tasks
    assert [(task.state, task.attempts) for task in tasks] == [("succeeded", 2), ("failed", 1), ("succeeded", 1)]
    assert tasks[0].memory_mb == 70
    run.skip("render")
    bench.finish(run)
    assert run.log("movie").split() == ["1", "3"]
    with pytest.raises(InputError, match="has succeeded"):
        run.retry("render")


def test_a_whole_node_s_running_tasks_are_left_alone_if_some_have_failed(bench):
    run = bench.submit({"render": render(f"1.1) exit 1;; *) {after('gate')};;")})
    reach(bench, run, "failed", "running", "running")
    assert run.retry("render").tasks == {"render": [0]}
    assert run.retry("render") == ("Already being tried again: render@1.", {})
    bench.open()
    assert [task.attempts for task in bench.finish(run).nodes["render"].tasks] == [2, 1, 1]


def test_ending_one_chunk_of_a_batch_costs_the_others_no_retry(bench):
    loop = "for f in {{ batch.items }}; do echo $f >> trace; echo $f > {{ out }}/$f; [ $f != 2 ] || sleep 600; done"
    node = {"chunks": {"frames": "1-4"}, "batch": 4, "command": loop, "outputs": ["{{ out }}/{{ item.frame }}"]}
    run = bench.submit({"render": node})
    out = Path(run.status().nodes["render"].out)
    eventually(lambda: (out / "2").exists() and (out / "2").read_text())
    assert "whole process of a batch" in run.skip("render@2").summary
    assert states(bench.finish(run)) == {"render": ["succeeded", "skipped", "succeeded", "succeeded"]}
    assert (bench.lines(), sorted(path.name for path in out.iterdir())) == (list("1234"), list("134"))


def test_an_allowed_failure_can_be_retried_until_the_run_goes_on_without_it(bench):
    slow = f"1.*) exit 1;; 3.*) {after('gate')};;"
    nodes = {"render": render(slow, allow_failures=1), "movie": {"command": f"{GATHER}; {after('end')}"}}
    run = bench.submit(nodes)
    reach(bench, run, "failed", "succeeded", "running")
    run.retry("render@1")
    bench.until(run, lambda status: status.nodes["render"].task(0)[2:5:2] == ("failed", 2))
    with pytest.raises(InputError, match="can only be raised"):
        run.update("render", retries=1) and run.update("render", retries=0)
    bench.open()
    bench.until(run, lambda status: status.nodes["movie"].state == "running")
    with pytest.raises(InputError, match="too late"):
        run.retry("render@1")
    bench.open("end")
    assert bench.finish(run).nodes["render"].task(0).attempts == 2


def test_a_paused_run_and_a_fan_out_that_is_not_known_yet(bench):
    nodes = {
        "list": {"command": "echo a > {{ out }}/items"},
        "fan": {"command": TRACE, "chunks": {"from": "{{ nodes.list.out }}/items"}},
        "after": {"command": TRACE, "needs": ["fan"]},
        "render": render("*) ;;"),
    }
    run = bench.submit(nodes, paused=True)
    with pytest.raises(InputError, match="not known yet"):
        run.skip({"fan": [1]})
    assert "Skipped too, for lack of those: fan, after." in run.skip("list", dry_run=True).summary
    assert run.skip("fan").tasks == {"fan": []}
    with pytest.raises(InputError, match="still to run"):
        run.update("fan", memory="70M")
    run.skip({"render": [0, 2]})
    assert run.status().state == "paused"
    run.resume()
    assert [node.state for node in bench.finish(run).nodes.values()].count("skipped") == 2
    assert bench.lines() == ["render.1"]


def test_updates_reach_the_tasks_that_have_not_started(bench):
    rows = [{"id": "a", "mem": "60M"}, {"id": "b", "mem": "70M"}, {"id": "c", "mem": "80M"}]
    wide = {"command": f"{TRACE}; [ $SUBMIT_ATTEMPT = 2 ]", "resources": {"slots": 4}}
    sheet = {"chunks": {"table": rows}, "command": "true", "resources": {"memory": "{{ item.mem }}"}}
    run = bench.submit({"first": wide, "second": wide, "sheet": sheet}, paused=True)
    run.update(retries=1)
    run.update("second", priority=5)
    run.update("sheet@a", memory="90M", slots=2)
    run.update({"sheet": [0, 1]}, memory="100M", time="1m")
    run.resume()
    node = bench.finish(run).nodes["sheet"]
    assert bench.lines() == ["second.0", "second.0", "first.0", "first.0"]
    assert [task.memory_mb for task in node.tasks] == [100, 100, 80]
    assert (node.task(0).slots, [node.attempts(chunk)[0].time_s for chunk in range(3)]) == (2, [60, 60, None])


def test_raised_memory_is_tried_as_it_is_after_running_out(bench):
    hog = "import time; held = bytearray(b'x') * (80 << 20); time.sleep(600 * ({{ memory_mb }} < 100))"
    run = bench.submit({"hog": {"command": [bench.site.python, "-c", hog], "resources": {"memory": "40M"}}})
    assert bench.finish(run, "failed").failures()[0].reason == "out_of_memory"
    run.update("hog", memory="500M")
    run.retry("hog")
    assert bench.finish(run).nodes["hog"].task(0).memory_mb == 500


@pytest.mark.parametrize(
    ("verb", "tasks", "values", "message"),
    [
        ("retry", "rendr", {}, "Did you mean 'render'"),
        ("retry", "render", {}, "none of these tasks has failed or is running"),
        ("skip", "render@9", {}, "has no item '9'"),
        ("skip", {"render": [3]}, {}, "has no chunk 3"),
        ("skip", {"render": []}, {}, "names no tasks"),
        ("skip", {"render": "1"}, {}, "names no tasks"),
        ("skip", ["render"], {}, "names no tasks"),
        ("update", "render", {}, "at least one of: memory"),
        ("update", "render", {"memory": "lots"}, "^memory: "),
        ("update", "render", {"time": "-1"}, "^time: "),
        ("update", "render", {"slots": "4-2"}, "not a count or a range"),
        ("update", "render", {"slots": "many"}, "not a count or a range"),
        ("update", "render", {"slots": 99}, "this machine has 4"),
        ("update", "render", {"queue": "a b; rm"}, "not one word"),
        ("update", "render", {"retries": -1}, "^retries: "),
        ("update", "render@1", {"priority": 1}, "one priority"),
    ],
)
def test_bad_input_changes_nothing(bench, verb, tasks, values, message):
    run = bench.submit({"render": render("*) ;;")}, paused=True)
    with pytest.raises(InputError, match=message):
        getattr(run, verb)(tasks, **values)
    assert run.history() == []


def test_a_task_is_not_ended_for_a_retry_that_would_fail_on_an_edited_input(bench):
    (scene := bench.folder / "scene").write_text("1")
    run = bench.submit({"render": render(f"*) {after('gate')};;", "1", inputs=["scene"])})
    eventually(bench.lines)
    scene.write_text("22")
    with pytest.raises(InputError, match=r"scene.*\n.*Submit the pipeline again"):
        run.retry("render")
    assert run.status().nodes["render"].states == ["running"]


def test_a_failed_task_can_be_skipped_after_its_input_was_edited(bench):
    for frame in "12":
        (bench.folder / f"scene{frame}").write_text("1")
    run = bench.submit({"render": render("2.*) exit 1;;", "1-2", inputs=["scene{{ item.frame }}"])})
    bench.finish(run, "failed")
    (bench.folder / "scene2").write_text("22")
    run.skip("render@2")
    assert states(bench.finish(run)) == {"render": ["succeeded", "skipped"]}


def test_a_failed_task_has_its_new_retries_once_it_is_retried(bench):
    run = bench.submit({"render": render("1.[123]) exit 1;;", "1")})
    bench.finish(run, "failed")
    run.update("render", retries=2)
    assert run.status().nodes["render"].states == ["failed"]
    run.retry("render")
    assert bench.finish(run).nodes["render"].task(0).attempts == 4


def test_a_skip_warns_of_the_files_that_it_leaves_and_withdraws(bench):
    (bench.folder / "old1").write_text("from last week")
    outputs, publish = ["old{{ item.frame }}", "index"], {"final/{{ item.frame }}": "f"}
    run = bench.submit({"render": render(f"*) {after('gate')};;", "1-2", outputs=outputs, publish=publish)})
    eventually(lambda: len(bench.lines()) == 2)
    summary = run.skip("render@1", dry_run=True).summary
    assert "may stay in the `outputs` that its chunks share" in summary
    assert "published is withdrawn for: render@1." in summary
    assert summary.endswith("left as it has written them: old1.")
    (bench.folder / "old2").write_text("half")
    assert "old2" not in run.skip("render@2", dry_run=True).summary


def test_the_commands_say_what_they_do_and_who_did_it(bench, project):
    shared = {"chunks": 2, "command": f"touch {{{{ out }}}}/x; {after('gate')}", "resources": {"slots": 1}}
    nodes = {
        "render": render(f"*) {after('gate')};;", "7-8"),
        "comp": {"chunks": {"each": "render"}, "command": "true"},
    }
    run = bench.submit({**nodes, "shared": shared})
    bench.until(run, lambda status: status.counts["running"] == 4)
    assert project.cli("skip", "render:1", "--dry-run").stdout.splitlines()[:3] == [
        "Skip: render@8.",
        "Running, and ended for that: render@8.",
        "Skipped too, for lack of those: comp@8.",
    ]
    assert "commas between" in project.cli("skip", "render@7", "render@8", code=2).stderr
    assert "declares no `outputs`" in run.skip("shared", dry_run=True).summary
    assert run.history() == [] and run.status().counts["running"] == 4
    assert project.json("retry", run.id, "render", "0")["tasks"] == {"render": [0]}
    assert "wait in no queue" in project.cli("update", "--priority", "-3", "--slots", "1-2").stdout
    run.cancel()
    assert "`submit resume" in project.cli("retry", "render", code=2).stderr
    assert [line.split("  ", 2)[2] for line in project.cli("history").stdout.splitlines()] == [
        "End and run again: render@7.",
        "Set slots to 1-2: render, comp, shared. Set the run's priority to -3.",
        "Cancel the run.",
    ]
    assert {entry["user"] for entry in run.history()} == {getpass.getuser()}

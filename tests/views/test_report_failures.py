import pytest

from submitter.store.journal import Attempt
from submitter.views import failures
from submitter.views.failures import error_line, failure_groups, masked, other_notes, outcome, run_failures

from .conftest import ScriptedRun


@pytest.mark.parametrize(
    ("log", "line"),
    [
        ("reading\nError: no texture\nBlender quit\n", "Error: no texture"),
        ("a.c:3: error: no x\nmake[1]: *** [a.o] Error 1\n", "a.c:3: error: no x"),
        ("bad mesh\nsrun: error: n1: task 0: Exited with exit code 1\n", "bad mesh"),
        ("cannot open it\n0 errors, 2 warnings\n", "cannot open it"),
        ("error 10%\rframe 50%\rframe 90%\r\n\n", "frame 90%"),
        ("Error: long ago\n" + "fine\n" * 30, "fine"),
        ("", ""),
    ],
)
def test_the_error_line(log, line):
    assert error_line(log) == line


def test_what_is_masked():
    line = "KeyError: 'lens' at 0x7f3a in /show/a b/x.py:12, of left eye (wood.tx) by take_intro"
    assert masked(line, ["left eye", "intro"]) == "KeyError: 'lens' at * in *, of * (*) by *"


def test_tasks_are_grouped_as_a_person_would(project):
    items = ["a", "intro", "my shot", "sh010", "e", "f", "g", "h", "i", "j"]
    run = ScriptedRun(project, {"render": {"chunks": items}, "comp": {"chunks": 2}})
    for chunk, item in enumerate(items[:4]):
        log = f"Sample {chunk}\n\x1b[31mError: {item} is not a scene: /show/{chunk}/v{chunk}.usd\x1b[0m\nquit\n"
        run.attempt("render", chunk, reason="exit", log=log, host="n2" if chunk else "n1")
    run.attempt("render", 4, reason="exit", log="Error: e is not a scene: /x\n", exit_code=2)
    run.attempt("render", 5, reason="exit", log="Error: no licence on host alpha\n", host="alpha")
    run.attempt("comp", 1, reason="exit", log="1%\r99%\rError: no licence on host beta\n", host="beta")
    run.attempt("render", 6, reason="timeout", log="shading\n", exit_code=143, detail="it ran too long")
    run.attempt("render", 7, reason="timeout", log="loading\n", exit_code=None, detail="the scheduler ended it")
    run.attempt("render", 8, reason="signal", log="shading\n", exit_code=139)
    run.attempt("render", 9, reason="signal", log="loading\n", exit_code=139)
    run.attempt("comp", 0, reason="cancelled")
    groups = failure_groups(run.status())
    assert [(group.cause.reason, group.ranges) for group in groups] == [
        ("exit", {"render": "0-3"}),
        ("exit", {"render": "5", "comp": "1"}),
        ("timeout", {"render": "6-7"}),
        ("signal", {"render": "8-9"}),
        ("exit", {"render": "4"}),
    ]
    assert [task.name for task in groups[1].tasks(1, 5)] == ["comp[1]"]
    assert groups[0].log_end == "Sample 0\nError: a is not a scene: /show/0/v0.usd\nquit"
    assert project.json("report")["failures"][0] == {
        "reason": "exit",
        "exit_code": 1,
        "pattern": "Error: * is not * scene: *",
        "count": 4,
        "chunks": {"render": "0-3"},
        "tasks": ["render@a,intro,my shot,sh010"],
        "hosts": {"n2": 3, "n1": 1},
        "example": "render@a",
        "summary": "it exited with code 1",
        "error_line": "Error: a is not a scene: /show/0/v0.usd",
    }

    # A log that leads out of the work folder is neither compared nor shown.
    log = run.run.log_path("render", 4)
    log.unlink()
    log.symlink_to(project.write("private", "Error: hidden words"))
    last = failure_groups(project.latest().status())[-1]
    assert (last.ranges, last.cause.pattern, last.error_line, last.log_end) == ({"render": "4"}, "", "", "")


def test_each_view_reads_a_share_of_the_logs_and_none_twice(project, monkeypatch):
    run, read, original = ScriptedRun(project, {"a": {"chunks": 500}}), [], failures._logged_error
    for chunk in range(500):
        run.attempt("a", chunk, reason="exit", log="Error: odd\n" if chunk % 2 else "Error: even\n")
    monkeypatch.setattr(failures, "_logged_error", lambda path, attempt: read.append(path) or original(path, attempt))
    views = [[(g.cause.pattern, g.count) for g in failure_groups(run.status(), reading_s=0)] for _ in range(4)]
    assert views[0] == [("Error: even", 100), ("Error: odd", 100), (None, 300)]
    assert views[2] == views[3] == [("Error: even", 250), ("Error: odd", 250)]
    assert len(read) == len(set(read)) == 500


def test_failed_publishing_is_told_once(project):
    project.write("taken", "a file where a folder should be")
    project.pipeline({"a": {"command": "echo x > {{ out }}/x", "publish": {"taken/x": "x"}}})
    project.run(code=1)
    status = project.latest().status()
    [failure] = run_failures(status)
    assert (failure.title, "taken/x" in failure.text, other_notes(status)) == ("Publishing failed", True, [])


def test_an_outcome_does_not_repeat_the_state(project):
    run = ScriptedRun(project, {"a": {"chunks": 4, "when": "test -d ."}})
    for chunk, reason in enumerate(("cancelled", "skipped", "exit", "out_of_memory")):
        run.attempt("a", chunk, reason=reason, exit_code=3)
    assert list(map(outcome, run.status().nodes["a"].tasks)) == ["", "", "exit code 3", "out of memory"]
    attempts = [
        Attempt(1),
        Attempt(1, ended=1),
        Attempt(1, reason="cancelled"),
        Attempt(1, reason="signal", exit_code=139),
    ]
    assert list(map(outcome, attempts)) == ["started", "succeeded", "cancelled", "signal 11"]

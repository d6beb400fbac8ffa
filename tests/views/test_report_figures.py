import csv
import sys
import time

import pytest

from submitter.store.ledger import ResumeTimeNoted
from submitter.views.timeline import Timeline
from submitter.views.usage import usage_of

from .conftest import ScriptedRun

LIMITS = {"resources": {"memory": "100M", "time": "1m"}, "retries": 1}


def test_each_figure_is_of_the_right_attempts_and_beside_their_own_limits(project):
    nodes = {
        "mixed": {"chunks": 8},
        "raised": {"chunks": 2, **LIMITS},
        "saved": {"checkpoint": {"signal": "USR1", "before": "10s"}, **LIMITS},
        "unlimited": {"ram": "none"},
        "later": LIMITS,
    }
    run = ScriptedRun(project, nodes)
    for chunk, seconds in enumerate((10, 20, 30)):
        run.attempt("mixed", chunk, 1, 1 + seconds, cpu_s=seconds / 2)
    for chunk, reason in enumerate(("cancelled", "interrupted", "skipped", "preempted"), 3):
        run.attempt("mixed", chunk, 1, 2 if chunk < 6 else 900, reason)
    run.attempt("mixed", 7, 1, 1, "exit")
    first = {"memory_mb": 100, "time_s": 60}
    run.attempt("raised", 0, 1, 11, peak_mb=50, cpu_s=10, **first)
    run.attempt("raised", 1, 1, 5, "out_of_memory", peak_mb=170, **first)
    run.attempt("raised", 1, 8, 88, number=2, peak_mb=163, memory_mb=200, time_s=120, slots=4, cpu_s=155)
    run.attempt("saved", 0, 1, 51, "checkpointed", peak_mb=80, cpu_s=50, **first)
    run.attempt("saved", 0, 52, 72, number=2, peak_mb=30, cpu_s=20, **first)
    run.attempt("unlimited", 0, memory_mb=4000)
    run.run.update("later", memory="3G", time="2h")

    report = project.json("report", "--csv", "tasks.csv", "--html", "report.html")
    used = {row["node"]: row for row in report["nodes"]}

    def figures(node, *keys):
        return pytest.approx([used[node][key] for key in keys], abs=1e-3)

    assert figures("mixed", "tasks", "median_s", "longest_s", "cpu_efficiency") == [4, 20, 30, 0.5]
    assert figures("raised", "peak_mb", "memory_mb", "longest_s", "time_limit_s") == [163, 200, 80, 120]
    assert figures("raised", "min_slots", "slots", "cpu_efficiency", "queued_s") == [1, 4, 0.5, 2]
    assert figures("saved", "median_s", "time_limit_s", "peak_mb", "cpu_efficiency") == [70, 120, 80, 1]
    assert figures("later", "memory_mb", "time_limit_s") == [3072, 7200]
    assert (used["unlimited"]["memory_mb"], used["mixed"]["fits"]) == (None, None)
    assert used["raised"]["fits"]["resources"] == {"slots": 2, "memory": "300M", "time": "2m"}
    assert "1m20s of 2m 2s 50% of 1-4 163M of 200M" in " ".join(project.cli("report").stdout.split())
    assert "163M <small>of 200M</small>" in (project.folder / "report.html").read_text()
    row = next(row for row in csv.DictReader(project.lines("tasks.csv")) if row["node"] + row["chunk"] == "raised1")
    keys = ("peak_mb", "memory_mb", "elapsed_s", "time_limit_s", "queued_s", "earlier_attempts_s")
    assert [float(row[key]) for key in keys] == [163, 200, 80, 120, 3, 4]


def test_a_real_retry_for_lack_of_memory_is_set_against_its_raised_limit(project):
    hog = "import sys, time; held = b'x' * (120 << 20); time.sleep(600 * (sys.argv[1] == '1'))"
    project.pipeline({"hog": {"command": [sys.executable, "-c", hog, "{{ attempt }}"], **LIMITS}})
    project.run()
    report = project.json("report")
    assert (120 < report["nodes"][0]["peak_mb"] < 200, report["nodes"][0]["memory_mb"]) == (True, 200)
    assert [(step["attempt"], step["state"]) for step in report["critical_path"]] == [(1, "failed"), (2, "succeeded")]


def test_the_critical_path_accounts_for_the_whole_run(project):
    run = ScriptedRun(project, {"a": {"retries": 5}, "side": {}, "b": {"needs": ["a", "side"], "retries": 5}})
    run.attempt("side", 0, 1, 45)
    run.attempt("a", 0, 1, 21, "exit")
    run.attempt("a", 0, 23, 43, "timeout", number=2)
    run.attempt("a", 0, 44, 50, number=3)
    run.attempt("b", 0, 51, 55, "interrupted")
    run.attempt("b", 0, 160, 166, "exit", number=2)
    # The last attempt never started, which must not hide the earlier ones.
    run.attempt("b", 0, None, None, "refused", number=3)
    run.status().run_state.commit_regardless(ResumeTimeNoted(run.created + 158))
    timeline = Timeline(run.status())
    assert [(s.node, s.attempt, s.state, round(s.ready), round(s.start)) for s in timeline.critical_path] == [
        ("a", 1, "failed", 0, 1),
        ("a", 2, "failed", 21, 23),
        ("a", 3, "succeeded", 43, 44),
        ("b", 1, "cancelled", 50, 51),
        ("b", 2, "failed", 158, 160),
    ]
    assert timeline.path_times == pytest.approx((6, 50, 7, 103), abs=1e-3)
    assert timeline.path_tasks == [("a[0]", 3), ("b[0]", 2)]
    assert sum(len(lane) for host in timeline.hosts for lane in host.lanes) == 6


def test_waiting_for_a_person_and_a_lost_attempt_are_no_time_in_the_queue(project):
    nodes = {"retried": {}, "skipped": {"chunks": 2}, "after": {"needs": "skipped"}, "lost": {"retries": 1}}
    run = ScriptedRun(project, nodes)
    run.attempt("retried", 0, -500, -400, "exit")
    run.attempt("skipped", 0, -500, -400)
    run.attempt("skipped", 1, -500, -400, "exit")
    run.attempt("lost", 0, 1, None, "lost")
    run.attempt("lost", 0, 900, 901, number=2)
    before = time.time() - run.created
    run.run.retry("retried")
    run.run.skip({"skipped": [1]})
    after = time.time() - run.created
    run.attempt("retried", 0, after + 5, after + 6, number=2)
    run.attempt("after", 0, after + 5, after + 6)
    status = run.status()
    queued = {used.node: used.queued_s for used in usage_of(status, Timeline(status))}
    assert [5 <= queued[node] <= 5 + after - before for node in ("retried", "after")] == [True, True]
    assert queued["lost"] is None

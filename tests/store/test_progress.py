"""Progress, stuck tasks and the estimate, on made-up times."""

import heapq
import json
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from submitter import InputError, Pipeline
from submitter.api.pipeline import frozen_plan
from submitter.cli.tables import attention_lines, status_table
from submitter.store import progress
from submitter.store import status as status_module
from submitter.store.creation import draft_run, prepare_work_folder, write_run
from submitter.store.driver import Activity
from submitter.store.journal import Attempt
from submitter.store.layout import rank_log
from submitter.store.progress import last_percent
from submitter.store.readiness import Readiness, must_run
from submitter.store.status import Status
from submitter.store.timings import save_timings
from submitter.testing import after, eventually
from submitter.views.state_styles import format_remaining

ZERO = 1_000_000.0


class Farm:
    """A run whose tasks start and end when the test says so. Times count from its submission."""

    def __init__(self, folder, monkeypatch, nodes):
        nodes = {name: keys if "roles" in keys else {"command": "true", **keys} for name, keys in nodes.items()}
        plan = frozen_plan(Pipeline.from_dict({"nodes": nodes}, folder=folder))
        prepare_work_folder(work := str(folder / "work"))
        self.state, self.now = write_run(draft_run(plan, work, "shot", dict.fromkeys(range(len(nodes))))), 0
        object.__setattr__(self.state.header, "created", ZERO)
        monkeypatch.setattr(status_module, "time", SimpleNamespace(time=lambda: ZERO + self.now))

    def ran(self, chunk, start, end=None, node=0, **more):
        attempt = Attempt(1, "host", None, ZERO + start, 1, ended=end and ZERO + end)
        self.state.nodes[node].record(chunk, attempt._replace(**more))

    def prints(self, chunk, text, at, rank=None):
        path = self.state.log_path(0, chunk, 1)
        path = Path(rank_log(path, rank) if rank else path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as log:
            log.write(text)
        os.utime(path, (ZERO + at, ZERO + at))

    def at(self, now):
        self.now = now
        self.state.update_left_out()
        return Status(self.state, Activity(driven=True))

    def play(self, seconds, slots, delay_s=0, jitter=0.1):
        """Run everything on a model scheduler. Returns the true length, and the estimate at each task's end."""
        rng, events, taken, busy = random.Random(1), [], set(), [0] * len(seconds)
        now, estimates = 0, []
        while True:
            for position, node in enumerate(self.state.nodes):
                ready = Readiness(self.state).ready(position, range(node.total))
                todo = [chunk for chunk in ready if must_run(node, chunk) and (position, chunk) not in taken]
                size = node.planned.program.batch[0] if node.planned.program.batch else 1
                while todo and sum(busy) < slots and busy[position] < (node.planned.max_parallel or slots):
                    chunks, todo = todo[:size], todo[size:]
                    taken.update((position, chunk) for chunk in chunks)
                    busy[position] += 1
                    heapq.heappush(events, (now + delay_s, position, chunks, None))
            if not events:
                return now, estimates
            estimates += [(now, self.at(now).remaining_s)] if events[0][0] > now else []
            now, position, chunks, began = heapq.heappop(events)
            if began is None:
                for chunk in chunks:
                    self.ran(chunk, now, node=position)
                length_s = len(chunks) * seconds[position] * rng.uniform(1 - jitter, 1 + jitter)
                heapq.heappush(events, (now + length_s, position, chunks, now))
            else:
                busy[position] -= 1
                share_s = (now - began) / len(chunks)
                for index, chunk in enumerate(chunks):
                    self.ran(chunk, began + index * share_s, began + (index + 1) * share_s, node=position)


@pytest.fixture
def farm(tmp_path, monkeypatch):
    return lambda **nodes: Farm(tmp_path, monkeypatch, nodes)


@pytest.mark.parametrize(
    ("text", "pattern", "percent"),
    [
        ("SUBMIT_PROGRESS 10\nSUBMIT_PROGRESS 42\nmore\n", None, 42),
        ("SUBMIT_PROGRESS 42.5%\r\n", None, 42.5),
        ("0: SUBMIT_PROGRESS 3/4\n", None, 75),
        ("\x1b[1mSUBMIT_PROGRESS\x1b[0m 7\n", None, 7),
        ("SUBMIT_PROGRESS 250\n", None, 100),
        ("SUBMIT_PROGRESS 5\nSUBMIT_PROGRESS soon\nSUBMIT_PROGRESS -3\n+ echo SUBMIT_PROGRESS 90\n", None, 5),
        ("50% of the disk is free\n", None, None),
        ("\r 10%|#  |\r \x1b[32m35\x1b[0m%|###|", r"^ *(\d+)%\|", 35),
        ("10%\b\b\b20%", r"^(\d+)%", 20),
        ("10%\x1b[1G30%", r"^(\d+)%", 30),
        ("1% 2% 3%", r"(\d+)%", 3),
        ("tile 1,200 of 4,800\n", r"tile (\S+) of (\S+)", 25),
        ("12,5 %\n", r"([\d,]+) %", 12.5),
        ("1/4\n0/0\nnan/1\ninf/1\nx/y\n", r"(\w+)/(\w+)", 25),
        ("10%\nSUBMIT_PROGRESS 60\n", r"(\d+)%", 60),
        ("SUBMIT_PROGRESS 60\n70%\n", r"(\d+)%", 70),
    ],
)
def test_the_last_report_counts(text, pattern, percent):
    assert last_percent(text, pattern) == percent


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("(\\d+", "not a regular expression"), ("\\d+%", "has 0 groups"), ("(a|b) (\\d)/(\\d)", r"has 3 groups.*\(\?:")],
)
def test_a_bad_pattern_is_refused(project, pattern, message):
    path = project.pipeline({"a": {"command": "true", "progress": pattern}})
    with pytest.raises(InputError, match=rf"(?s)pipeline.json:5: nodes.a.progress: .*{message}"):
        Pipeline.load(path).plan()


def test_the_pattern_is_no_part_of_the_key(farm):
    assert farm(a={}).state.plan.nodes[0].key == farm(a={"progress": "(.)"}).state.plan.nodes[0].key


def test_a_report_is_found_behind_other_output_and_remembered(farm, monkeypatch):
    run = farm(a={"chunks": 4})
    run.ran(0, 0, 10), run.ran(1, 10), run.ran(2, 10)
    run.prints(1, "SUBMIT_PROGRESS 40\n" + "chatter\n" * 20_000, at=11)
    status = run.at(12)
    assert [task["progress"] for task in status.to_json()["nodes"]["a"]["tasks"]] == [100, 40, None, None]
    assert status.nodes["a"].percent == 35 and " 35% " in str(status_table(status))
    monkeypatch.setattr(progress, "MAX_SEARCH_BYTES", 8192)
    run.prints(1, "chatter\n" * 2000 + "SUBMIT_PRO", at=12)
    run.prints(2, "SUBMIT_PROGRESS 40\n" + "chatter\n" * 2000, at=12)
    assert [task.progress for task in run.at(13).nodes["a"].tasks] == [100, 40, None, None]
    run.prints(1, "GRESS 55\n", at=13)
    assert run.at(14).nodes["a"].task(1).progress == 55


def test_a_line_is_never_cut_in_two(farm):
    run = farm(a={"progress": r"(\d+)%"})
    run.ran(0, 0)
    run.prints(0, "x\n75%\n" + "y" * (progress.MIN_SEARCH_BYTES - 3), at=1)
    assert run.at(2).nodes["a"].task(0).progress == 75


def test_the_slowest_rank_counts(farm):
    run = farm(a={"roles": {"server": {"command": "true"}, "worker": {"command": "true", "count": 2}}})
    run.ran(0, 0)
    for rank, text in {"server.0": "ready", "worker.0": "SUBMIT_PROGRESS 60", "worker.1": "SUBMIT_PROGRESS 30"}.items():
        run.prints(0, text, at=5, rank=rank)
    assert run.at(6).nodes["a"].task(0).progress == 30


SHAPES = {
    "many rounds": ({"a": {"chunks": 60}}, [60], 4, 0),
    "three rounds": ({"a": {"chunks": 12}}, [60], 4, 0),
    "one at a time": ({"a": {"chunks": 6}}, [60], 1, 0),
    "a slow scheduler": ({"a": {"chunks": 60}}, [20], 6, 15),
    "batches": ({"a": {"chunks": 96, "batch": 4}}, [10], 3, 5),
    "max_parallel": ({"a": {"chunks": 30, "max_parallel": 2}, "b": {"needs_each": "a"}}, [60, 10], 8, 0),
    "siblings": ({"a": {"chunks": 10}, "b": {"chunks": 40}}, [30, 60], 4, 2),
    "a wide step after a single one": ({"a": {}, "b": {"chunks": 40, "needs": "a"}}, [100, 60], 4, 2),
    "a short last step": ({"a": {"chunks": 40}, "b": {"needs": "a"}}, [60, 20], 4, 0),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_estimate_at_half_way_is_within_a_quarter(farm, shape):
    nodes, seconds, slots, delay_s = SHAPES[shape]
    length_s, estimates = farm(**nodes).play(seconds, slots, delay_s)
    assert estimates[0][1] is None
    now, remaining_s = min(estimates, key=lambda entry: abs(entry[0] - length_s / 2))
    assert remaining_s == pytest.approx(length_s - now, rel=0.25)


def test_an_earlier_run_times_the_nodes_that_have_not_begun(farm):
    nodes = {"a": {}, "b": {"chunks": 24, "needs": "a"}, "c": {"needs_each": "b"}, "d": {"needs": "c"}}
    seconds = [100, 60, 30, 600]
    first = farm(**nodes)
    assert first.play(seconds, 4)[1][0][1] is None
    save_timings(first.state)
    length_s, estimates = farm(**nodes).play(seconds, 4)
    for now, remaining_s in estimates[:-1]:
        assert remaining_s == pytest.approx(length_s - now, rel=0.25)
    edited = farm(**{**nodes, "d": {"needs": "c", "command": "another"}})
    edited.ran(0, 0)
    assert edited.at(1).estimate.untimed == ["d"]


def test_a_large_run_is_played_in_strides(farm):
    run = farm(a={"chunks": 50_000})
    for chunk in range(5000):
        run.ran(chunk, chunk // 100 * 10, chunk // 100 * 10 + 10 if chunk < 4900 else None)
    assert run.at(495).remaining_s == pytest.approx(4505, rel=0.02)


def test_the_estimate_follows_the_room_that_the_cluster_gives_now(farm):
    run = farm(a={"chunks": 200})
    for chunk in range(100):
        run.ran(chunk, chunk // 50 * 10, chunk // 50 * 10 + 10)
    for chunk in range(100, 150):
        run.ran(chunk, start := chunk // 5 * 10 - 180, start + 10 if chunk < 145 else None)
    assert run.at(115).remaining_s == pytest.approx(105)


def test_percentages_give_an_estimate_before_any_task_has_ended(farm):
    run = farm(a={"chunks": 4})
    run.ran(0, 0), run.ran(1, 0)
    assert format_remaining(run.at(30)) == "cannot tell yet how long is left"
    run.prints(0, "SUBMIT_PROGRESS 25\n", at=25), run.prints(1, "SUBMIT_PROGRESS 25\n", at=25)
    status = run.at(40)
    assert (status.elapsed_s, status.remaining_s, format_remaining(status)) == (40, 160, "about 2m40s left")
    assert run.at(1000).remaining_s is None


@pytest.mark.parametrize("later", [{"chunks": 9}, {"chunks": {"from": "{{ nodes.a.out }}/list"}}])
def test_work_that_nothing_has_timed_gives_only_a_lower_bound(farm, later):
    run = farm(a={"chunks": 9}, b={"needs": "a", **later})
    run.ran(0, 0, 60), run.ran(1, 60)
    status = run.at(60)
    assert (status.summary()["remaining_s"], status.summary()["untimed"]) == (None, ["b"])
    assert format_remaining(status) == "at least 8m left; cannot tell yet for b"


def test_a_pause_and_a_long_wait_in_the_queue_give_no_estimate_and_do_not_slow_the_next(farm):
    run = farm(a={"chunks": 6})
    run.ran(0, 0, 10), run.ran(1, 10, 20)
    assert (run.at(20).remaining_s, run.at(500).remaining_s) == (40, None)
    run.state.paused = True
    assert (run.at(20).remaining_s, format_remaining(run.at(20))) == (None, "")
    run.state.paused, run.state.releases = False, [ZERO + 1000]
    run.ran(2, 1000)
    assert run.at(1005).remaining_s == 35


def test_failed_blocked_and_skipped_tasks_take_no_time(farm):
    run = farm(a={"chunks": 4}, b={"needs": "a"}, c={"chunks": 50, "when": False})
    run.ran(0, 0, 10), run.ran(1, 10, 11, reason="exit"), run.ran(2, 11)
    assert run.at(16).remaining_s == 15


def test_a_task_far_slower_than_its_siblings_is_pointed_out(farm):
    run = farm(a={"chunks": {"frames": "1001-1005"}})
    for chunk in range(3):
        run.ran(chunk, 0, 60)
    run.ran(3, 0), run.ran(4, 200)
    assert run.at(150).attention() == []
    status = run.at(240)
    assert attention_lines(status) == ["a@1004 on host may be stuck. It has run for 4m, where others take 1m."]
    assert json.loads("".join(status.json_pieces()))["nodes"]["a"]["tasks"][3]["attention"]
    assert status.remaining_s is None


def test_a_few_quick_tasks_do_not_make_the_rest_late(farm):
    run = farm(a={"chunks": 10})
    for chunk in range(10):
        run.ran(chunk, 0, 1 if chunk < 3 else None)
    assert (run.at(300).attention(), run.at(300).remaining_s) == ([], None)


def test_silence_is_pointed_out_only_in_a_task_that_was_talking(farm):
    run = farm(a={"chunks": 5})
    run.ran(0, 0, 3600)
    for chunk in range(1, 5):
        run.ran(chunk, 3600)
    run.prints(1, "starting\n", at=3601), run.prints(2, "tile 7\n", at=4200), run.prints(3, "tile 30\n", at=5990)
    assert {task.chunk: task.attention for task in run.at(6000).attention()} == {2: "It has printed nothing for 30m."}
    assert [task.chunk for task in run.at(10_000).attention()] == [1, 2, 3]


def test_a_batch_is_not_late_for_taking_several_chunks(farm):
    run = farm(a={"chunks": 20, "batch": 10})
    for chunk in range(10):
        run.ran(chunk, 60 * chunk, 60 * chunk + 60), run.ran(10 + chunk, 600)
    status = run.at(1100)
    assert (status.attention(), status.remaining_s) == ([], 100)


def test_real_batches_roles_and_functions_report(project):
    waits = "while not os.path.exists('gate'): time.sleep(0.05)"
    project.write("work.py", f"import os, time\ndef fit():\n    print('SUBMIT_PROGRESS 30')\n    {waits}\n")
    report = f"echo SUBMIT_PROGRESS {{}}; {after('gate')}".format
    nodes = {
        "batch": {"command": report(10), "chunks": 2, "batch": 2},
        "roles": {"roles": {"worker": {"command": report("2$SUBMIT_RANK"), "count": 2}}},
        "function": {"function": "work:fit"},
    }
    project.pipeline(nodes, defaults={"cpu": "none", "ram": "none"}, params={"unused": 1})
    assert project.run("--detach", "--slots", 4)["params"] == {"unused": 1}
    run = project.latest()

    def reported():
        return [task.progress for node in run.status().nodes.values() for task in node.tasks]

    eventually(lambda: reported() == [10, 10, 20, 30], "the reports")
    project.write("gate", "")
    assert (run.wait().remaining_s, reported()) == (0, [100] * 4)
    assert run.status().elapsed_s == project.json("status")["elapsed_s"] > 0

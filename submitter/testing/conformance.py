"""The conformance suite, which every engine must pass against its real scheduler. See docs/writing-an-engine.md."""

from __future__ import annotations

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ..api.run import Run
from ..errors import InputError
from ..onboarding.doctor import examine
from ..onboarding.starters import write_profile
from ..spec.profile import find_profile
from .bench import TRACE, Bench, SiteUnderTest, after, eventually, states

AWKWARD = """a b'c"d $HOME `id` \\ & ( %j ; * é {x} #"""
OWN = "{{ chunk.out }}/f"


class EngineConformance:
    """Subclass this and define `site`. The tests only read a run's status, so each run must finish by itself."""

    @pytest.fixture
    def site(self) -> SiteUnderTest:
        raise NotImplementedError("describe the site in a fixture named `site`")

    @pytest.fixture
    def folder(self, tmp_path: Path) -> Path:
        """Override this where workers cannot reach pytest's temporary folders."""
        return tmp_path

    @pytest.fixture
    def bench(self, site: SiteUnderTest, folder: Path) -> Iterator[Bench]:
        bench = Bench(site, folder)
        yield bench
        bench.cancel_all()

    def test_order_and_reuse(self, bench: Bench) -> None:
        nodes = {
            "last": {"command": TRACE, "needs": ["left", "nothing"]},
            "first": {"command": TRACE},
            "left": {"command": TRACE, "needs": ["first"], "chunks": 2},
            "right": {"command": TRACE, "needs": ["first"]},
            "nothing": {"command": "false", "needs": ["right"], "chunks": 0},
        }
        bench.finish(bench.submit(nodes))
        trace = bench.lines()
        assert (trace[0], sorted(trace[1:-1]), trace[-1]) == ("first.0", ["left.0", "left.1", "right.0"], "last.0")
        again = bench.finish(bench.submit(nodes))
        assert bench.lines() == trace
        assert all(task.reused for node in again.nodes.values() for task in node.tasks)

    def test_a_task_does_not_start_on_missing_files_or_edited_inputs(self, bench: Bench) -> None:
        (bench.folder / "config").write_text("1")
        harm = "rm {{ nodes.own.out }}/1/f {{ nodes.shared.out }}/0; echo 2 > config"
        nodes = {
            "own": {"command": f"{TRACE}; echo 1 > {{{{ chunk.out }}}}/f", "chunks": 2},
            "shared": {"command": "echo 1 > {{ out }}/{{ chunk.index }}", "chunks": 2},
            "harm": {"command": f"[ -e once ] || {{ touch once; {harm}; }}"},
            "each": {"command": TRACE, "needs": ["harm"], "needs_each": ["own"]},
            "whole": {"command": TRACE, "needs": ["harm", "shared"]},
            "reader": {"command": TRACE, "needs": ["harm"], "inputs": ["config"]},
        }
        failures = bench.finish(bench.submit(nodes), "failed").failures()
        assert [(task.node, task.chunk) for task in failures] == [("each", 1), ("whole", 0), ("reader", 0)]
        assert {task.reason for task in failures} == {"changed_input"}
        bench.finish(bench.submit(nodes))
        assert sorted(bench.lines()) == ["each.0", "each.0", "each.1", "own.0", "own.1", "own.1", "reader.0", "whole.0"]

    def test_results_are_published_and_temporary_files_deleted(self, bench: Bench) -> None:
        nodes = {
            "a": {"command": f"{TRACE}; echo 1 > {{{{ chunk.out }}}}/f", "chunks": 2, "temporary": True},
            "b": {"command": "cat {{ nodes.a.out }}/*/f > {{ out }}/all", "publish": {"results/all": "all"}},
        }
        statuses = [bench.finish(bench.submit(nodes)) for _ in range(2)]
        assert (sorted(bench.lines()), bench.lines("results/all")) == (["a.0", "a.1"], ["1", "1"])
        assert not list(Path(statuses[0].nodes["a"].out).iterdir())

    def test_a_chunk_waits_only_for_its_own_partner(self, bench: Bench) -> None:
        nodes = {
            "a": {"command": f"[ $SUBMIT_CHUNK = 0 ] || {after('gate')}", "chunks": 2},
            "b": {"command": TRACE, "needs_each": ["a"]},
        }
        run = bench.submit(nodes)
        bench.until(run, lambda status: status.nodes["b"].states[0] == "succeeded")
        assert bench.lines() == ["b.0"]
        bench.open()
        bench.finish(run)

    def test_a_failure_blocks_exactly_its_descendants(self, bench: Bench) -> None:
        nodes = {
            "a": {"command": "[ $SUBMIT_CHUNK != 1 ] || { echo broken; exit 7; }", "chunks": 3},
            "each": {"command": TRACE, "needs_each": ["a"]},
            "all": {"command": TRACE, "needs": ["each"]},
            "below": {"command": TRACE, "needs": ["all"]},
            "apart": {"command": TRACE},
        }
        run = bench.submit(nodes)
        status = bench.finish(run, "failed")
        assert states(status) == {
            "a": ["succeeded", "failed", "succeeded"],
            "each": ["succeeded", "blocked", "succeeded"],
            "all": ["blocked"],
            "below": ["blocked"],
            "apart": ["succeeded"],
        }
        assert sorted(bench.lines()) == ["apart.0", "each.0", "each.2"]
        failed = status.nodes["a"].task(1)
        assert (failed.exit_code, failed.reason, run.log("a", 1)) == (7, "exit", "broken\n")

    def test_slot_range(self, bench: Bench) -> None:
        wide = {"command": "echo {{ slots }} $OMP_NUM_THREADS", "resources": {"slots": [2, 4]}}
        run = bench.submit({"wide": wide, "fixed": {**wide, "resources": {"slots": 3}, "needs": ["wide"]}})
        status = bench.finish(run)
        for name, slots in (("wide", 4 if bench.site.grants_slot_ranges else 2), ("fixed", 3)):
            assert (status.nodes[name].task(0).slots, run.log(name)) == (slots, f"{slots} {slots}\n")

    def test_placement(self, bench: Bench) -> None:
        site, nodes = bench.site, dict[str, Any]()
        for host in site.hosts[:2]:
            others = [f"{other[:-1]}[{other[-1]}]*" for other in site.hosts if other != host]
            nodes[host] = {"command": "true", "chunks": 2, "resources": {"exclude_hosts": others}}
        gpus = int(site.gpu_hosts is not None)
        nodes["gpu"] = {"command": "echo {{ gpus }}", "resources": {"gpus": gpus}}
        run = bench.submit(nodes)
        status = bench.finish(run)
        for host in site.hosts[:2]:
            assert {task.host for task in status.nodes[host].tasks} == {host}
        assert run.log("gpu") == f"{gpus}\n"
        assert not site.gpu_hosts or status.nodes["gpu"].task(0).host in site.gpu_hosts

    def test_the_doctor_finds_no_fault_and_a_profile_can_be_written(self, bench: Bench) -> None:
        findings = list(examine(str(bench.profile()), str(bench.folder), timeout_s=120))
        assert [finding for finding in findings if finding.result != "ok" and finding.check != "levels"] == []
        written = write_profile(bench.folder, find_profile(bench.profile()))
        assert all(host in written.read_text() for host in bench.site.hosts)
        bench.finish(bench.submit({"a": {"command": "true", "cpu": "extreme", "ram": "extreme"}}, engine=written))

    def test_a_request_that_fits_no_host_is_refused(self, bench: Bench) -> None:
        with pytest.raises(InputError, match="slots"):
            bench.submit({"a": {"command": "true"}, "huge": {"command": "true", "resources": {"slots": 99999}}})
        assert not (bench.folder / ".submit").exists()

    def test_retry(self, bench: Bench) -> None:
        nodes = {
            "flaky": {"command": f"{TRACE}; [ $SUBMIT_CHUNK = 0 -o $SUBMIT_ATTEMPT = 2 ]", "chunks": 2, "retries": 2},
            "each": {"command": TRACE, "needs_each": ["flaky"]},
            "all": {"command": TRACE, "needs": ["each"]},
        }
        run = bench.submit(nodes)
        assert [task.attempts for task in bench.finish(run).nodes["flaky"].tasks] == [1, 2]
        assert sorted(bench.lines()) == ["all.0", "each.0", "each.1", "flaky.0", "flaky.1", "flaky.1"]

    def test_a_killed_runner_is_lost_and_retried(self, bench: Bench) -> None:
        orphan = "echo $$ > pid; kill -9 $PPID; exec sleep 600"
        command = f"if [ $SUBMIT_ATTEMPT = 1 ]; then {orphan}; else ! grep -qs sleep /proc/$(< pid)/cmdline; fi"
        run = bench.submit({"a": {"command": command, "retries": 1}})
        assert bench.finish(run).nodes["a"].task(0).attempts == 2
        assert "attempt 1: lost" in run.explain("a", 0)

    def test_a_timeout_is_retried_with_twice_the_time(self, bench: Bench) -> None:
        command = "[ $SUBMIT_ATTEMPT = 3 ] || sleep 600"
        run = bench.submit({"a": {"command": command, "retries": 1, "resources": {"time": "1s"}}})
        task = bench.finish(run, "failed").nodes["a"].task(0)
        assert (task.reason, task.attempts, task.detail) == ("timeout", 2, "it ran for longer than its limit of 2 s")

    def test_out_of_memory_is_retried_with_twice_the_memory(self, bench: Bench) -> None:
        hog = "import time; held = bytearray(b'x') * (300 << 20); time.sleep(600 * ({{ memory_mb }} < 300))"
        node = {"command": [bench.site.python, "-c", hog], "resources": {"memory": "200M", "slots": 1}, "retries": 1}
        if not bench.site.enforces_memory:
            node["command"] = "true"
        run = bench.submit({"hog": node})
        task = bench.finish(run).nodes["hog"].task(0)
        assert (task.attempts, task.memory_mb) == ((2, 400) if bench.site.enforces_memory else (1, 200))
        assert ("attempt 1: out_of_memory" in run.explain("hog", 0)) == bench.site.enforces_memory

    def test_fan_out(self, bench: Bench) -> None:
        items = ["two words", 'it\'s "quoted"', "$(false)"]
        (bench.folder / "items").write_text("".join(f"{item}\n" for item in items))
        nodes = {
            "list": {"command": "cp items {{ out }}/some; touch {{ out }}/none"},
            "some": {"command": "printf %s {{ chunk.item }}", "chunks": {"from": "{{ nodes.list.out }}/some"}},
            "each": {"command": 'printf %s "$SUBMIT_ITEM"', "needs_each": ["some"]},
            "none": {"command": "false", "chunks": {"from": "{{ nodes.list.out }}/none"}},
            "last": {"command": "true", "needs": ["each", "none"]},
        }
        run = bench.submit(nodes)
        assert bench.finish(run).nodes["none"].tasks == []
        assert [[run.log(node, chunk) for chunk in range(3)] for node in ("some", "each")] == [items, items]

    def test_chunks_that_are_linked_by_item_wait_only_for_their_own_partners(self, bench: Bench) -> None:
        (bench.folder / "sheet.csv").write_text("sample,depth\nB,2\nA,1\n")
        nodes = {
            "map": {
                "chunks": {"table": "sheet.csv"},
                "command": f"[ {{{{ item.sample }}}} = A ] || {after('gate')}; echo {{{{ item.depth }}}} > {OWN}",
            },
            "call": {
                "chunks": {"each": "map", "matrix": {"chrom": [2, 10]}},
                "command": f"echo $(< {{{{ nodes.map.chunk.out }}}}/f).{{{{ item.chrom }}}} > {OWN}",
            },
            "join": {
                "chunks": {"group": "call", "by": "sample"},
                "command": f"cat {{{{ nodes.call.outs }}}}/f > {OWN}",
                "publish": {"results/{{ item.sample }}": "f"},
            },
        }
        run = bench.submit(nodes)
        bench.until(run, lambda status: status.nodes["join"].states[1] == "succeeded")
        bench.open()
        bench.finish(run)
        assert [bench.lines(f"results/{sample}") for sample in "AB"] == [["1.2", "1.10"], ["2.2", "2.10"]]

    def test_a_table_that_a_task_writes_reuses_its_unchanged_rows(self, bench: Bench) -> None:
        nodes = {
            "sheet": {"command": "printf {{ params.rows }} > {{ out }}/sheet.csv"},
            "row": {"chunks": {"table": "{{ nodes.sheet.out }}/sheet.csv"}, "command": "echo {{ item.id }} >> trace"},
        }
        for rows in (r"id\na\n", r"id\nb\na\n"):
            bench.finish(bench.submit(nodes, {"params": {"rows": rows}}))
        assert bench.lines() == ["a", "b"]

    def test_dependents_go_on_without_skipped_chunks_and_allowed_failures(self, bench: Bench) -> None:
        nodes = {
            "a": {
                "chunks": ["skip", "good", "bad"],
                "when": "[ {{ chunk.item }} != skip ]",
                "command": f"echo {{{{ chunk.item }}}} > {OWN}; [ {{{{ chunk.item }}}} != bad ]",
                "allow_failures": 1,
            },
            "each": {"chunks": {"each": "a"}, "command": "true"},
            "all": {"command": "cat {{ nodes.a.outs }}/f {{ nodes.a.out }}/*/f >> trace"},
        }
        assert states(bench.finish(bench.submit(nodes))) == {
            "a": ["skipped", "succeeded", "failed"],
            "each": ["skipped", "succeeded", "skipped"],
            "all": ["succeeded"],
        }
        assert bench.lines() == ["good", "good"]

    def test_a_batch_that_dies_keeps_only_its_finished_frames(self, bench: Bench) -> None:
        frame = "echo half > $f.png; [ $f$SUBMIT_ATTEMPT != 31 ]; echo whole > $f.png"
        note = "echo {{ batch.first }}-{{ batch.last }} >> trace"
        node = {
            "chunks": {"frames": "1-6"},
            "batch": 4,
            "retries": 1,
            "command": f"{note}; for f in {{{{ batch.items }}}}; do {frame}; done",
            "outputs": "{{ item.frame }}.png",
        }
        bench.finish(bench.submit({"render": node}))
        assert sorted(bench.lines()) == ["1-4", "3-4", "5-6"]
        assert [bench.lines(f"{number}.png") for number in range(1, 7)] == [["whole"]] * 6

    def test_a_task_goes_on_from_its_checkpoint(self, bench: Bench) -> None:
        save = """trap 'echo saved >> "$SUBMIT_CHUNK_OUT/f"; exit 0' USR2"""
        node = {
            "command": f"{save}; [ -e {OWN} ] || sleep 600; cat {OWN} > trace",
            "checkpoint": {"signal": "USR2", "before": "57s"},
            "resources": {"time": "1m"},
        }
        attempts = bench.finish(bench.submit({"long": node})).nodes["long"].attempts(0)
        assert ([attempt.reason for attempt in attempts], bench.lines()) == (["checkpointed", None], ["saved"])

    def test_packing_keeps_chunks_apart(self, bench: Bench) -> None:
        nodes = {
            "a": {"command": "echo $SUBMIT_CHUNK; [ $SUBMIT_CHUNK != 1 ]", "chunks": 7, "pack": 4},
            "b": {"command": TRACE, "needs_each": ["a"], "pack": 4},
        }
        run = bench.submit(nodes)
        status = bench.finish(run, "failed")
        assert status.nodes["b"].states == ["succeeded", "blocked", *["succeeded"] * 5]
        assert sorted(bench.lines()) == [f"b.{chunk}" for chunk in (0, 2, 3, 4, 5, 6)]
        assert [run.log("a", chunk) for chunk in range(7)] == [f"{chunk}\n" for chunk in range(7)]
        assert len({task.job for task in status.nodes["a"].tasks}) <= 2

    def test_tasks_share_a_bundle_and_wait_for_jobs_of_their_own(self, bench: Bench) -> None:
        flaky = f"{TRACE}; [ $SUBMIT_CHUNK = 0 -o $SUBMIT_ATTEMPT = 2 ]"
        nodes = {
            "list": {"command": "seq 2 > {{ out }}/items"},
            "fan": {"command": flaky, "chunks": {"from": "{{ nodes.list.out }}/items"}, "retries": 1},
            "alone": {"command": TRACE, "needs": ["fan"], "bundle": False},
            "last": {"command": TRACE, "needs": ["alone"]},
        }
        bench.site = replace(bench.site, profile={**bench.site.profile, "bundle": {"slots": 2}})
        status = bench.finish(bench.submit(nodes, {"defaults": {"cpu": "none", "ram": "none"}}))
        assert (sorted(bench.lines()[:3]), bench.lines()[3:]) == (["fan.0", "fan.1", "fan.1"], ["alone.0", "last.0"])
        shared = {task.job for name in ("list", "fan") for task in status.nodes[name].tasks}
        assert len(shared) == 1
        assert shared == {None} or status.nodes["alone"].task(0).job not in shared

    def test_roles_meet_fail_together_and_restart_together(self, bench: Bench) -> None:
        note = "echo $SUBMIT_ADDRESS; echo $SUBMIT_ROLE.$SUBMIT_RANK/$SUBMIT_RANKS.$SUBMIT_ATTEMPT >> trace"
        together = 'until [ "$(grep -c "[.]$SUBMIT_ATTEMPT$" trace)" = 3 ]; do sleep 0.05; done'
        work = 'test -s "$SUBMIT_MEETING/server.0.address"; [ $SUBMIT_ATTEMPT$SUBMIT_RANK != 11 ] || kill -9 $$'
        roles = {
            "server": {"command": f"{note}; exec sleep 600", "service": True},
            "worker": {"command": f"{note}; {together}; {work}", "count": 2},
        }
        run = bench.submit({"team": {"roles": roles, "retries": 1, "cpu": "none", "ram": "none"}})
        first = bench.finish(run).nodes["team"].attempts(0)[0]
        assert (first.reason, "the role worker.1 on" in str(first.detail)) == ("signal", True)
        assert sorted(bench.lines()) == [f"{m}.{n}" for m in ("server.0/1", "worker.0/2", "worker.1/2") for n in (1, 2)]
        assert [path.read_text() for path in run.role_logs("team").values()] == ["127.0.0.1\n"] * 3

    def test_max_parallel(self, bench: Bench) -> None:
        command = "mkdir alone; sleep 0.3; rmdir alone"
        bench.finish(bench.submit({"a": {"command": command, "chunks": 3, "max_parallel": 1}}))

    def test_start_paused(self, bench: Bench) -> None:
        run = bench.submit({"a": {"command": TRACE}, "b": {"command": TRACE, "needs": ["a"]}}, paused=True)
        bench.finish(bench.submit({"later": {"command": "true"}}))
        assert (run.status().state, bench.lines()) == ("paused", [])
        assert states(run.status()) == {"a": ["paused"], "b": ["paused"]}
        run.resume(warn=lambda _: None)  # It warns that the later run has succeeded.
        bench.finish(run)
        assert bench.lines() == ["a.0", "b.0"]

    def test_pause_lets_running_tasks_finish(self, bench: Bench) -> None:
        run = bench.submit({"a": {"command": after("gate")}, "b": {"command": TRACE, "needs": ["a"]}})
        bench.until(run, lambda status: status.nodes["a"].state == "running")
        run.pause()
        bench.open()
        bench.until(run, lambda status: status.nodes["a"].state == "succeeded")
        bench.finish(bench.submit({"later": {"command": "true"}}))
        assert (run.status().state, bench.lines()) == ("paused", [])
        run.resume(warn=lambda _: None)
        bench.finish(run)

    def test_cancel_and_resume(self, bench: Bench) -> None:
        nodes = {
            "done": {"command": TRACE},
            "busy": {"command": f"setsid sleep 600 & echo $! > pid; {after('gate')}; kill $!", "needs": ["done"]},
            "later": {"command": TRACE, "needs": ["busy"], "chunks": 2},
        }
        run = bench.submit(nodes, {"finally": "cat >> reports; echo >> reports"})
        pid = eventually(lambda: bench.lines("pid"), "the task")[0]
        assert run.cancel().state == "cancelled"
        status = bench.finish(run, "cancelled")
        assert states(status) == {"done": ["succeeded"], "busy": ["cancelled"], "later": ["cancelled"] * 2}
        eventually(lambda: not _is_sleeping(pid), "the task's daemon to end", timeout_s=30)
        bench.open()
        run.resume()
        bench.finish(run)
        assert sorted(bench.lines()) == ["done.0", "later.0", "later.1"]
        reported = [json.loads(line)["state"] for line in bench.lines("reports")]
        assert list(dict.fromkeys(reported)) == ["cancelled", "succeeded"]

    def test_resume_reruns_only_what_failed(self, bench: Bench) -> None:
        nodes = {
            "a": {"command": f"{TRACE}; [ $SUBMIT_CHUNK != 1 -o -e gate ]", "chunks": 3},
            "b": {"command": TRACE, "needs_each": ["a"]},
        }
        run = bench.submit(nodes)
        bench.finish(run, "failed")
        before = bench.lines()
        bench.open()
        run.resume()
        bench.finish(run)
        assert bench.lines()[len(before) :] == ["a.1", "b.1"]

    def test_two_people_retry_skip_and_update_at_once(self, bench: Bench) -> None:
        first_tries = f"1.1) exit 1;; [23].1) echo $$ >> pids; exec sleep 600;; 4.1) {after('gate')};;"
        render = f"echo {{{{ item.frame }}}}.$SUBMIT_ATTEMPT > {OWN}; case $(< {OWN}) in {first_tries} esac"
        nodes = {
            "render": {"chunks": {"frames": "1-4"}, "command": render, "resources": {"slots": 1}},
            "comp": {"chunks": {"each": "render"}, "command": f"cp {{{{ nodes.render.chunk.out }}}}/f {OWN}"},
            "movie": {
                "command": "cat {{ nodes.comp.outs }}/f {{ nodes.render.out }}/*/f; echo {{ memory_mb }}",
                "resources": {"memory": "200M", "slots": 1},
            },
        }
        run = bench.submit(nodes)
        wanted = ["failed", "running", "running", "running"]
        bench.until(run, lambda status: status.nodes["render"].states == wanted and len(bench.lines("pids")) == 2)

        def act(frame: int) -> None:
            own = Run.open(run.id, work=bench.folder / ".submit")
            own.skip("render@3")
            own.retry(f"render@{frame}")
            own.update("movie", memory="300M" if frame == 1 else None, retries=1)

        with ThreadPoolExecutor() as people:
            list(people.map(act, (1, 2)))
        wanted = ["succeeded", "succeeded", "skipped", "running"]
        bench.until(run, lambda status: status.nodes["render"].states == wanted)
        eventually(lambda: not any(map(_is_sleeping, bench.lines("pids"))), "the stuck frames to end")
        bench.open()
        assert states(bench.finish(run))["comp"] == ["succeeded", "succeeded", "skipped", "succeeded"]
        assert run.log("movie").split() == [*["1.2", "2.2", "4.1"] * 2, "300"]
        assert sorted(entry["action"] for entry in run.history()) == ["retry", "retry", "skip", "update", "update"]

    def test_awkward_text(self, bench: Bench) -> None:
        bench.folder = bench.folder / "my 'odd' \"dir\" & (%j) $x #1,é"
        bench.folder.mkdir()
        script = 'printf \'%s\\n\' {{ params.text }} \'{{ chunk.item }}\' "$VALUE" "$PWD" "$SUBMIT_NODE"'
        node = {"command": script, "env": {"VALUE": "{{ params.text }}"}, "chunks": {"items": [AWKWARD]}}
        nodes = {"3d/mesh (1)": node, "3d/mesh (2)": {**node, "needs_each": ["3d/mesh (1)"]}}
        run = bench.submit(nodes, {"params": {"text": AWKWARD}}, label=f"1 {AWKWARD}")
        bench.finish(run)
        for name in nodes:
            assert run.log(name).splitlines() == [AWKWARD] * 3 + [str(bench.folder), name]

    def test_a_run_leaves_alone_the_jobs_of_one_that_is_named_after_it(self, bench: Bench) -> None:
        first = bench.submit({"first": {"command": after("gate")}})
        second = bench.submit({f"after {first.id}": {"command": f"{TRACE}; {after('end')}"}}, label=first.id)
        eventually(bench.lines, "the second run's task")
        bench.open()
        bench.until(first, lambda status: status.is_final, "the first run's end")
        bench.open("end")
        bench.finish(second)
        bench.finish(first)

    def test_tasks_inherit_the_environment_but_it_is_not_stored(
        self, bench: Bench, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setenv("MY_SECRET", "a, 'b' hunter2")
        command = "[[ $MY_SECRET == a,\\ ?b?\\ hunter? && $SUBMIT_ATTEMPT == 2 ]]"
        bench.finish(bench.submit({"a": {"command": command, "retries": 1}}))
        stored = (path for path in (bench.folder / ".submit").rglob("*") if path.is_file())
        assert [path for path in stored if b"hunter2" in path.read_bytes()] == []


def _is_sleeping(pid: str) -> bool:
    try:
        return b"sleep" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False

"""Faults that sites have whatever their scheduler, and the small pipelines that the site tests share."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from submitter.testing import TRACE, after, eventually, states
from tests.helpers import Project

CHAIN = {"a": {"command": TRACE, "chunks": 2}, "b": {"command": TRACE, "needs_each": "a"}}
EACH_ONCE = ["a.0", "a.1", "b.0", "b.1"]
FAILS_ONCE = {"a": {"command": f"{TRACE}; [ $SUBMIT_ATTEMPT = 2 ]", "retries": 1}}


def running_task(bench, run):
    return bench.until(run, lambda status: status.nodes["a"].state == "running").nodes["a"].task(0)


def wait_for_calls(counter, more):
    """Wait for more calls of a command whose wrapper adds a line to the counter file each time."""
    counter.touch()
    wanted = len(counter.read_text()) + more
    eventually(lambda: len(counter.read_text()) >= wanted, f"{more} more {counter.name}")


def wait_until_stopped(bench):
    """Wait until the task, which has written its process id to `pid`, is suspended."""
    stat = Path(f"/proc/{eventually(lambda: bench.lines('pid'))[0]}/stat")
    eventually(lambda: ") T " in stat.read_text(), "the task to stop")


def check_a_partial_resume(bench, chunks):
    nodes = {
        "a": {"command": "[ $((SUBMIT_CHUNK % 2)) = 0 -o -e gate ]; touch {{ out }}/$SUBMIT_CHUNK", "chunks": chunks},
        "b": {"command": f"test -e {{{{ nodes.a.out }}}}/$SUBMIT_CHUNK; {TRACE}", "needs_each": "a"},
    }
    run = bench.submit(nodes)
    assert states(bench.finish(run, "failed"))["b"] == ["succeeded", "blocked"] * (chunks // 2)
    bench.open()
    run.resume()
    bench.finish(run)
    assert sorted(bench.lines()) == [f"b.{chunk}" for chunk in range(chunks)]


class SubmissionFaults:
    """A subclass has the fixture `bench`, and names its scheduler's commands and messages."""

    submit_program: str
    is_work: str
    """A shell condition, in a wrapper of that program, that tells work from a follow-up."""
    no_answer: str

    def on_first_work(self, wrap, script):
        wrap(self.submit_program, f"if {self.is_work} && mkdir $here/once 2> /dev/null; then {script}; fi")

    @pytest.mark.parametrize("queued", ['real "$@"', ":"], ids=["queued", "not queued"])
    def test_unknown_outcome(self, bench, wrap, queued):
        self.on_first_work(wrap, f"{queued} > /dev/null; echo '{self.no_answer}' >&2; exit 1")
        bench.finish(bench.submit(CHAIN))
        assert sorted(bench.lines()) == EACH_ONCE

    @pytest.mark.slow
    def test_a_kill_in_mid_submission_is_recovered_by_the_guard_job(self, bench, wrap):
        self.on_first_work(wrap, 'real "$@" > /dev/null; kill -9 $PPID; exit')
        project = Project(bench.folder)
        project.cli(project.pipeline(CHAIN), "--engine", bench.profile(), code=-signal.SIGKILL)
        bench.finish(project.latest())
        assert sorted(bench.lines()) == EACH_ONCE


class QueryFaults:
    query_program: str
    no_answer: str

    def test_a_failing_query_is_not_a_failed_task(self, bench, wrap):
        failure = f"echo >> $here/failures; echo '{self.no_answer}' >&2; exit 1"
        wrappers = wrap(self.query_program, f"if [ -e $here/down ]; then {failure}; fi")
        run = bench.submit({"a": {"command": f"{after('gate')}; [ $SUBMIT_ATTEMPT = 2 ]", "retries": 1}})
        running_task(bench, run)
        (wrappers / "down").touch()
        status = run.status(fresh=True)
        assert (status.state, "could not be asked" in status.notes[0]) == ("running", True)
        bench.open()
        wait_for_calls(wrappers / "failures", 3)
        (wrappers / "down").unlink()
        bench.finish(run)

    def test_five_viewers_of_1000_tasks_cause_one_query(self, bench, wrap):
        bench.submit({"a": {"command": "true", "chunks": 1000}}, paused=True, engine=bench.profile(poll_s=600))
        # A guard that started while the submission was slow would ask too.
        eventually(lambda: not any(".guard." in line for line in bench.site.queue()), "the guard to leave")
        wrappers, project = wrap(self.query_program, "echo >> $here/queries"), Project(bench.folder)
        with ThreadPoolExecutor(5) as viewers:
            assert set(viewers.map(lambda _: project.json("status")["state"], range(5))) == {"paused"}
        assert (wrappers / "queries").read_text() == "\n"

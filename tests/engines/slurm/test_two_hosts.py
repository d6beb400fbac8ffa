"""Runs whose submitter and workers each cache the shared folder, as two NFS clients do."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from submitter import Run
from submitter.store.grace import NETWORK_GRACE_S
from submitter.store.run_state import RunState
from submitter.testing import TRACE, after, eventually
from tests.clusters.twohosts import TwoHosts
from tests.helpers import SUBMIT, Project, task_states

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

FAILS_ONCE = f"{TRACE}; test $SUBMIT_ATTEMPT -gt 1"
NODES = {
    "list": {"command": f"{FAILS_ONCE}; printf 'x\\ny\\nz\\n' > {{{{ out }}}}/items", "retries": 1},
    "each": {
        "command": f"{FAILS_ONCE} -o $SUBMIT_ITEM != y; echo $SUBMIT_ITEM > {{{{ chunk.out }}}}/item",
        "chunks": {"from": "{{ nodes.list.out }}/items"},
        "retries": 1,
    },
    "join": {"command": f"{TRACE}; cat {{{{ nodes.each.out }}}}/*/item > {{{{ out }}}}/all"},
}
STARTS = ["each.0", "each.1", "each.1", "each.2", "join.0", "list.0", "list.0"]
FAILURES = [("list", 0, "exit"), ("each", 1, "exit")]


class Login:
    """The submitter's host. It has the mount `a` under the path at which the workers have `b`."""

    def __init__(self, hosts, slurm):
        self._hosts, self._slurm = hosts, slurm
        self.server = Project(hosts.store / "project")
        # With no `grace_s`, the run gets the default for a network file system.
        self.server.write("site.json", {"engine": "slurm", "options": {"poll_s": 0.5}})

    @contextmanager
    def start(self, *args):
        argv, pipes = [*self._hosts.on_a, SUBMIT, *args], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(argv, cwd=self._hosts.b / "project", text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def cli(self, *args):
        with self.start(*args) as process:
            return self.output(process)

    def output(self, process):
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, output + errors
        return output

    def submit(self, nodes, *flags):
        self.server.pipeline(nodes)
        self.cli("pipeline.json", "--engine", "site.json", *flags)

    def state(self):
        """The run as the server has it. Reading it there refreshes neither host's cache."""
        return RunState.load(Run.open(self.server.folder)._state.folder)

    def check_success(self, starts=STARTS, failures=FAILURES):
        eventually(lambda: not self._slurm.queue(), "an empty queue", timeout_s=300)
        state = self.state()
        assert state.closed == "succeeded", self.cli("explain")
        assert sorted(self.server.lines()) == starts
        assert failures == [
            (node.planned.name, chunk, attempt.reason)
            for node in state.nodes
            for chunk in range(node.total)
            for number in range(1, node.results[chunk].number)
            for attempt in [node.attempt(chunk, number)]
        ]
        assert [path.read_text() for path in self.server.folder.glob(".submit/results/join-*/out/all")] == ["x\ny\nz\n"]
        status = json.loads(self.cli("status", "--json"))
        assert (status["state"], task_states(status)["each"]) == ("succeeded", ["succeeded"] * 3)


@pytest.fixture
def login(slurm):
    with TwoHosts() as hosts:
        yield Login(hosts, slurm)
        slurm.drain()


def test_retries_and_a_fan_out_with_nobody_watching(login):
    login.submit(NODES)
    login.check_success()


def test_retries_and_a_fan_out_in_bundles_and_jobs(login):
    login.submit({**NODES, "join": {**NODES["join"], "bundle": False}}, "--bundle")
    login.check_success()


def test_retries_and_a_fan_out_while_the_submitter_watches(login):
    login.submit(NODES)
    seen = []
    with login.start("wait") as waiting:
        while waiting.poll() is None:
            seen.append(json.loads(login.cli("status", "--json")))
        login.output(waiting)
    assert {status["state"] for status in seen} - {"queued", "running", "succeeded"} == set()
    assert [note for status in seen for note in status["notes"]] == []
    login.check_success()


def test_workers_keep_their_own_grace_period_when_the_submitter_is_the_file_server(slurm):
    with TwoHosts() as hosts:
        login = Login(hosts, slurm)
        hosts.on_a[1] = "on_server"
        login.submit(NODES)
        login.check_success()
        assert min(journal.header["stops_within_s"] for journal in login.state().journals.values()) > NETWORK_GRACE_S


def test_cancel_and_resume(login):
    join = f"{NODES['join']['command']}; [ $SUBMIT_ATTEMPT -gt 1 ] || {{ {after('gate')}; }}"
    login.submit({**NODES, "join": {"command": join}})
    eventually(lambda: "join.0" in login.server.lines(), "the last task")
    login.cli("cancel")
    assert login.state().closed == "cancelled"
    login.cli("resume")
    login.check_success(sorted([*STARTS, "join.0"]), [*FAILURES, ("join", 0, "interrupted")])


def test_a_follow_up_sees_a_resume_that_its_host_has_not_heard_of(slurm):
    with TwoHosts(CACHE_S=3600) as hosts:
        login = Login(hosts, slurm)
        login.submit({"a": {"command": f"{TRACE}; test $SUBMIT_ATTEMPT -gt 3", "retries": 1}})
        slurm.wait_until_empty()
        assert login.state().closed == "failed"
        # The workers' host now remembers that the ledger ends here.
        assert Run.open(hosts.b / "project").status().state == "failed"
        login.cli("resume")
        slurm.wait_until_empty()
        assert (login.state().closed, login.server.lines()) == ("succeeded", ["a.0"] * 4)


def test_a_result_that_the_submitter_once_found_missing_is_made_only_once_more(slurm):
    with TwoHosts(CACHE_S=3600) as hosts:
        login = Login(hosts, slurm)
        nodes = {"a": {"command": f"{TRACE}; echo text > {{{{ chunk.out }}}}/file", "chunks": 2}}
        login.submit(nodes)
        slurm.wait_until_empty()
        [result] = hosts.b.glob("project/.submit/results/a-*/out/1/file")
        result.unlink()
        for _ in range(2):
            login.submit(nodes)
            slurm.wait_until_empty()
        assert (login.state().closed, sorted(login.server.lines())) == ("succeeded", ["a.0", "a.1", "a.1"])

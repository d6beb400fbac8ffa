import os
import subprocess
import sys

import pytest

from submitter import InputError, Pipeline
from submitter.runner.gpus import DEVICE_VARIABLES
from submitter.testing import Bench, after, eventually
from tests.helpers import processes_in

SERVER = """import os, socket
from submitter.stage import Meeting
meeting = Meeting(os.environ["SUBMIT_MEETING"])
listener = socket.create_server((meeting.address, 0))
meeting.publish("server", listener.getsockname())
while True:
    listener.accept()[0].sendall(os.environ["SUBMIT_HOST"].encode())
"""
CLIENT = """import os, socket
from submitter.stage import Meeting
meeting = Meeting(os.environ["SUBMIT_MEETING"])
assert os.stat(meeting.folder).st_mode & 0o77 == 0 and len(meeting.secret) == 64
assert socket.create_connection(tuple(meeting.lookup("server"))).recv(99).decode() == meeting.host_of("server", 0)
print(os.environ["SUBMIT_HOST"], os.environ["SUBMIT_SLOTS"], os.environ["SUBMIT_GPUS"])
"""
TALKING = {
    "server": {"command": [sys.executable, "-c", SERVER], "service": True},
    "client": {"command": [sys.executable, "-c", CLIENT], "count": 3, "cpu": "intensive"},
}


def test_roles_share_cores_here_and_leave_nothing(project):
    project.pipeline({"team": {"roles": TALKING}})
    assert project.json("plan", "pipeline.json")["nodes"][0]["slots"] == [7, 7]
    assert project.cli("pipeline.json", "--dry-run").stdout.count("# client x 3") == 1
    project.run("--slots", 2)
    assert project.cli("logs", "team", "--role", "client.2").stdout.split()[1:] == ["2", "0"]
    assert (processes_in(project.folder), list(project.folder.rglob("secret"))) == ([], [])


def test_a_failed_service_is_named_with_the_end_of_its_log(project):
    roles = {"db": {"command": "echo no disk; exit 5", "service": True}, "app": {"command": "setsid sleep 600"}}
    project.pipeline({"team": {"roles": roles}})
    error = project.cli("pipeline.json", code=1).stderr
    assert ("the role db.0 on" in error, "exited with code 5" in error, "| no disk" in error) == (True, True, True)
    assert processes_in(project.folder) == []


def test_each_rank_gets_its_own_gpus(project):
    roles = {"gpu": {"command": "echo $CUDA_VISIBLE_DEVICES", "gpu": "normal", "count": "{{ params.n }}"}}
    project.pipeline({"team": {"roles": {**roles, "cpu": {"command": "echo $CUDA_VISIBLE_DEVICES"}}}}, params={"n": 2})
    project.run("--engine", project.write("site.json", {"engine": "local", "options": {"gpus": [4, 5]}}))
    assert [path.read_text() for path in project.latest().role_logs("team").values()] == ["4\n", "5\n", "\n"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"roles": {"a": {"command": "x", "service": True}}}, "every role is a service"),
        ({"roles": {"a": {"comand": "x"}}}, "Did you mean 'command'?"),
        ({"roles": {"a/b": {"command": "x"}}}, "cannot name a role"),
        ({"roles": {"a": {"command": "x"}}, "command": "x"}, "more than one kind"),
        ({"roles": {"a": {"command": "x", "count": 2, "resources": {"memory": "9T"}}}}, "this machine has"),
        ({"command": "x", "resources": {"hosts": 2}}, "only a node with roles"),
    ],
)
def test_bad_roles(project, node, message):
    with pytest.raises(InputError) as caught:
        Pipeline.load(project.pipeline({"team": node})).submit()
    assert message in str(caught.value)


def test_an_address_is_found_by_its_route_whatever_the_interface_is_called():
    script = """ip link add zz type veth peer name aa; ip link set zz up; ip link set aa up
        ip addr add 10.7.0.1/24 dev aa; ip addr add 10.8.0.1/24 dev zz
        "$0" -c 'from submitter.runner.meeting import *; print(address_towards(["10.7.0.1", "10.8.0.2"]))'"""
    if os.geteuid():
        pytest.skip("a network namespace needs root")
    assert subprocess.check_output(["unshare", "--net", "sh", "-ec", script, sys.executable], text=True) == "10.8.0.1\n"


@pytest.mark.cluster
class TestOnSlurm:
    @pytest.fixture
    def bench(self, slurm, project):
        return Bench(slurm.site(), project.folder)

    @pytest.mark.parametrize("how", [{"resources": {"hosts": 2}}, {"count": 10}], ids=["asked for", "too many for one"])
    def test_one_allocation_spans_hosts(self, bench, slurm, how):
        roles = {**TALKING, "client": {**TALKING["client"], "count": how.get("count", 3)}}
        run = bench.submit({"team": {"roles": roles, "resources": how.get("resources")}})
        bench.finish(run)
        logs = [path.read_text().split() for name, path in run.role_logs("team").items() if name != "server.0"]
        assert (len({log[0] for log in logs}), {log[1] for log in logs}) == (2, {"2"})
        assert sum(".team." in name for name in slurm.history(run)) == 1

    @pytest.mark.parametrize("victim", ["a.0", "b.0"])
    def test_killing_a_role_on_either_host_ends_all(self, bench, victim):
        role = {"command": f"echo $$ > $SUBMIT_ROLE.$SUBMIT_RANK; setsid sleep 600 & {after('gate')}"}
        run = bench.submit({"team": {"roles": {"a": role, "b": role}, "resources": {"hosts": 2}}})
        eventually(lambda: bench.lines("a.0") and bench.lines("b.0"))
        os.kill(int(bench.lines(victim)[0]), 9)
        assert f"the role {victim} on" in bench.finish(run, "failed").nodes["team"].task(0).detail
        assert processes_in(bench.folder) == []

    def test_a_python_setup_reaches_the_roles_and_spares_their_agents(self, slurm, project):
        project.write("modules/json.py", "raise SystemExit(9)")
        bench = Bench(slurm.site(setup=["export PYTHONHOME=/nowhere PYTHONPATH=modules"]), project.folder)
        role = {"command": "echo $PYTHONHOME $PYTHONPATH"}
        run = bench.submit({"team": {"roles": {"a": role, "b": role}, "resources": {"hosts": 2}}})
        status = bench.until(run, lambda status: status.nodes["team"].task(0).ended, "the task's end")
        assert status.nodes["team"].task(0).state == "succeeded", run.log("team")
        assert [path.read_text() for path in run.role_logs("team").values()] == ["/nowhere modules\n"] * 2

    @pytest.mark.parametrize(
        ("unset", "expected"),
        [
            ("CUDA_VISIBLE_DEVICES GPU_DEVICE_ORDINAL", ["1 0", "1 1"]),
            (" ".join(DEVICE_VARIABLES), ["1 unset", "1 unset"]),
        ],
        ids=["named for AMD", "not named"],
    )
    def test_roles_get_gpus_that_cuda_visible_devices_does_not_name(self, slurm, project, unset, expected):
        bench = Bench(slurm.site(setup=[f"unset {unset}"]), project.folder)
        role = {"command": "echo $SUBMIT_GPUS ${ROCR_VISIBLE_DEVICES-unset}", "gpu": "normal", "count": 2}
        run = bench.submit({"team": {"roles": {"a": role}}})
        bench.finish(run)
        assert [path.read_text().strip() for path in run.role_logs("team").values()] == expected
        assert ("its roles share them" in run.log("team")) == (expected[0] == expected[1])

    def test_roles_that_can_never_fit_are_refused(self, bench, slurm):
        with pytest.raises(InputError, match="4 processes fit on no set of hosts"):
            bench.submit({"team": {"roles": {"a": {"command": "true", "gpu": "normal", "count": 4}}}})
        assert slurm.queue() == []

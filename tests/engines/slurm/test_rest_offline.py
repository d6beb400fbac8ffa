"""What needs no server: options, dry runs, and the shapes of the API versions that the test cluster lacks."""

import json

import pytest

from submitter.engine import Host, QueueFull, QueueFullOrRefused, SchedulerError, SchedulerUnreachable, Seen, Target
from submitter_plugins.engines.slurm import rest_replies
from submitter_plugins.engines.slurm.directives import parse_directives
from submitter_plugins.engines.slurm.rest import SlurmRestEngine
from submitter_plugins.engines.slurm.rest_client import RestReply
from submitter_plugins.engines.slurm.rest_control import JobControl
from submitter_plugins.engines.slurm.rest_fields import to_fields
from submitter_plugins.engines.slurm.rest_versions import Api
from submitter_plugins.engines.slurm.tokens import read_token

URL = "https://127.0.0.1:1"
UNSET = {"set": False, "infinite": False, "number": 0}
INFINITE = {"set": False, "infinite": True, "number": 0}


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv("SLURM_JWT", raising=False)


def given(number):
    return {"set": True, "infinite": False, "number": number}


def job(**fields):
    return {
        "job_id": 12,
        "array_job_id": given(12),
        "array_task_id": UNSET,
        "array_task_string": "",
        "name": "label.a.run.3",
        "comment": "dag-submitter:run=run.3:elements=40",
        "job_state": ["PENDING"],
        "state_reason": "None",
        "cpus": given(2),
        "nodes": "",
        "time_limit": INFINITE,
        "user_id": 1000,
        "user_name": "ada",
        **fields,
    }


def queue(*jobs):
    return rest_replies.parse_queue({"jobs": list(jobs)}, "run", 1000, "ada")


def dry_run(project, options, /, code=0, **node):
    project.pipeline({"a": {"command": "true", **node}, "b": {"command": "true", "needs": ["a"]}})
    project.write("site.json", {"engine": "slurm-rest", "options": options})
    return project.cli("pipeline.json", "--engine", "site.json", "--dry-run", code=code)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Set `url`"),
        ({"url": "127.0.0.1:1"}, "Give an http or https address"),
        ({"url": "https://ada:hunter2@127.0.0.1:1"}, "cannot hold a user, password or query"),
        ({"url": f"{URL}/slurm/v0.0.40"}, "set `api_version`"),
        ({"url": URL, "token_file": "hunter2"}, "starts with / or ~"),
        ({"url": URL, "api_version": "v0.0.35"}, "v0.0.36 or later"),
        ({"url": URL, "cluster": "other"}, "serves one cluster"),
        ({"url": URL, "directives": ["--switches=1"]}, "--switches has no translation"),
        ({"url": URL, "directives": ["--time=soon"]}, "--time cannot be 'soon'"),
        ({"url": URL, "directives": ["--qos"]}, "--qos needs a value"),
        ({"url": URL, "directives": ["--comment=x"]}, "--comment is set by dag-submitter"),
        ({"url": URL, "job_fields": {"environment": []}}, "'environment' is set by dag-submitter"),
    ],
)
def test_bad_options_are_refused(project, options, message):
    output = dry_run(project, options, code=2).stderr
    assert message in output
    assert "hunter2" not in output


def test_a_nodes_job_fields_are_refused_where_a_retry_would_lose_them(project):
    output = dry_run(project, {"url": URL}, code=2, options={"job_fields": {"extra": "x"}}).stderr
    assert "nodes.a" in output
    assert "worker_commands: false" in output


def test_a_dry_run_needs_no_server_and_shows_no_environment(project, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "hunter2")
    options = {"url": URL, "api_version": "v0.0.42", "job_fields": {"extra": "x"}}
    shown = dry_run(project, options, chunks=3, resources={"gpus": 1, "memory": "2G", "slots": 1}).stdout
    assert "hunter2" not in shown
    assert shown.count(f"POST {URL}/slurm/v0.0.42/job/submit") == shown.count("#!/bin/bash") == 3
    first, second, _ = (json.JSONDecoder().raw_decode(part)[0]["job"] for part in shown.split("request body\n")[1:])
    expected = {"array": "0-2", "tres_per_node": "gres/gpu:1", "memory_per_node": 2048, "extra": "x"}
    assert first.items() >= expected.items()
    assert (second["dependency"], second["flags"]) == ("afterok:JOB2", ["KILL_INVALID_DEPENDENCY"])
    assert not (project.folder / ".submit").exists()


def test_jobs_are_held_only_where_they_can_be_released():
    versions = (None, "v0.0.38", "v0.0.39")
    holds = [SlurmRestEngine({"url": URL, "api_version": version}).capabilities.holds for version in versions]
    assert holds == [False, False, True]


def test_token_files(tmp_path):
    path = tmp_path / "token"

    def error_message(name=str(path)):
        with pytest.raises(SchedulerError) as error:
            read_token(name)
        assert "hunter2" not in str(error.value)
        return str(error.value)

    assert "Set SLURM_JWT, or `token_file`" in error_message(None)
    assert "No such file" in error_message()
    path.write_text("hunter2\nand more")
    path.chmod(0o644)
    assert "chmod 600" in error_message()
    path.chmod(0o600)
    assert "does not hold a JSON web token" in error_message()
    path.write_text("SLURM_JWT=e30.eyJzdW4iOiJhZGEifQ.hunter2\n")
    token = read_token(str(path))
    assert (token.user, "hunter2" in repr(token)) == ("ada", False)


@pytest.mark.parametrize(
    ("directive", "old", "new"),
    [
        ("-t 90", {"time_limit": 90}, None),
        ("--time=0:30", {"time_limit": 1}, None),
        ("--time 1:00:01", {"time_limit": 61}, None),
        ("-t2-1", {"time_limit": 2940}, None),
        ("#SBATCH --time=1-0:30 # why", {"time_limit": 1470}, None),
        ("--mem=2g --tmp=1025K", {"memory_per_node": 2048, "temporary_disk_per_node": 2}, None),
        ('-C "a&(b|c)"', {"constraints": "a&(b|c)"}, None),
        ("-x n[1,3],m", {"exclude_nodes": "n[1,3],m"}, {"excluded_nodes": ["n[1,3]", "m"]}),
        ("--gpus=a100:2", {"gpus": "a100:2"}, {"tres_per_job": "gres/gpu:a100:2"}),
        (
            "--gres=nic:1 --gpus-per-node=2",
            {"gres": "nic:1", "gpus_per_node": "2"},
            {"tres_per_node": "gres/nic:1,gres/gpu:2"},
        ),
        ("--exclusive", {"exclusive": "exclusive"}, {"shared": ["none"]}),
        ("--no-requeue", {"no_requeue": True}, {"requeue": False}),
        ("--mail-type=end,TIME_LIMIT_80", {"mail_type": "end,TIME_LIMIT_80"}, {"mail_type": ["END", "TIME=80%"]}),
    ],
)
def test_directives_become_fields(directive, old, new):
    flags = parse_directives([directive])
    assert (to_fields(flags, Api.assumed(38)), to_fields(flags, Api.assumed(42))) == (old, new or old)


def test_what_only_slurm_23_02_wants(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1000.5)
    fields = to_fields({"begin": "now+15", "gres": "gpu:1"}, Api(39, (23, 2)))
    assert fields == {"begin_time": 1015, "tres_per_node": "gres:gpu:1"}


def test_jobs_in_the_newer_shapes():
    running = job(job_id=13, array_task_id=given(0), job_state="RUNNING", nodes="n1", time_limit=given(2))
    assert queue(running) == [Seen(3, "12", [0], "running", None, "Slurm says RUNNING", 2, "n1", 120)]
    follow_up = job(job_id=20, array_job_id=given(0), state_reason="Dependency")
    assert queue(follow_up) == [Seen(3, "20", [0], "waiting", None, "Slurm says PENDING (Dependency)", 2, name="20")]
    assert queue(job(user_id=7, user_name="bob"), job(name="other.3", comment="")) == []


@pytest.mark.parametrize(
    ("state", "phase"),
    [
        (["CANCELLED", "COMPLETING"], "running"),
        (["PENDING", "REQUEUED"], "waiting"),
        (["OUT_OF_MEMORY"], "ended"),
        (["SOMETHING_NEW"], "running"),
    ],
)
def test_states_with_flags(state, phase):
    assert queue(job(job_state=state))[0].phase == phase


def test_a_hold_is_detected_by_the_priority():
    jobs = job(priority=given(0), state_reason="Dependency"), job(priority=2, state_reason="JobHeldUser")
    assert [row.phase for row in queue(*jobs)] == ["held", "waiting"]


@pytest.mark.parametrize(
    ("text", "elements"),
    [("1-3,7%2", [1, 2, 3, 7]), ("1-9:4", [1, 5, 9]), ("1,33-35,3...%2", [1, 33, 34, 35, 36, 37, 39])],
)
def test_lists_of_elements(text, elements):
    assert queue(job(array_task_string=text), job(job_id=13, array_task_id=given(38)))[0].elements == elements


def test_hosts_and_limits_in_the_newer_shapes():
    node = {"name": "g1", "cpus": 8, "alloc_cpus": 3, "real_memory": 900, "gres": "gpu:a100:2(S:0)"}
    node |= {"features": ["x", "y"], "state": ["MIXED"], "partitions": ["short", "long"]}
    nodes = {"nodes": [node, node | {"name": "g2", "state": ["IDLE", "DRAIN"], "partitions": ["long"]}]}
    short = {"name": "short", "nodes": {"configured": "g1"}, "maximums": {"time": given(60)}}
    long = {"name": "long", "nodes": {"configured": "g[1-2]"}, "maximums": {"time": INFINITE}}
    assert rest_replies.parse_hosts(nodes, {"partitions": [short | {"flags": ["DEFAULT"]}, long]}) == [
        Host("g1", 8, 900, 2, ("x", "y"), "short", True, 3600, 5),
        Host("g1", 8, 900, 2, ("x", "y"), "long", False, None, 5),
        Host("g2", 8, 900, 2, ("x", "y"), "long", False, None, 0, is_up=False),
    ]
    assert all(host.in_default_queue for host in rest_replies.parse_hosts(nodes, {"partitions": [short, long]}))
    config = {"slurm_conf": {"MaxArraySize": 4001, "MaxJobCount": 50000, "ClusterName": "x"}}
    assert rest_replies.parse_limits(config) == {"MaxArraySize": "4001", "MaxJobCount": "50000"}
    assert list(rest_replies.expand_hosts("r[1-2]n[09-10],x")) == ["r1n09", "r1n10", "r2n09", "r2n10", "x"]


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (500, "Invalid account or account/partition combination specified", SchedulerError),
        (
            500,
            "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)",
            QueueFullOrRefused,
        ),
        (500, "Resource temporarily unavailable", QueueFull),
        (500, "Socket timed out on send/recv operation", SchedulerUnreachable),
        (502, "Anything", SchedulerUnreachable),
    ],
)
def test_refusals(status, error, kind):
    body = {"job_id": 0, "errors": [{"description": "Batch job submission failed", "error": error}]}
    assert rest_replies.accepted_id(body) is None
    assert type(RestReply("POST", status, body, rest_replies.parse_errors(body)).to_error()) is kind


class RecordingClient:
    def __init__(self, **body):
        self.body, self.changes = {"errors": [], **body}, []

    def call(self, method, _, path, body=None):
        if method != "GET":
            self.changes.append((method, path, body))
        return RestReply(path, 200, self.body, rest_replies.parse_errors(self.body))


def test_a_record_is_changed_only_if_all_of_its_elements_are_meant():
    client = RecordingClient(jobs=[job(job_id=13, array_task_id=given(0)), job(array_task_string="1-3")])
    control = JobControl(client, Api(40, (23, 11)))
    control.cancel([Target("12", [0, 1])])
    control.cancel([Target("12", [1, 2, 3])])
    control.cancel([Target("12", [0, 1, 2, 3])])
    control.hold([Target("12")])
    assert client.changes == [
        ("DELETE", "job/13", None),
        ("DELETE", "job/12", None),
        ("POST", "job/13", {"hold": True}),
        ("POST", "job/12", {"hold": True}),
    ]


def test_a_bulk_cancel_always_names_its_jobs():
    client = RecordingClient(status=[{"error": {"code": 2021, "string": "Job/step already completing or completed"}}])
    control = JobControl(client, Api(40, (24, 5)))
    control.cancel([])
    control.cancel([Target("14"), Target("12", [0, 2])])
    assert client.changes == [("DELETE", "jobs/", {"jobs": ["14", "12_0", "12_2"], "signal": "SIGKILL"})]
    client.body["status"] = [{"error": {"code": 2002, "string": "Access/permission denied"}}]
    with pytest.raises(SchedulerError, match="permission denied"):
        control.cancel([Target("14")])

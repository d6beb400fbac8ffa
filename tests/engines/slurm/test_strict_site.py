"""A site with accounts, QOS limits, several partitions and a submit filter, tried by an ordinary user."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from submitter.engine import Resources, Target
from submitter.testing import TRACE, after, eventually
from submitter_plugins.engines.slurm.rest import SlurmRestEngine
from tests.clusters.site import COLLEAGUE, USER, Site
from tests.helpers import task_states

pytestmark = pytest.mark.cluster
both_engines = pytest.mark.parametrize("engine", ["slurm", "slurm-rest"])

FLAKY = {"command": "[ $SUBMIT_ATTEMPT = 2 ]", "retries": 1}
SHOW_SLOTS = "echo {{ slots }} $SLURM_CPUS_ON_NODE"
BY_HAND = {"engine": "slurm", "default_time": "5m", "options": {"account": "film", "grace_s": 1}}


def use(project, profile=BY_HAND, **options):
    project.write("by-hand.json", {**profile, "options": {**profile["options"], **options}})
    project.env["SUBMIT_ENGINE"] = "by-hand.json"
    return project


def follow_ups(history):
    return {*history.get("guard", ()), *history.get("follow-up", ())}


def is_running(status):
    return status["nodes"]["a"]["state"] == "running"


@both_engines
def test_the_unedited_profile_runs_a_fan_out_a_retry_a_gpu_node_and_a_long_node(at_site, engine):
    at_site.init(engine).pipeline(
        {
            "list": {"command": "seq 3 > {{ out }}/items"},
            "fan": {**FLAKY, "chunks": {"from": "{{ nodes.list.out }}/items"}},
            "gpu": {"command": "echo $CUDA_VISIBLE_DEVICES", "gpu": "normal", "needs": "fan"},
            "long": {"command": "true", "resources": {"time": "2h"}},
            "large": {"command": "true", "resources": {"memory": "40G"}},
        }
    )
    planned = {
        node["name"]: (node["queue"], node["job_time_s"]) for node in at_site.json("plan", "pipeline.json")["nodes"]
    }
    assert planned == {
        "list": ("short", 600),
        "fan": ("short", 600),
        "gpu": ("gpu", 14400),
        "long": ("long", 7200),
        "large": ("whole", 14400),
    }
    assert "10m a job  queue short" in at_site.cli("plan", "pipeline.json").stdout
    at_site.run()
    history = at_site.site.history(at_site.finish()["run"], "%P %l")
    assert {name: {row[0] for row in history[name]} for name in planned} == {n: {q} for n, (q, _) in planned.items()}
    assert follow_ups(history) == {("short", "10:00")}
    assert at_site.cli("logs", "gpu").stdout.strip() in ("0", "1")


@both_engines
def test_the_profile_takes_the_default_account_and_lists_the_others(at_site, engine):
    text = (at_site.init(engine).folder / "profile.yaml").read_text()
    profile = yaml.safe_load(text)
    assert "account: film    # or closed (refuses a small job)" in text
    assert "debug (time 5m, slots 2, 4 queued jobs)" in text
    assert (list(profile["queues"]), profile["options"]["max_queued"]) == (["short", "long", "whole", "gpu"], 20)
    assert {check["result"] for check in at_site.json("doctor")["checks"]} == {"ok"}


@both_engines
def test_qos_debug(at_site, engine):
    nodes = {"a": {**FLAKY, "chunks": 3}, "b": {"command": SHOW_SLOTS, "cpu": "intensive", "needs": "a"}}
    at_site.init(engine).pipeline(nodes, defaults={"options": {"qos": "debug"}})
    at_site.run()
    history = at_site.site.history(at_site.finish()["run"], "%q %l")
    assert {*history["a"], *history["b"]} == {("debug", "5:00")}
    assert at_site.cli("logs", "b").stdout == "2 2\n"


def test_a_range_is_not_refused_for_a_limit_that_the_profile_does_not_know(at_site):
    use(at_site, qos="debug").pipeline({"a": {"command": SHOW_SLOTS, "cpu": "intensive"}})
    at_site.run()
    at_site.finish()
    assert at_site.cli("logs", "a").stdout == "2 2\n"


@both_engines
@pytest.mark.parametrize(("queue", "gpu", "grant"), [("gpu", "normal", "1 1"), ("whole", "none", "16 16")])
def test_follow_ups_keep_out_of_gpu_only_and_whole_node_partitions(at_site, engine, queue, gpu, grant):
    profile = yaml.safe_load((at_site.init(engine).folder / "profile.yaml").read_text())
    node = {**FLAKY, "command": f"{SHOW_SLOTS}; {FLAKY['command']}", "gpu": gpu, "cpu": "none", "ram": "none"}
    # Without the list of queues, the follow-up has only the scheduler's own facts to go by.
    use(at_site, {**profile, "queues": None, "default_time": "5m"}, queue=queue).pipeline({"a": node})
    at_site.run()
    history = at_site.site.history(at_site.finish()["run"], "%P %C")
    assert ({row[0] for row in history["a"]}, follow_ups(history)) == ({queue}, {("short", "1")})
    assert at_site.cli("logs", "a").stdout == f"{grant}\n"


def test_nodes_on_the_gpu_only_and_whole_node_partitions_with_the_unedited_profile(at_site):
    gpu = {**FLAKY, "gpu": "normal", "resources": {"queue": "gpu"}}
    at_site.init().pipeline({"gpu": gpu, "whole": {**FLAKY, "resources": {"queue": "whole"}}})
    at_site.run()
    assert [node["tasks"][0]["host"] for node in at_site.finish()["nodes"].values()] == ["gpu01", "big01"]


@pytest.mark.parametrize(("engine", "cap_is_known"), [("slurm", True), ("slurm", False), ("slurm-rest", False)])
def test_more_tasks_than_the_qos_lets_a_user_submit(at_site, engine, cap_is_known):
    profile = yaml.safe_load((at_site.init(engine).folder / "profile.yaml").read_text())
    if not cap_is_known:
        use(at_site, profile, max_queued=None)
    at_site.pipeline({"a": {"command": TRACE, "chunks": 26}, "b": {"command": TRACE, "needs": "a"}})
    at_site.run()
    at_site.finish()
    assert sorted(at_site.lines()) == sorted(["b.0", *(f"a.{chunk}" for chunk in range(26))])


def test_a_retry_with_more_time_moves_to_a_queue_that_allows_it(at_site):
    queues = {"short": {"time": "1s"}, "long": {"time": "1h"}}
    node = {"command": "[ $SUBMIT_ATTEMPT = 2 ] || sleep 600", "retries": 1, "resources": {"time": "1s"}}
    use(at_site, {**BY_HAND, "queues": queues}, follow_up={"time": "5m"}).pipeline({"a": node})
    at_site.run()
    assert sorted(at_site.site.history(at_site.finish()["run"], "%P")["a"]) == [("long",), ("short",)]


def test_a_node_too_long_for_the_default_partition_is_told_which_fits(at_site):
    use(at_site).pipeline({"a": {"command": "true", "resources": {"time": "2h"}}})
    assert "put `queue: long` in its `resources`" in at_site.cli("pipeline.json", code=2).stderr
    assert not list(at_site.folder.glob(".submit*"))


def test_a_job_over_a_limit_that_is_not_enforced_at_submission_says_that_it_can_never_start(at_site):
    at_site.site.run("sacctmgr", "-i", "add", "qos", "soft", "MaxWall=5")
    at_site.site.run("sacctmgr", "-i", "modify", "user", USER, "set", "qos+=soft")
    try:
        use(at_site).pipeline({"a": {"command": "true", "resources": {"time": "8m"}, "options": {"qos": "soft"}}})
        eventually(
            lambda: not at_site.execute("sbatch", "--test-only", "-Afilm", "-t1", "-qsoft", "--wrap=:").returncode
        )
        at_site.run()
        [note] = at_site.until(lambda status: status["notes"])["notes"]
        assert note.startswith("The job for a can never start: Slurm says PENDING (QOSMaxWallDurationPerJobLimit)")
        assert "lower its `time`" in note
        assert "a[0] cannot start as it is" in at_site.cli("explain", "a").stdout
        assert note in at_site.cli("wait", "--timeout", "0", code=124).stderr
    finally:
        at_site.site.drain()
        at_site.site.run("sacctmgr", "-i", "modify", "user", USER, "set", "qos-=soft")


@pytest.mark.parametrize("when", ["at once", "later"])
def test_slurmrestd_does_not_pass_a_broken_rule_off_as_a_full_queue(at_site, when):
    profile = yaml.safe_load((at_site.init("slurm-rest").folder / "profile.yaml").read_text())
    token = at_site.write("token", at_site.env["SLURM_JWT"])
    os.chown(token, at_site.user.pw_uid, -1)
    token.chmod(0o600)
    use(at_site, profile, worker_commands=False, token_file=str(token))
    chunks = 3 if when == "at once" else {"from": "{{ nodes.list.out }}/items"}
    no_gpu = {"command": "true", "chunks": chunks, "resources": {"queue": "gpu"}}
    at_site.pipeline({"list": {"command": "seq 3 > {{ out }}/items"}, "a": no_gpu})
    if when == "at once":
        assert "refused the node 'a'" in at_site.cli("pipeline.json", code=3).stderr
        return
    at_site.run()
    tasks = at_site.finish("failed")["nodes"]["a"]["tasks"]
    assert {(task["reason"], "violates accounting/QOS policy" in task["detail"]) for task in tasks} == {
        ("refused", True)
    }


def test_a_colleague_who_cannot_see_the_jobs_is_told_so_and_changes_nothing(at_site):
    use(at_site).pipeline({"a": {"command": f"{TRACE}; {after('gate')}; [ -e fixed ]"}})
    at_site.run()
    at_site.until(is_running)
    colleague, ledger = use(at_site.as_colleague()), at_site.folder / ".submit/runs/1/ledger"
    entries = sorted(ledger.iterdir())
    status = colleague.json("status")
    assert (status["state"], is_running(status), "PrivateData=jobs" in status["notes"][0]) == ("running", True, True)
    for verb in ("resume", "cancel", "pause"):
        assert f"{USER} on site can act on the run" in colleague.cli(verb, code=3).stderr
    assert "is running" in colleague.cli("pipeline.json", "--force", code=2).stderr
    assert (sorted(ledger.iterdir()), at_site.json("status")["notes"]) == (entries, [])
    # Once the run has ended, there is nothing left to see.
    at_site.write("gate", "")
    at_site.finish("failed")
    at_site.write("fixed", "")
    colleague.cli("resume")
    colleague.finish()
    assert at_site.lines() == ["a.0", "a.0"]
    assert sorted(at_site.site.history(status["run"], "%u")["a"]) == [(USER,), (COLLEAGUE,)]


def test_a_folder_that_belongs_to_someone_else_as_under_all_squash(at_site):
    use(at_site).pipeline({"a": {"command": f"{TRACE}; {after('gate')}", "retries": 3}})
    at_site.run()
    at_site.until(is_running)
    os.chown(at_site.folder / ".submit/runs/1", 65534, 65534)
    for _ in range(2):
        assert is_running(at_site.json("resume"))
    at_site.cli("cancel")
    assert (at_site.site.queue(), at_site.lines()) == ([], ["a.0"])


@pytest.fixture(scope="module")
def site_that_hides_hosts():
    with Site(PRIVATE_DATA="nodes") as site:
        yield site


@both_engines
def test_hosts_that_cannot_be_listed(site_that_hides_hosts, engine):
    project = site_that_hides_hosts.project().init(engine)
    nodes = {"a": {**FLAKY, "resources": {"exclude_hosts": ["cn01", "big*"]}}}
    nodes |= {"long": {"command": "true", "resources": {"time": "2h"}}, "gpu": {"command": "true", "gpu": "normal"}}
    project.pipeline(nodes)
    assert "host patterns and min_host_memory may be ignored: a" in project.cli("pipeline.json").stderr
    assert [node["tasks"][0]["host"] for node in project.finish()["nodes"].values()] == ["cn02", "cn02", "gpu01"]


def test_a_colleague_who_can_see_the_jobs_starts_no_second_copy(site_that_hides_hosts):
    project = use(site_that_hides_hosts.project())
    project.pipeline({"a": {"command": f"{TRACE}; {after('gate')}", "retries": 3}})
    project.run()
    project.until(is_running)
    colleague = use(project.as_colleague())
    assert is_running(colleague.json("resume"))
    assert f"These jobs belong to {USER}, who can cancel them" in colleague.cli("cancel", code=3).stderr
    project.cli("cancel")
    assert (task_states(project.finish("cancelled")), project.lines()) == ({"a": ["cancelled"]}, ["a.0"])


def paste(profile, lines):
    """Do as the doctor says, in the file's text."""
    text = profile.read_text().splitlines()
    for entry in lines:
        keys = list(filter(None, entry["under"].split(".")))
        position = -1
        for depth, key in enumerate(keys):
            position = next(i for i, line in enumerate(text) if i > position and line == f"{'  ' * depth}{key}:")
        line = "  " * len(keys) + entry["line"]
        text = [old for old in text if not old.startswith(line.partition(":")[0] + ":")]
        text.insert(position + 1, line)
    profile.write_text("\n".join(text) + "\n")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", ["account: film", "default_time: 10m", "queues: {short"]),
        ("default_time: 1h\noptions:\n  account: closed\n", ["account: film", "default_time: 10m"]),
        ("default_time: 5m\noptions:\n  account: film\n  reservation: gone\n", ["reservation: null"]),
        (
            "default_time: 5m\noptions:\n  account: film\n  follow_up:\n    queue: gpu\n",
            ["`options.follow_up` in the profile, put:\n  queue: short"],
        ),
        ("default_time: 5m\noptions:\n  account: film\n  queue: short\n", ["gpu: {normal: {gpus: 1, queue: gpu}}"]),
        (
            "default_time: 5m\nlevels:\n  ram:\n    extreme: {memory: 1T}\n  gpu:\n    normal: {gpus: 1, queue: gpu}\n"
            "options:\n  account: film\n",
            ["extreme: {slots: [2, 4], memory: 16G}"],
        ),
        (
            "default_time: 5m\nqueues:\n  short: {time: 10m}\n  long: {time: 9d, options: {qos: nope}}\n"
            "  gpu: {gpus: 1, min_gpus: 1}\noptions:\n  account: film\n",
            ["long: {time: 2d, slots: 8"],
        ),
    ],
    ids=["empty", "closed account", "reservation", "follow-up", "gpu level", "ram level", "queue"],
)
def test_the_doctors_lines_work_when_pasted(at_site, text, named):
    profile = at_site.write("p.yaml", f"engine: slurm\n{text}")
    before = yaml.safe_load(at_site.execute(*at_site.program, "doctor", "--engine", profile, "--json").stdout)["checks"]
    advice = "\n".join(check["fix"] for check in before)
    assert [line for line in named if line not in advice] == []
    paste(profile, [line for check in before for line in check["lines"]])
    assert {check["result"] for check in at_site.json("doctor", "--engine", profile)["checks"]} == {"ok"}
    assert (at_site.site.queue(), list(at_site.folder.glob(".submit*"))) == ([], [])


def test_where_only_gpu_jobs_run_the_error_names_the_follow_ups_options(at_site):
    use(at_site, follow_up={"queue": "gpu"}).pipeline({"a": {**FLAKY, "gpu": "normal", "resources": {"queue": "gpu"}}})
    error = at_site.cli("pipeline.json", code=3).stderr
    assert ("QOSMinGRES" in error, "`options.follow_up`" in error) == (True, True)
    settings = {"queue": "gpu", "gpus": 1, "time": "7m", "memory": "700M", "directives": ["--nice=3"]}
    use(at_site, follow_up=settings).run()
    assert follow_ups(at_site.site.history(at_site.finish()["run"], "%P %l %m %y")) == {("gpu", "7:00", "700M", "3")}


def test_a_directive_that_gets_tasks_into_the_only_queue_gets_follow_ups_in_too(at_site):
    use(at_site, queue="gpu", directives=["--gres=gpu:1"], follow_up={"queue": "gpu"}).pipeline({"a": FLAKY})
    at_site.run()
    assert at_site.finish()["nodes"]["a"]["tasks"][0]["attempts"] == 2


def test_a_job_that_is_grown_through_slurmrestd_keeps_its_memory(at_site, monkeypatch):
    flags = ["-Afilm", "-t5", "-plong", "--mem-per-cpu=20G", "--begin=now+1hour", "--parsable", "--wrap=:"]
    job = at_site.execute("sbatch", *flags).stdout.strip()
    monkeypatch.setenv("SLURM_JWT", at_site.site.token())
    engine = SlurmRestEngine({"url": at_site.site.env["SLURMRESTD_URL"], "memory_flag": "mem-per-cpu"})
    engine.resize_to(Target(job), Resources(slots=(4, 4), memory_mb=20480))
    assert at_site.site.queue("%c %m") == ["4 5G"]


def test_a_colleague_does_not_take_over_a_local_run_whose_processes_are_hidden(at_site):
    at_site.pipeline({"a": {"command": f"{TRACE}; {after('gate')}"}})
    at_site.run("--detach")
    at_site.until(is_running)
    hide = ["unshare", "--mount", "sh", "-ec", 'mount -t proc -o hidepid=2 proc /proc; exec "$@"', "-"]
    become = ["setpriv", f"--reuid={COLLEAGUE}", f"--regid={COLLEAGUE}", "--clear-groups"]
    try:
        done = subprocess.run(
            [*hide, *become, *at_site.program, "status", "--json"], cwd=at_site.folder, capture_output=True
        )
        assert json.loads(done.stdout)["state"] == "running"
    finally:
        at_site.cli("cancel")


def test_a_colleague_can_abandon_hidden_jobs_and_no_task_then_runs_twice_at_once(at_site):
    alone = f"[ ! -e /proc/$(cat pid || echo none) ]; echo $$ > pid; {TRACE}; {after('gate')}"
    use(at_site).pipeline({"a": {"command": alone}, "b": {"command": TRACE, "needs": "a"}})
    at_site.run()
    eventually(at_site.lines)
    colleague = use(at_site.as_colleague())
    assert colleague.json("cancel", "--abandon")["state"] == "cancelled"
    colleague.cli("resume")
    eventually(lambda: len(at_site.lines()) == 2, "the second start")
    at_site.write("gate", "")
    colleague.finish()
    assert at_site.lines() == ["a.0", "a.0", "b.0"]


SLOW_RESUME = """
import pathlib, runpy, time
from submitter.cluster.cluster_driver import ClusterDriver

def advance_after_the_second_start(*args, advance=ClusterDriver.advance, **options):
    pathlib.Path("reopened").touch()
    deadline = time.monotonic() + 120
    while len(pathlib.Path("trace").read_text().split()) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    advance(*args, **options)

ClusterDriver.advance = advance_after_the_second_start
runpy.run_module("submitter", run_name="__main__")
"""


def test_a_resume_succeeds_when_the_owner_carries_the_reopened_run_on_first(at_site):
    use(at_site).pipeline({"a": {"command": f"{TRACE}; {after('gate')}"}, "b": {"command": TRACE, "needs": "a"}})
    at_site.run()
    eventually(at_site.lines)
    colleague, slow = use(at_site.as_colleague()), use(at_site.as_colleague())
    colleague.cli("cancel", "--abandon")
    slow.program = [at_site.site.python, "-c", SLOW_RESUME]
    with ThreadPoolExecutor() as pool:
        resuming = pool.submit(slow.cli, "resume")
        eventually((at_site.folder / "reopened").exists, "the run to be reopened")
        # This does what a late follow-up job of the owner's would do.
        waiting = pool.submit(at_site.cli, "wait")
        try:
            resuming.result()
        finally:
            at_site.write("gate", "")
        waiting.result()
    colleague.finish()
    assert at_site.lines() == ["a.0", "a.0", "b.0"]


@pytest.mark.parametrize(
    ("variables", "directives", "expected"),
    [
        ({"SBATCH_TIMELIMIT": "120"}, [], ("long", "2:00:00")),
        ({}, ["--time=2:00:00"], ("long", "2:00:00")),
        ({"SBATCH_QOS": "debug"}, [], ("short", "5:00")),
        ({"SBATCH_GRES": "gpu:1"}, [], ("gpu", "4:00:00")),
        ({}, ["--constraint=bigmem"], ("whole", "4:00:00")),
    ],
)
def test_the_queue_also_fits_what_variables_and_directives_ask_for(at_site, variables, directives, expected):
    at_site.init().pipeline({"a": {**FLAKY, "options": {"directives": directives}}})
    at_site.env |= variables
    at_site.run()
    # Slurm also lists some jobs that it has refused, with no host.
    rows = at_site.site.history(at_site.finish()["run"], "%P %l %N")["a"]
    assert [row[:2] for row in rows if row[2:]] == [expected] * 2


def test_a_finally_command_gets_the_default_time_in_a_queue_that_allows_it(at_site):
    at_site.init().pipeline({"a": {"command": "true"}}, **{"finally": "touch done"})
    at_site.run()
    assert follow_ups(at_site.site.history(at_site.finish()["run"], "%P %l")) == {("long", "4:00:00")}
    assert (at_site.folder / "done").exists()


def test_a_full_queue_is_not_taken_for_a_fault_of_the_profile(at_site):
    before = (at_site.init().folder / "profile.yaml").read_text()
    assert not at_site.execute("sbatch", "-Afilm", "-t1", "--hold", "--array=0-19", "--wrap=:").returncode
    (at_site.folder / "profile.yaml").unlink()
    options = [
        yaml.safe_load(text)["options"] for text in (before, (at_site.init().folder / "profile.yaml").read_text())
    ]
    assert options[0] == options[1]
    [failed] = [check for check in at_site.json("doctor", code=1)["checks"] if check["result"] != "ok"]
    assert (failed["lines"], "Your other jobs fill the site's limit" in failed["detail"]) == ([], True)


def test_the_profile_has_the_time_limits_of_the_account_and_of_a_partitions_qos():
    with Site() as site:
        site.run("sacctmgr", "-i", "modify", "qos", "gpuonly", "set", "MaxWall=30")
        site.run("sacctmgr", "-i", "modify", "user", USER, "where", "account=film", "set", "MaxWall=60")
        profile = yaml.safe_load((site.project().init().folder / "profile.yaml").read_text())
    assert (profile["default_time"], profile["queues"]["gpu"]["time"]) == ("1h", "30m")


def test_the_doctor_accepts_a_profile_for_the_gpu_only_partition(at_site):
    checks = use(at_site, queue="gpu").json("doctor")["checks"]
    assert [check["detail"][:8] for check in checks if check["result"] != "ok"] == ["gpu none"]

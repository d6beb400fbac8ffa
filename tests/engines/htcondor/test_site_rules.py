"""HTCondor pools with default domains, several access points and bad hosts."""

import pytest
import yaml

from submitter import Run
from submitter.testing import TRACE, Bench, after, eventually
from tests.clusters.condor import Condor, shared_folder
from tests.engines.site_faults import FAILS_ONCE
from tests.helpers import Project

pytestmark = pytest.mark.cluster

GATED = {"a": {"command": f"{TRACE}; {after('gate')}"}}


@pytest.fixture
def bench(condor, condor_folder):
    return Bench(condor.site(), condor_folder)


@pytest.fixture(scope="module")
def default_pool():
    """A second pool, in which each host has the domains that HTCondor gives it by default."""
    config = "FILESYSTEM_DOMAIN = $(FULL_HOSTNAME)\nUID_DOMAIN = $(FULL_HOSTNAME)\nSCHEDD_NAME = second"
    with Condor(EXTRA_CONFIG=config) as pool:
        yield pool


@pytest.fixture
def by_default(default_pool, monkeypatch):
    with shared_folder(default_pool.use(monkeypatch), monkeypatch) as folder:
        yield Bench(default_pool.site(), folder)
    default_pool.drain()


def test_doctor_names_the_default_domains_and_its_line_works(by_default):
    project = Project(by_default.folder)
    findings = {f["check"]: f for f in project.json("doctor", "--engine", by_default.profile(), code=1)["checks"]}
    assert "UID_DOMAIN" in findings["user domain"]["detail"]
    (line,) = findings["file system domain"]["lines"]
    findings = project.json("doctor", "--engine", by_default.profile(**yaml.safe_load(line["line"])))["checks"]
    assert [finding["check"] for finding in findings if finding["result"] != "ok"] == ["user domain"]


def test_a_job_that_matches_no_file_system_domain_says_so_unless_machines_are_absent(by_default, wrap):
    run, project = by_default.submit(GATED), Project(by_default.folder)
    eventually(lambda: "FILESYSTEM_DOMAIN" in project.cli("explain").stdout, "the cause", pause_s=0.5)
    assert "can never start" in "".join(run.status(fresh=True).notes)
    for reply in ("exit 0", "exit 1"):
        wrap("condor_status", reply)
        assert not Run.open(by_default.folder).status(fresh=True).notes


def test_a_job_that_only_waits_for_room_costs_no_other_call(bench, condor, wrap):
    run = bench.submit({"a": {"command": "true", "options": {"directives": ["requirements = false"]}}})
    eventually(lambda: condor.jobs('DagSubmitterRole == "work" && isString(LastRejMatchReason)', "ClusterId"))
    wrappers = wrap("condor_status", "touch $here/called")
    assert (run.status(fresh=True).notes, (wrappers / "called").exists()) == ([], False)


def test_a_job_that_may_not_write_its_output_names_the_user_domain(bench):
    run = bench.submit({"first": GATED["a"], "a": {"command": "true", "needs": "first"}})
    eventually(bench.lines, "the first task")
    # To the pool's user, this looks as the owner's folder does to `nobody`.
    (bench.folder / ".submit/runs/1/jobs/3.0.out").touch(0o644)
    bench.open()
    assert "UID_DOMAIN" in bench.finish(run, "failed").nodes["a"].task(0).detail


def test_nothing_is_decided_from_another_access_point(bench, default_pool, monkeypatch):
    run, project = bench.submit(GATED), Project(bench.folder)
    eventually(bench.lines, "the task")
    with monkeypatch.context() as patch:
        default_pool.use(patch)
        for command in ("resume", "cancel"):
            assert "only the jobs of the access point second@" in project.cli(command, code=3).stderr
        assert (project.json("status")["state"], default_pool.queue()) == ("running", [])
    bench.open()
    bench.finish(run)
    assert bench.lines() == ["a.0"]


def test_follow_ups_take_their_own_options_and_no_time_limit(bench, condor):
    follow_up = {"account": "ops", "directives": ['+Flavour = "short"', "+Wanted = $(time_s)"]}
    directives = ['+Flavour = "long"', "+MaxRuntime = $(time_s)", "allowed_execute_duration = $(time_s)"]
    profile = bench.profile(account="film", directives=directives, follow_up=follow_up)
    bench.submit({"a": {**GATED["a"], "resources": {"time": "1h"}}}, engine=profile)
    eventually(bench.lines, "the task")
    attributes = ("AcctGroup", "Flavour", "Wanted", "MaxRuntime", "AllowedExecuteDuration")
    assert set(condor.jobs('DagSubmitterRole == "follow-up"', *attributes)) == {"ops short 600 undefined undefined"}
    assert condor.jobs('DagSubmitterRole == "work"', *attributes) == ["film long undefined 3600 3600"]


def test_a_task_is_told_the_memory_that_its_job_requests(bench):
    node = {"command": "echo $SUBMIT_MEMORY_MB", "resources": {"memory": "200M"}}
    nodes = {"plain": node, "changed": {**node, "options": {"directives": ["request_memory = 300"]}}}
    nodes["none"] = {"command": node["command"], "ram": "none"}
    run = bench.submit(nodes)
    bench.finish(run)
    assert [int(run.log(name)) for name in nodes] == [200, 300, 1024]


def test_a_bad_host_is_avoided_for_the_rest_of_the_run(bench, wrap):
    # The first attempts all go to the bad host, and later jobs prefer it.
    wrap("condor_submit_dag", """sed -i '$i requirements = Machine == "ws01"' 2.sub""")
    command = """if grep -qx 'Machine = "ws01"' "$_CONDOR_MACHINE_AD"; then echo $SUBMIT_NODE >> trace; exit 1; fi"""
    node = {"command": command, "chunks": 3, "retries": 1, "resources": {"slots": 1, "memory": "100M"}}
    profile = bench.profile(directives=['rank = TARGET.Machine == "ws01"'])
    run = bench.submit({"a": node, "b": {**node, "needs": "a", "retries": 0}}, engine=profile)
    assert "ws01" in "".join(bench.finish(run).notes)
    assert bench.lines() == ["a"] * 3


def test_a_retry_goes_back_to_the_only_machine_that_takes_our_jobs(monkeypatch):
    config = "rs01.FILESYSTEM_DOMAIN = other\ngpu01.START = false"
    with Condor(EXTRA_CONFIG=config) as pool, shared_folder(pool.use(monkeypatch), monkeypatch) as folder:
        bench = Bench(pool.site(), folder)
        task = bench.finish(bench.submit(FAILS_ONCE)).nodes["a"].task(0)
        assert (task.attempts, task.host) == (2, "ws01")


def test_workers_get_the_path_of_a_linked_project_as_the_user_gave_it(bench):
    (bench.folder / "login").mkdir()
    bench.folder /= "my $(cluster) $ENV(HOME) data"
    bench.folder.symlink_to("login")
    command = """sed -n 's/^Iwd = //p' "$_CONDOR_JOB_AD" >> trace; [ $SUBMIT_ATTEMPT = 2 ]"""
    bench.finish(bench.submit({"a": {"command": command, "retries": 1}}))
    assert bench.lines() == [f'"{bench.folder}/.submit/runs/1/jobs"'] * 2

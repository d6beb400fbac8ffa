"""What jobs ask for and get: the user's variables, the profile's setup, and requests that only seem impossible."""

import base64
import json
import os
import subprocess
import sys
import sysconfig

import pytest

from submitter import InputError
from submitter.testing import TRACE, Bench
from submitter_plugins.engines.slurm.environment import command_environment
from tests.clusters.environment import PACKAGES
from tests.clusters.slurm import Slurm
from tests.engines.site_faults import CHAIN, EACH_ONCE, FAILS_ONCE
from tests.helpers import REPOSITORY

pytestmark = pytest.mark.cluster

SECOND_TRY = "[ $SUBMIT_ATTEMPT = 2 ]"
IS_WORK = 'grep -q -e --array "${@: -1}"'


def follow_ups(slurm, run, columns):
    lines = (line.split(" ", 1) for line in slurm.history(run, f"%j {columns}"))
    return {rest for name, rest in lines if name.split(".")[1] in ("guard", "follow-up")}


def test_a_site_that_requires_a_time_limit_and_a_nodes_qos(on_slurm, wrap):
    wrap(
        "sbatch",
        """for flag in time qos=lab; do grep -q -e --$flag "${@: -1}" || { echo no $flag >&2; exit 1; }; done""",
    )
    node = {**FAILS_ONCE["a"], "resources": {"time": "10m"}, "options": {"qos": "lab"}}
    on_slurm.finish(on_slurm.submit({"a": node}))
    assert on_slurm.lines() == ["a.0", "a.0"]


def test_follow_ups_use_the_reservation_that_all_nodes_have(on_slurm, slurm):
    slurm.run("scontrol", "create", "reservation=class", "starttime=now", "duration=10", "nodes=ALL", "users=root")
    try:
        on_slurm.finish(on_slurm.submit(FAILS_ONCE, {"defaults": {"options": {"reservation": "class"}}}))
        assert on_slurm.lines() == ["a.0", "a.0"]
    finally:
        slurm.drain_jobs()
        slurm.run("scontrol", "delete", "reservation=class")


def test_the_users_variables_act_alike_on_every_attempt_and_not_on_follow_ups(on_slurm, slurm, monkeypatch):
    mine = {"SBATCH_MEM_PER_NODE": "3000", "SBATCH_TIMELIMIT": "77", "SBATCH_GRES": "gpu:1", "SLURM_MPI_TYPE": "pmix"}
    for name, value in {**mine, "SRUN_EXPORT_ENV": "ALL", "PMIX_MCA_gds": "hash"}.items():
        monkeypatch.setenv(name, value)
    command = f"echo {{{{ memory_mb }}}} $SLURM_MPI_TYPE $SRUN_EXPORT_ENV $PMIX_MCA_gds; {SECOND_TRY}"
    run = on_slurm.submit({"a": {"command": command, "ram": "none", "retries": 1}})
    on_slurm.finish(run)
    assert [run.log("a", 0, attempt) for attempt in (1, 2)] == ["3000 pmix ALL hash\n"] * 2
    assert [line.split(" ", 1)[1] for line in slurm.history(run, "%j %l %b") if ".a." in line] == [
        "1:17:00 gres:gpu:1"
    ] * 2
    assert follow_ups(slurm, run, "%m %l %b") == {"500M 10:00 N/A"}


def test_a_node_wins_over_the_users_variables(on_slurm, slurm, monkeypatch):
    slurm.run("scontrol", "create", "reservation=mine", "starttime=now", "duration=10", "nodes=gpu02", "users=root")
    for name, value in {"RESERVATION": "other", "GPUS_PER_NODE": "2", "MEM_PER_GPU": "9G", "CPUS_PER_GPU": "5"}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    command = "echo {{ slots }} {{ memory_mb }} $CUDA_VISIBLE_DEVICES"
    nodes = {name: {"command": command, "resources": {"slots": 1, "gpus": int(name)}} for name in "01"}
    try:
        run = on_slurm.submit(nodes, engine=on_slurm.profile(reservation="mine"))
        on_slurm.finish(run)
        assert [run.log(name) for name in nodes] == ["1 1024\n", "1 1024 0\n"]
    finally:
        slurm.drain_jobs()
        slurm.run("scontrol", "delete", "reservation=mine")


def test_directives_for_tasks_do_not_enlarge_follow_ups(on_slurm, slurm):
    directives = ["--exclusive --wckey=lab", "-t 90", "--gres=gpu:1", "--mail-type=NONE"]
    run = on_slurm.submit(FAILS_ONCE, engine=on_slurm.profile(directives=directives))
    on_slurm.finish(run)
    assert follow_ups(slurm, run, "%C %l %b") == {"1 10:00 N/A"}
    assert "#SBATCH --wckey=lab\n" in (on_slurm.folder / ".submit/runs/1/jobs/1.sh").read_text()


def test_a_token_authenticates_slurms_commands_and_reaches_no_task(on_slurm, slurm, wrap, monkeypatch):
    monkeypatch.setenv("SLURM_JWT", slurm.run("scontrol", "token").strip().partition("=")[2])
    monkeypatch.setenv("SLURM_SACK_SOCKET", os.devnull)
    for program in ("sbatch", "squeue", "sinfo"):
        wrap(program, '[ -n "$SLURM_JWT" -a -n "$SLURM_SACK_SOCKET" ] || { echo not authenticated >&2; exit 1; }')
    run = on_slurm.submit({"a": {"command": f"echo ${{SLURM_JWT:-none}}; {SECOND_TRY}", "retries": 1}})
    on_slurm.finish(run)
    assert run.log("a") == "none\n"


def test_a_worker_does_without_an_expired_token_and_the_login_hosts_socket(monkeypatch):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": 1}).encode()).decode()
    monkeypatch.setenv("SLURM_JWT", f"a.{claims}.c")
    monkeypatch.setenv("SLURM_SACK_SOCKET", "/nowhere/sack.socket")
    assert {"SLURM_JWT", "SLURM_SACK_SOCKET"} <= command_environment().keys()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert not {"SLURM_JWT", "SLURM_SACK_SOCKET"} & command_environment().keys()


@pytest.mark.parametrize(
    "line",
    ["export PYTHONHOME=/nowhere", "export PYTHONPATH=$PWD/../../../broken", '[ -n "$SLURM_ARRAY_JOB_ID" ] || exit 1'],
)
def test_follow_ups_survive_a_setup_that_is_meant_for_tasks(on_slurm, project, line):
    project.write("broken/jinja2.py", "raise SystemExit('a module for another Python')")
    nodes = {"a": {"command": f"echo $FROM_SETUP; {SECOND_TRY}", "retries": 1}}
    run = on_slurm.submit(nodes, engine=on_slurm.profile(setup=[line, "export FROM_SETUP=yes"]))
    on_slurm.finish(run)
    assert run.log("a") == "yes\n"


def test_follow_ups_find_packages_where_the_submitter_did(on_slurm, project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "packages").mkdir()
    for name, source in PACKAGES.items():
        (tmp_path / "packages" / name).symlink_to(REPOSITORY / source)
    paths = [str(tmp_path / "packages"), sysconfig.get_path("purelib")]
    project.program = [tmp_path / "bare/bin/python", "-m", "submitter"]
    project.pipeline(FAILS_ONCE)
    project.cli(
        "pipeline.json", "--engine", on_slurm.profile(), env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    )
    on_slurm.finish(project.latest())
    assert project.lines() == ["a.0", "a.0"]


def test_a_project_behind_a_link_that_leads_elsewhere_on_workers(on_slurm, project, tmp_path):
    (tmp_path / "login").mkdir()
    project.folder.rename(tmp_path / "login/project")
    (tmp_path / "data").symlink_to("login")
    project.folder = tmp_path / "data/project"
    project.pipeline({"a": {"command": f"echo $PWD > {{{{ out }}}}/f; {SECOND_TRY}", "retries": 1}})
    shell = {**os.environ, "PWD": str(project.folder)}
    project.cli("pipeline.json", "--engine", "slurm", "--paused", env=shell)
    (tmp_path / "login").rename(tmp_path / "worker")
    (tmp_path / "data").unlink()
    (tmp_path / "data").symlink_to("worker")
    project.cli("resume")
    on_slurm.finish(project.latest())
    assert project.lines(".submit/latest/a/f") == [str(project.folder)]
    again = project.cli("pipeline.json", "--engine", "slurm", "--json")
    assert (json.loads(again.stdout)["nodes"]["a"]["tasks"][0]["reused"], "former path" in again.stderr) == (
        True,
        False,
    )


@pytest.fixture
def short_default(slurm):
    slurm.run("scontrol", "create", "PartitionName=brief", "Nodes=ALL", "MaxTime=30", "Default=YES")
    yield
    slurm.run("scontrol", "update", "PartitionName=main", "Default=YES")
    slurm.drain_jobs()
    slurm.run("scontrol", "delete", "PartitionName=brief")


@pytest.mark.usefixtures("short_default")
@pytest.mark.parametrize("chosen_by", ["variable", "directive", "filter", "list", "nobody"])
def test_a_partition_that_is_chosen_elsewhere(on_slurm, slurm, wrap, monkeypatch, chosen_by):
    node = {**FAILS_ONCE["a"], "resources": {"time": "3h", "queue": ["brief", "main"] if chosen_by == "list" else None}}
    profile = on_slurm.profile(directives=["-p main"] * (chosen_by == "directive"))
    if chosen_by == "nobody":
        with pytest.raises(InputError, match="put `queue: main`"):
            on_slurm.submit({"a": node}, engine=profile)
        return
    if chosen_by == "variable":
        monkeypatch.setenv("SBATCH_PARTITION", "main")
    if chosen_by == "filter":
        wrap("sbatch", f'if {IS_WORK}; then real --partition=main "$@"; exit; fi')
    run = on_slurm.submit({"a": node}, engine=profile)
    on_slurm.finish(run)
    assert [line.split(" ", 1)[1] for line in slurm.history(run, "%j %P %l") if ".a." in line] == ["main 3:00:00"] * 2


def test_hosts_with_no_memory_configured(on_slurm, project, wrap):
    wrap("sinfo", 'real "${@//%m/1}"; exit')
    wrap(
        "sbatch",
        """if grep -q -e --mem "${@: -1}"; then echo 'Memory specification can not be satisfied' >&2; exit 1; fi""",
    )
    project.cli("init", "--profile", "--engine", "slurm")
    for profile in (on_slurm.profile(), project.folder / "profile.yaml"):
        on_slurm.finish(on_slurm.submit({"a": {"command": TRACE, "ram": "extreme"}}, engine=profile, force=True))
    assert on_slurm.lines() == ["a.0", "a.0"]


def test_a_request_that_the_profile_drops_is_not_checked(on_slurm):
    node = {"command": TRACE, "resources": {"memory": "1T", "features": "absent"}}
    on_slurm.finish(on_slurm.submit({"a": node}, engine=on_slurm.profile(drop_directives=["mem", "constraint"])))
    assert on_slurm.lines() == ["a.0"]


def test_a_site_without_arrays(project, monkeypatch):
    with Slurm(EXTRA_CONF="MaxArraySize=0") as slurm:
        bench = Bench(slurm.use(monkeypatch).site(), project.folder)
        run = bench.submit({**CHAIN, "c": {"command": SECOND_TRY, "retries": 1, "needs": "b"}}, paused=True)
        assert run.status(fresh=True).nodes["a"].task(1).job in slurm.queue("%i")
        run.resume()
        assert bench.finish(run).nodes["b"].task(1).job.isdecimal()
        assert sorted(bench.lines()) == EACH_ONCE


def test_a_job_that_is_grown_keeps_its_memory_and_can_use_srun(on_slurm, monkeypatch):
    command = "echo {{ slots }} {{ memory_mb }} ${SLURM_TRES_PER_TASK:-unset}; srun true"
    nodes = {
        "a": {"command": "true"},
        "b": {"command": command, "needs": "a", "resources": {"slots": [1, 4], "memory": "40G"}},
    }
    monkeypatch.setenv("SLURM_TRES_PER_TASK", "cpu=1")  # Slurm 22.05 does not set it.
    run = on_slurm.submit(nodes, engine=on_slurm.profile(memory_flag="mem-per-cpu"))
    on_slurm.finish(run)
    assert run.log("b") == "4 40960 unset\n"


def test_memory_that_an_administrator_has_raised_is_the_grant(on_slurm, slurm):
    run = on_slurm.submit({"a": {"command": "echo {{ memory_mb }}"}}, paused=True)
    slurm.run("scontrol", "update", f"job={run.status().nodes['a'].task(0).job}", "MinMemoryNode=3000")
    run.resume()
    assert (on_slurm.finish(run).nodes["a"].task(0).memory_mb, run.log("a")) == (3000, "3000\n")


def test_a_follow_up_hands_over_to_its_guard_before_its_time_is_up(on_slurm, wrap):
    in_job = "grep -qz ^SLURM_JOB_ID= /proc/$PPID/environ"
    wrap("sbatch", f"if {IS_WORK} && {in_job} && mkdir $here/once; then exec sleep 600; fi")
    node = {"command": f"{SECOND_TRY} || kill -9 $PPID", "retries": 1, "resources": {"slots": 1}}
    run = on_slurm.submit({"a": node}, engine=on_slurm.profile(follow_up={"time": "16s"}))
    on_slurm.finish(run)
    outputs = (on_slurm.folder / ".submit/runs/1/jobs").glob("*.out")
    assert any("Its time is nearly up" in path.read_text() for path in outputs)


def test_a_finally_command_that_outlasts_the_follow_up_is_stopped_once_and_the_run_ends(on_slurm):
    profile = on_slurm.profile(follow_up={"time": "20s"})
    run = on_slurm.submit({"a": {"command": "true"}}, {"finally": "echo >> starts; exec sleep 600"}, engine=profile)
    assert "The 'finally' command exited" in on_slurm.finish(run).notes[0]
    assert on_slurm.lines("starts") == [""]
    assert "options.follow_up.time" in on_slurm.lines(".submit/runs/1/finally.log")[0]


def test_follow_ups_too_short_to_wait_for_a_lost_task_get_a_warning(on_slurm):
    warnings, profile = [], on_slurm.profile(follow_up={"time": "2m"}, grace_s=60)
    on_slurm.submit({"a": {"command": "true"}}, engine=profile, paused=True, warn=warnings.append)
    assert "follow-up jobs get only 2m" in warnings[0]

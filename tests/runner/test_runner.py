import subprocess
import sys

import pytest

from submitter import Pipeline
from submitter.processes import OomKillCounter
from tests.helpers import processes_in


def run_one(project, command, **keys):
    run = Pipeline.from_dict({"nodes": {"a": {"command": command, **keys}}}, folder=project.folder).submit()
    return run.wait().nodes["a"].task(0), run


def test_the_runner_and_help_and_status_load_no_heavy_library(project):
    def loaded(code):
        script = f"import sys, atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); {code}"
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=project.folder)
        assert done.returncode == 0, done.stderr
        return {name.partition(".")[0] for name in done.stderr.split()}

    run_one(project, "true")
    runner = loaded("import submitter.runner.job, submitter.runner.worker") - loaded("pass")
    assert runner - sys.stdlib_module_names == {"submitter"}
    for argument in ("--help", "status"):
        modules = loaded(f"sys.argv[1:] = [{argument!r}]; from submitter.cli import main; main()")
        assert not modules & {"networkx", "pydantic", "torch", "numpy", "jinja2", "yaml", "requests", "rich"}
    project.pipeline({"a": {"command": "true"}, "b": {"command": "true", "needs": "a"}})
    modules = loaded("sys.argv[1:] = ['pipeline.json']; from submitter.cli import main; main()")
    assert not modules & {"networkx", "jinja2", "yaml", "requests", "rich"}


def test_what_a_task_leaves_running_is_ended(project):
    task, _ = run_one(project, "(trap '' TERM; setsid sleep 600 &) ; echo done")
    assert (task.state, processes_in(project.folder)) == ("succeeded", [])


def test_a_helper_that_outlives_the_command_finishes(project):
    run_one(project, "echo data > >(sleep 0.3; cat > kept)")
    assert project.lines("kept") == ["data"]


def test_signals_and_missing_programs(project):
    task, _ = run_one(project, "kill -SEGV 0")
    assert (task.reason, task.exit_code) == ("signal", 139)
    task, run = run_one(project, ["no-such-program"])
    assert (task.reason, task.exit_code) == ("cannot_start", 127)
    assert "no-such-program" in run.log("a")


def test_peak_memory_and_cpu_time_are_the_tasks_own(project):
    small, _ = run_one(project, ["true"])
    large, _ = run_one(project, [sys.executable, "-c", "bytearray(b'x') * (200 << 20)"])
    assert small.peak_mb < 30
    assert 200 < large.peak_mb < 260
    assert large.cpu_s > 0


def test_logs_are_whole_and_an_empty_one_is_no_file(project):
    _, run = run_one(project, "seq 200000; printf '\\377' >&2; yes | head -1 || true")
    assert run.log_path("a").read_bytes() == "".join(f"{n + 1}\n" for n in range(200000)).encode() + b"\xffy\n"
    assert not run_one(project, "true")[1].log_path("a").exists()


def test_a_users_module_cannot_shadow_ours(project):
    project.write("json.py", "raise SystemExit(9)")
    project.pipeline({"a": {"command": "true"}})
    assert project.run()["state"] == "succeeded"


def test_the_kernels_kill_count_is_found_in_both_control_group_versions(project):
    for membership, file in (
        ("0::/job_7\n", "job_7/memory.events"),
        ("4:memory:/job_7\n0::/\n", "memory/job_7/memory.oom_control"),
    ):
        project.write(file, "oom_kill_disable 0\noom_kill 1\n")
        counter = OomKillCounter(str(project.folder), str(project.write("cgroup", membership)))
        assert not counter.has_risen()
        project.write(file, "oom_kill_disable 0\noom_kill 2\n")
        assert counter.has_risen()


@pytest.mark.parametrize(
    ("membership", "is_of_a_job"),
    [
        ("4:memory:/slurm/uid_1000/job_7/step_batch/task_0\n0::/system.slice/slurmd.service", True),
        ("0::/system.slice/slurmstepd.scope/job_7/step_batch/user/task_0", True),
        ("0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_batch/user/task_0", True),
        ("0::/system.slice/slurmd.service", False),
    ],
    ids=["v1", "v2", "v2 from Slurm 26.05", "the daemon's own"],
)
def test_a_jobs_own_control_group_is_recognised(project, membership, is_of_a_job):
    _, controller, group = membership.splitlines()[0].split(":")
    file = f"jobs/memory{group}/memory.oom_control" if controller else f"jobs{group}/memory.events"
    project.write(file, "oom_kill 0\n")
    counter = OomKillCounter(str(project.folder / "jobs"), str(project.write("cgroup", membership)))
    project.write(file, "oom_kill 1\n")
    assert (counter.is_of_a_job, counter.has_risen()) == (is_of_a_job, True)

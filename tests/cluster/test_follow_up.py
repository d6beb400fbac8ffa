import re

import pytest

from submitter.testing import eventually

pytestmark = pytest.mark.cluster
RETRIED = {"a": {"command": "test $SUBMIT_ATTEMPT = 2", "retries": 1}}
SBATCH = r"sbatch .* took \d+\.\d+ s and exited with 0\n\d+"


def test_follow_up_jobs_keep_the_log_that_verbose_shows(project, slurm, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    project.pipeline(RETRIED)
    shown = project.cli("pipeline.json", "--engine", "slurm", "-v").stderr
    assert re.search(SBATCH, shown)
    eventually(lambda: project.latest().status().is_final, "the run's end")
    slurm.wait_until_empty()
    kept = (project.folder / ".submit/runs/1/scheduler.log").read_text()
    assert re.search(rf" job \d+: {SBATCH}", kept) and re.search(r" job \d+: squeue ", kept)
    assert '"attempts":{"0":2}' in kept and '"closed":"succeeded"' in kept
    assert "hunter2" not in shown + kept


def test_a_log_that_cannot_be_written_does_not_stop_the_run(project, slurm):
    project.pipeline(RETRIED)
    project.run("--engine", "slurm", "--paused")
    (project.folder / ".submit/runs/1/scheduler.log").mkdir()
    project.cli("resume")
    eventually(lambda: project.latest().status().is_final, "the run's end")
    assert project.json("status")["state"] == "succeeded"

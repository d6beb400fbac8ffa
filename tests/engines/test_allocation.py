"""The local engine inside the user's own job, on clusters that bind no CPUs and set no cgroup."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from submitter.testing import eventually
from submitter_plugins.engines.local import LocalEngine, Share, _slots
from tests.helpers import SUBMIT

pytestmark = pytest.mark.cluster

SHOW = """import json, submitter_plugins.engines.local as local
print(json.dumps(local.LocalEngine({}).machine()))"""


def share(slots, memory_mb, *gpus):
    """The tests themselves may run under a CPU limit, which the cluster inherits."""
    return [_slots([Share(slots)]), memory_mb, list(gpus)]


def write_job(folder, python=sys.executable):
    (job := folder / "job").write_text(f"#!/bin/sh\n{python} -c {shlex.quote(SHOW)} > part && mv part found\n")
    job.chmod(0o755)
    return job


def found_in(folder):
    eventually((folder / "found").exists, "the job's answer")
    return json.loads((folder / "found").read_text())


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("sbatch -c3 --mem=500", share(3, 500)),
        ("sbatch -w gpu02 -c2 --mem-per-cpu=200", share(2, 400)),
        ("sbatch -w gpu02 --gres=gpu:2 --mem-per-gpu=350", share(1, 700, "0", "1")),
        ("srun -w gpu02 -c2 --gres=gpu:1", share(2, 600, "0")),
        ("sbatch -w rr01,ws01 -n5 --mem-per-cpu=100", share(4, 400)),
        ("salloc -w rr01,ws01 -n5 --mem-per-cpu=100 srun -N1 -n1 -w ws01", share(1, 100)),
        ("salloc -w rr01,ws01 -n5 srun -N1 -n1 -w ws01", share(1, 300)),
    ],
)
def test_slurm(slurm, tmp_path, monkeypatch, command, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    subprocess.run([*command.split(), write_job(tmp_path)], cwd=tmp_path, check=True)
    assert found_in(tmp_path) == expected


def test_an_salloc_shell_on_the_login_host_has_no_share(slurm, tmp_path):
    subprocess.run(["salloc", "-c7", "--mem=123", write_job(tmp_path)], cwd=tmp_path, check=True)
    assert found_in(tmp_path) == list(LocalEngine({}).machine())


@pytest.mark.parametrize(("flags", "slots"), [([], 1), (["--slots=5"], 5)])
def test_a_run_gets_the_share_unless_slots_are_given(slurm, project, flags, slots):
    project.pipeline({"wide": {"command": "true", "resources": {"slots": [1, 64]}}})
    subprocess.run(["srun", "-c1", "--mem=500", SUBMIT, "pipeline.json", *flags], cwd=project.folder, check=True)
    assert project.latest().status().nodes["wide"].task(0).slots == slots


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("-pe smp 3 -l mem_free=200M,gpu=1", share(3, 600, "0")), ("-l h_vmem=900M,h=gpu01", share(1, 900))],
)
def test_grid_engine(sge, tmp_path, flags, expected):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nseq 0 1\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variables = f"PATH={tmp_path}:{os.environ['PATH']}"
    sge.run("qsub", "-wd", tmp_path, "-v", variables, *flags.split(), write_job(tmp_path))
    assert found_in(tmp_path) == expected


@pytest.mark.parametrize(("gpus", "expected"), [(0, share(3, 512)), (2, share(3, 512, "0", "1"))])
def test_htcondor(condor, condor_folder, gpus, expected):
    (description := condor_folder / "job.sub").write_text(
        f"executable = {write_job(condor_folder, condor.python)}\ninitialdir = {condor_folder}\n"
        f"request_cpus = 3\nrequest_memory = 512\nrequest_gpus = {gpus}\n"
        'requirements = Machine == "gpu01"\nshould_transfer_files = NO\nqueue\n'
    )
    condor.run("condor_submit", description)
    assert found_in(condor_folder) == expected

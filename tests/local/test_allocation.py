"""What the local engine takes from cgroups and from a surrounding job, in cases that the test clusters cannot make."""

import os

import pytest

from submitter_plugins.engines import local

SLURM = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n2", "SLURM_CPUS_ON_NODE": "4", "SLURM_MEM_PER_NODE": "500"}
GRID = {"JOB_ID": "7", "SGE_ROOT": "/grid", "NSLOTS": "12", "HOSTNAME": "n2"}
INSTALLED_MB = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


@pytest.fixture
def host(project, monkeypatch):
    """Returns what the engine finds on a host with 8 cores, these files and these commands' replies."""
    monkeypatch.setattr(local, "CGROUP_ROOT", str(project.folder))
    monkeypatch.setattr(local, "CGROUP_MEMBERSHIP", str(project.folder / "membership"))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.chdir(project.folder)

    def find(env=(), files=(), replies=(), cores=8, **options):
        for name, text in dict(files).items():
            project.write(name, text)
        for name, text in dict(replies).items():
            project.write(f"bin/{name}", f"#!/bin/sh\necho '{text}'").chmod(0o755)
        with monkeypatch.context() as patch:
            patch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
            patch.setattr(os, "environ", {"PATH": str(project.folder / "bin"), **dict(env)})
            return local.LocalEngine(options).machine()

    return find


@pytest.mark.parametrize(
    "files",
    [
        {
            "membership": "0::/a/b/c\n",
            "a/cpu.max": "250000 100000",
            "a/b/cpu.max": "400000 100000",
            "a/b/c/cpu.max": "max 100000",
            "a/memory.max": str(900 << 20),
            "a/b/c/memory.max": str(300 << 20),
            "a/other/memory.max": str(100 << 20),
        },
        {
            "membership": "4:memory:/a/b\n2:cpu,cpuacct:/c\n0::/\n",
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            "cpu/c/cpu.cfs_quota_us": "300000",
            "cpu/c/cpu.cfs_period_us": "100000",
            "memory/a/memory.limit_in_bytes": str(300 << 20),
            "memory/a/b/memory.limit_in_bytes": "9223372036854771712",
        },
        {"membership": "0::/docker/unseen\n", "cpu.max": "300000 100000", "memory.max": str(300 << 20)},
    ],
    ids=["v2", "v1", "container"],
)
def test_the_tightest_limit_of_our_cgroup_and_its_ancestors_holds(host, files):
    assert host(files=files) == host(SLURM) == (3, 300, [])


def test_a_binding_narrows_the_share_and_the_hosts_size_does_not(host):
    assert host(SLURM, cores=2).slots == 2
    assert host(SLURM | {"SLURM_CPUS_ON_NODE": "16"}).slots == 16


def test_options_win(host):
    assert host(SLURM, slots=9, memory_mb=900, gpus=[1]) == (9, 900, ["1"])


@pytest.mark.parametrize(
    "env", [SLURM | {"SLURM_CPUS_ON_NODE": "many"}, GRID | {"NSLOTS": ""}, {"_CONDOR_MACHINE_AD": "gone"}]
)
def test_what_cannot_be_read_is_no_share(host, env):
    assert host(env | {"CUDA_VISIBLE_DEVICES": "1"}) == (8, INSTALLED_MB, ["1"])


@pytest.mark.parametrize(
    ("env", "present", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, "0 1", []),
        ({"SLURM_JOB_GPUS": "2,3"}, "0 1 2 3", ["2", "3"]),
        ({"SLURM_JOB_GPUS": "2,3"}, "0 1", ["0", "1"]),
        ({"SLURM_JOB_GPUS": "2,3", "SLURM_STEP_ID": "0"}, "0 1 2 3", []),
        ({"SLURM_SHARDS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "1"}, "0 1", ["1"]),
    ],
)
def test_only_granted_gpus_are_used(host, env, present, expected):
    assert host(SLURM | env, replies={"nvidia-smi": present}).gpus == expected


def test_an_htcondor_slot_inside_a_slurm_job(host):
    env = SLURM | {"_CONDOR_MACHINE_AD": "ad", "SLURM_JOB_GPUS": "0,1"}
    ad = 'Cpus = 2\nTotalCpus = 4\nMemory = 600\nGPUs = 1\nAssignedGPUs = "GPU-12ab34cd"\n'
    assert host(env, {"ad": ad}) == (2, 500, ["GPU-12ab34cd"])


def test_grid_engine_on_several_hosts_with_a_resource_map(host):
    env = GRID | {"PE_HOSTFILE": "hosts", "SGE_HGR_gpu": "gpu2 gpu3"}
    files = {"hosts": "n20.site 7 a.q@n20 UNDEFINED\nn2.site 3 a.q@n2 UNDEFINED\nn2.site 2 b.q@n2 UNDEFINED\n"}
    replies = {
        "qstat": "hard_resource_list: m_mem_free=0.125G,gpu=2,h_rt=60",
        "qconf": "m_mem_free mfree MEMORY <= YES YES 0 0\ngpu gpu RSMAP <= YES HOST 0 0",
    }
    assert host(env, files, replies) == (5, 640, ["2", "3"])


def test_a_grid_engine_worker_that_cannot_ask_the_master(host):
    env = GRID | {"SGE_JOB_SPOOL_DIR": ".", "CUDA_VISIBLE_DEVICES": "1"}
    assert host(env, {"config": "h_vmem=700M\nh_rss=INFINITY\n"}) == (12, 700, ["1"])

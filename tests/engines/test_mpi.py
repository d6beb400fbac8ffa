"""`mpi`, with a real MPI program under Debian's Open MPI."""

import os
import shutil
import subprocess

import pytest

from submitter.testing import Bench, SiteUnderTest

PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d/%d %d", rank, size, sum);
    return MPI_Finalize();
}
"""
REPORT = (
    'echo "$(./sum) $SUBMIT_RANK/$SUBMIT_RANKS $OMP_NUM_THREADS $OMPI_MCA_btl ${SLURMD_NODENAME:-}" > rank.$SUBMIT_RANK'
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("mpicc.openmpi") or not shutil.which("cc"):
        pytest.skip("Open MPI is absent; tests/clusters/install.sh installs it")
    path = tmp_path_factory.mktemp("mpi") / "sum"
    subprocess.run(["mpicc.openmpi", "-x", "c", "-", "-o", path], input=PROGRAM, text=True, check=True)
    return path


@pytest.fixture(autouse=True)
def _the_users_settings(monkeypatch):
    """They also keep MPI's traffic on loopback."""
    settings = {"btl": "self,tcp", "btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo", "pml": "ob1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"OMPI_MCA_{name}", value)
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("PATH", f"/usr/bin:{os.environ['PATH']}")


def ranks_of(bench, program, mpi, **keys):
    shutil.copy(program, bench.folder)
    # A job may get its scheduler's PATH, in which an activated environment puts MPICH's mpiexec first.
    keys.setdefault("setup", "PATH=/usr/bin:$PATH")
    bench.finish(bench.submit({"solve": {"command": REPORT, "mpi": mpi, "cpu": "none", "ram": "none", **keys}}))
    return [path.read_text().split() for path in sorted(bench.folder.glob("rank.*"))]


def expected(count, threads=1):
    return [[f"{n}/{count}", str(sum(range(count))), f"{n}/{count}", str(threads), "self,tcp"] for n in range(count)]


def test_ranks_run_under_mpiexec_on_this_machine(project, program):
    assert ranks_of(Bench(SiteUnderTest("local", list), project.folder), program, 3) == expected(3)


def test_the_profiles_launcher_is_found_after_setup(project, program):
    project.write("bin/launch", '#!/bin/sh\necho "$1 $2 $3" > launched; shift; exec mpiexec "$@"').chmod(0o755)
    bench = Bench(SiteUnderTest("local", list, {"mpi_launcher": "launch --site"}), project.folder)
    assert ranks_of(bench, program, 2, setup="PATH=$PWD/bin:$PATH") == expected(2)
    assert bench.lines("launched") == ["--site -n 2"]


def test_a_rank_that_fails_fails_the_task(project, program):
    bench = Bench(SiteUnderTest("local", list), project.folder)
    run = bench.submit({"solve": {"command": "[ $SUBMIT_RANK = 0 ] && sleep 600", "mpi": 2}})
    assert bench.finish(run, "failed").nodes["solve"].task(0).reason == "exit"


def test_ranks_get_the_signal_for_a_checkpoint(project, program):
    bench = Bench(SiteUnderTest("local", list), project.folder)
    command = 'f={{ out }}/$SUBMIT_RANK; trap \'touch "$f"; exit\' USR1; until [ -e "$f" ]; do sleep 0.05; done'
    node = {"command": command, "mpi": 2, "resources": {"time": "1m"}, "checkpoint": {"before": "56s"}}
    assert bench.finish(bench.submit({"solve": node})).nodes["solve"].attempts(0)[0].reason == "checkpointed"


@pytest.mark.cluster
def test_an_mpi_job_spans_two_hosts_on_slurm(on_slurm, program):
    rows = ranks_of(on_slurm, program, {"ranks": 3, "hosts": 2}, resources={"slots": 2})
    assert [row[:-1] for row in rows] == expected(3, threads=2)
    assert len({row[-1] for row in rows}) == 2


@pytest.mark.cluster
def test_the_users_mpi_plugin_reaches_a_retry_on_slurm(on_slurm, monkeypatch):
    monkeypatch.setenv("SLURM_MPI_TYPE", "pmi2")
    command = "[ $SUBMIT_ATTEMPT = 2 ]; echo $SUBMIT_RANK ${PMI_FD:+pmi2} ${PMIX_RANK:+pmix} >> trace"
    on_slurm.finish(on_slurm.submit({"solve": {"command": command, "mpi": 2, "retries": 1}}))
    assert sorted(on_slurm.lines()) == ["0 pmi2", "1 pmi2"]


@pytest.mark.cluster
def test_ranks_share_a_host_on_grid_engine(on_sge, program):
    assert ranks_of(on_sge, program, {"ranks": 2, "hosts": 2}) == expected(2)


@pytest.mark.cluster
def test_ranks_share_a_host_on_htcondor(condor, condor_folder, program):
    assert ranks_of(Bench(condor.site(), condor_folder), program, 2) == expected(2)

import shutil

import pytest

from submitter.testing import SiteUnderTest, eventually

from .cluster import Cluster, free_ports, require

HOSTS = ("ws01", "rr01", "rs01", "gpu01", "gpu02")


class Slurm(Cluster):
    def __init__(self, **knobs):
        self.check_requirements()
        super().__init__("slurm.sh", BASE_PORT=free_ports(7), **{"ENFORCE_MEMORY": 1, **knobs})
        self.programs = {name: shutil.which(name) for name in ("sbatch", "squeue", "scancel", "scontrol", "sinfo")}

    @staticmethod
    def check_requirements():
        require("slurmctld", "slurmrestd", "munged", script="slurm.sh")

    def run(self, program, *arguments):
        """The real command, whatever a test has put on the PATH."""
        return super().run(self.programs[program], *arguments)

    def queue(self, columns="%i %j %T"):
        """A line for each element, sorted: how Slurm groups and orders them changes with its scheduling passes."""
        return sorted(self.run("squeue", "--noheader", "--array", f"--format={columns}").splitlines())

    def history(self, run, columns="%j"):
        """A line for each array element that the run ever had."""
        lines = self.run("squeue", "--noheader", "--array", "--states=all", f"--format=%k|{columns}").splitlines()
        return [line.split("|", 1)[1] for line in lines if run.id in line]

    def drain_jobs(self):
        eventually(lambda: not (self.run("scancel", "--user=root") or self.queue()), "an empty queue")

    def drain(self):
        self.run("scancel", "--partition=main")
        self.wait_until_empty()
        eventually(lambda: set(self.run("sinfo", "--noheader", "--format=%T").split()) <= {"idle", "planned"}, "hosts")

    def wait_until_empty(self):
        """A cancelled job stays listed while its host cleans up."""
        eventually(lambda: not self.queue(), "an empty queue")

    def site(self, **options):
        return SiteUnderTest("slurm", self.queue, {"grace_s": 1, "poll_s": 0.5, **options}, HOSTS, ("gpu01", "gpu02"))


@pytest.fixture(scope="session")
def slurm_cluster():
    with Slurm() as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster, monkeypatch):
    yield slurm_cluster.use(monkeypatch)
    slurm_cluster.drain()

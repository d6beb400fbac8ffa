import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from submitter.testing import SiteUnderTest, eventually

from .cluster import Cluster, free_ports, require
from .environment import make_environment

HOSTS = ("ws01", "rs01", "gpu01")
ROOTFS = os.environ.get("CONDOR_ROOTFS", "/var/tmp/dag-submitter-condor")


class Condor(Cluster):
    def __init__(self, **knobs):
        require(f"{ROOTFS}/usr/sbin/condor_master", script="condor.sh")
        super().__init__("condor.sh", CONDOR_PORT=free_ports(1), **knobs)
        self.python = make_environment(self.folder / "python")

    def run(self, program, *arguments):
        """The real command, whatever a test has put on the PATH."""
        return super().run(self.folder / "bin" / program, *arguments)

    def jobs(self, constraint, *attributes, program="condor_q"):
        return self.run(program, "-constraint", constraint, "-af", *attributes).splitlines()

    def queue(self):
        return self.jobs("true", "ClusterId", "JobBatchName", "JobStatus")

    def drain(self):
        def is_empty():
            subprocess.run([self.folder / "bin/condor_rm", "-all"], capture_output=True)
            return not self.queue()

        eventually(is_empty, "the test pool to drain")

    def site(self, **options):
        options = {"grace_s": 1, "poll_s": 0.5, "python": self.python, **options}
        return SiteUnderTest("htcondor", self.queue, options, HOSTS, ("gpu01",), python=self.python)


@pytest.fixture(scope="session")
def condor_pool():
    with Condor() as pool:
        yield pool


@pytest.fixture
def condor(condor_pool, monkeypatch):
    yield condor_pool.use(monkeypatch)
    condor_pool.drain()


@contextmanager
def shared_folder(pool, monkeypatch):
    """Tests run as root and jobs as the pool's user, and each must write in what the other has made."""
    folder = Path(tempfile.mkdtemp(dir=pool.folder))
    folder.chmod(0o777)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    before = os.umask(0)
    try:
        yield folder
    finally:
        os.umask(before)


@pytest.fixture
def condor_folder(condor, monkeypatch):
    with shared_folder(condor, monkeypatch) as folder:
        yield folder

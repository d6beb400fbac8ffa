"""A strict Slurm site, used as its ordinary user: see site.sh."""

import json
import os
import pwd
import subprocess
import tempfile
from pathlib import Path

import pytest

from submitter.testing import eventually
from tests.helpers import Project

from .cluster import Cluster, free_ports, require
from .environment import make_environment

ROOTFS = os.environ.get("SITE_ROOTFS", "/var/tmp/dag-submitter-site")
USER, COLLEAGUE = "siteuser", "siteuser-colleague"


class Site(Cluster):
    def __init__(self, **knobs):
        self.check_requirements()
        super().__init__("site.sh", BASE_PORT=free_ports(31), SITE_USER=USER, **knobs)
        self.python = make_environment(self.folder / "python")

    @staticmethod
    def check_requirements():
        require(f"{ROOTFS}/usr/sbin/slurmdbd", script="site.sh")

    def run(self, program, *arguments):
        """Run one of Slurm's commands as root."""
        return super().run(self.folder / "bin" / program, *arguments)

    def queue(self, columns="%i %j %T"):
        return sorted(self.run("squeue", "--noheader", "--array", f"--format={columns}").splitlines())

    def history(self, run_id, columns):
        """By node: the columns of each array element that the run ever had."""
        found = {}
        for line in self.run("squeue", "--noheader", "--array", "--states=all", f"--format=%j {columns}").splitlines():
            name, *values = line.split()
            if run_id in name:
                found.setdefault(name.split(".")[1], []).append(tuple(values))
        return found

    def drain(self):
        eventually(lambda: not (self.run("scancel", "--account=film") or self.queue()), "an empty queue")

    def token(self, user=USER):
        return self.run("scontrol", "token", f"username={user}", "lifespan=3600").strip().partition("=")[2]

    def project(self):
        """A folder that the user owns and the colleague can write in."""
        folder = Path(tempfile.mkdtemp(dir=self.folder / "work"))
        os.chown(folder, *pwd.getpwnam(USER)[2:4])
        folder.chmod(0o777)
        return SiteProject(self, folder, USER)


class SiteProject(Project):
    """A project whose commands an ordinary user runs, with the variables in `env`."""

    def __init__(self, site, folder, user):
        super().__init__(folder)
        self.site, self.user = site, pwd.getpwnam(user)
        self.program = [site.python, "-m", "submitter"]
        path = f"{site.folder}/bin:/usr/local/bin:/usr/bin:/bin"
        self.env = {"PATH": path, "SLURM_CONF": site.env["SLURM_CONF"], "HOME": f"{folder}/.home-{user}", "USER": user}

    def as_colleague(self):
        return SiteProject(self.site, self.folder, COLLEAGUE)

    @property
    def process_options(self):
        return {"env": self.env, "user": self.user.pw_uid, "group": self.user.pw_gid, "extra_groups": [], "umask": 0}

    def execute(self, *argv):
        return subprocess.run(argv, cwd=self.folder, capture_output=True, text=True, **self.process_options)

    def use_rest(self):
        """Write `rest.json`, a profile that names only the server."""
        self.env["SLURM_JWT"] = self.site.token(self.user.pw_name)
        options = {"url": self.site.env["SLURMRESTD_URL"], "worker_commands": f"{self.site.folder}/bin"}
        return self.write("rest.json", {"engine": "slurm-rest", "options": options})

    def init(self, engine="slurm"):
        """Have `init` write the profile, and use it from now on."""
        self.cli("init", "--profile", "--engine", self.use_rest() if engine == "slurm-rest" else engine)
        self.env["SUBMIT_ENGINE"] = "profile.yaml"
        return self

    def until(self, condition, what="a state"):
        def reached():
            status = json.loads(self.execute(*self.program, "status", "--json").stdout)
            if not condition(status) and status["state"] in ("succeeded", "failed", "cancelled", "stalled"):
                pytest.fail(f"the run stopped before {what}:\n{self.cli('explain').stdout}")
            return condition(status) and status

        return eventually(reached, what, pause_s=0.5)

    def finish(self, state="succeeded"):
        """Wait for the run's end without helping it, and for its jobs to leave the queue."""
        status = self.until(lambda status: status["state"] == state, "its end")
        eventually(lambda: not any(status["run"] in line for line in self.site.queue()), "an empty queue")
        return self.json("status")


@pytest.fixture(scope="session")
def site_cluster():
    with Site() as cluster:
        yield cluster


@pytest.fixture
def at_site(site_cluster):
    yield site_cluster.project()
    site_cluster.drain()

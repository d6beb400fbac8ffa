import re
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

import pytest

from submitter.testing import Bench, SiteUnderTest, eventually
from tests.helpers import Project

from .cluster import Cluster, require
from .environment import make_environment

HOSTS = ("ws01", "rs01", "gpu01")


class Grid(Cluster):
    def __init__(self):
        require("sge_qmaster", "sge_execd", "ip", script="sge.sh")
        super().__init__("sge.sh")

    def run(self, program, *arguments):
        """The real command, whatever a test has put on the PATH."""
        return super().run(self.folder / "bin" / program, *arguments)

    def jobs(self):
        """An XML element for each live array element."""
        return list(ElementTree.fromstring(self.run("qstat", "-xml", "-u", "*", "-r", "-g", "d")).iter("job_list"))

    def queue(self):
        return [" ".join(job.findtext(tag, "") for tag in ("JB_job_number", "JB_name", "state")) for job in self.jobs()]

    @contextmanager
    def configured(self, what, pattern, replacement):
        """Edits the `conf`, the `complexes` or the `queue` for a while."""
        show, modify = {"conf": ("-sconf", "-Mconf"), "complexes": ("-sc", "-Mc"), "queue": ("-sq all.q", "-Mq")}[what]
        before, path = self.run("qconf", *show.split()), self.folder / "global"

        def load(text):
            path.write_text(text)
            self.run("qconf", modify, path)

        load(re.sub(pattern, replacement, before, flags=re.MULTILINE))
        try:
            yield
        finally:
            self.drain()
            load(before)

    @contextmanager
    def added(self, what, **attributes):
        """Adds a parallel environment (`p`) or a project (`prj`) for a while. Its name comes first."""
        (path := self.folder / "object").write_text("".join(f"{key} {value}\n" for key, value in attributes.items()))
        self.run("qconf", f"-A{what}", path)
        try:
            yield
        finally:
            self.drain()
            self.run("qconf", f"-d{what}", next(iter(attributes.values())))

    @cached_property
    def python(self):
        return make_environment(self.folder / "python")

    def project_of(self, user, folder=None):
        """A project whose commands an ordinary user runs, in a folder of root's that anyone can write in."""
        project = Project(folder or Path(tempfile.mkdtemp(dir=self.folder)))
        project.folder.chmod(0o777)
        project.program = [self.folder / "bin/qas", user, self.python, "-m", "submitter"]
        env = {**self.env, "HOME": f"{project.folder}/.home-{user}"}
        project.process_options = {"env": env, "umask": 0}
        return project

    def drain(self):
        def is_empty():
            with suppress(subprocess.CalledProcessError):
                self.run("qdel", "-u", "*")
            return not self.queue()

        eventually(is_empty, "the test cluster to drain")

    def site(self, **options):
        return SiteUnderTest("sge", self.queue, {"grace_s": 1, "poll_s": 0.5, **options}, HOSTS, ("gpu01",))


@pytest.fixture(scope="session")
def sge_cluster():
    with Grid() as cluster:
        yield cluster


@pytest.fixture
def sge(sge_cluster, monkeypatch):
    yield sge_cluster.use(monkeypatch)
    sge_cluster.drain()


@pytest.fixture
def on_sge(sge, project):
    return Bench(sge.site(), project.folder)

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY


class Environment:
    """A fresh virtual environment, used from a folder outside the checkout."""

    def __init__(self, folder, requirement, variables=None, name="a venv"):
        self.folder, self.python = folder, folder / name / "bin/python"
        self.variables = variables or {}
        subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
        self.run("pip", "install", "--quiet", "--no-compile", requirement)

    def run(self, *argv, code=0, cwd=None):
        env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
        env.update(self.variables)
        env["PATH"] = f"{self.python.parent}:{os.defpath}"
        env["PIP_CONSTRAINT"] = (REPOSITORY / "constraints.txt").as_uri()
        done = subprocess.run(argv, cwd=cwd or self.folder, env=env, capture_output=True, text=True)
        assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stdout + done.stderr
        return done

    def check_the_demo(self):
        self.run("sh", "-c", "submit init demo && submit demo/pipeline.json")
        assert "Hello, Venus!" in (self.folder / "demo/.submit/latest/gather/all.txt").read_text()

    def suggested_install(self, *argv, extra):
        """Run a command that lacks an extra, and return the install command from its error message."""
        _, found, command = self.run(*argv, code=2).stderr.partition(f"Install the {extra} extra: ")
        assert found
        return command.strip()


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A copy of the working tree, because a build leaves files in the tree that it builds."""
    ignored = [line.rstrip("/") for line in (REPOSITORY / ".gitignore").read_text().split()]
    copy = tmp_path_factory.mktemp("source") / "dag-submitter"
    return shutil.copytree(REPOSITORY, copy, ignore=shutil.ignore_patterns(".git", *ignored))


@pytest.fixture(scope="session")
def built(source, tmp_path_factory):
    """The folder of the sdist, and of the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, source], check=True)
    return folder


@pytest.fixture(scope="session")
def wheel(built):
    return next(built.glob("*.whl"))

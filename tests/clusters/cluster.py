"""Starts and stops a real, throw-away cluster through one of the scripts here."""

import os
import random
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest


def require(*programs, script):
    if os.geteuid() != 0:
        pytest.skip("a test cluster needs root")
    for program in programs:
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
            pytest.skip(f"{program} is not installed; run tests/clusters/{script} install")


def free_ports(count):
    """The first of some consecutive ports. Each test process has a range of its own, below the ephemeral ones."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 16
    while True:
        first = 12000 + 1000 * worker + 10 * random.SystemRandom().randrange(97)
        try:
            with ExitStack() as sockets:
                for port in range(first, first + count):
                    sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
        except OSError:
            continue
        return first


class Cluster:
    def __init__(self, script, **knobs):
        self.script = Path(__file__).with_name(script)
        # Daemons run as other users, who cannot enter pytest's folders.
        self.folder = Path(tempfile.mkdtemp(prefix="cluster-"))
        self.folder.chmod(0o755)
        self.knobs = {name: str(value) for name, value in knobs.items()}
        self.env = {}

    def control(self, action):
        done = subprocess.run(
            [self.script, action, self.folder], env=os.environ | self.knobs, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def __enter__(self):
        self.control("up")
        shown = subprocess.check_output(["bash", "-c", '. "$0" && env -0', self.folder / "env.sh"], text=True)
        variables = dict(entry.split("=", 1) for entry in shown.split("\0") if entry)
        self.env = {
            name: value
            for name, value in variables.items()
            if name in (self.folder / "env.sh").read_text() and len(name) > 3
        }
        return self

    def __exit__(self, *_):
        self.control("down")
        shutil.rmtree(self.folder)

    def use(self, monkeypatch):
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        return self

    def run(self, *argv):
        return subprocess.run(
            argv, env={"PATH": os.environ["PATH"], **self.env}, capture_output=True, text=True, check=True, cwd="/"
        ).stdout

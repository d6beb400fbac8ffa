import subprocess

import pytest

from submitter.testing import EngineConformance, SiteUnderTest


def queue():
    lines = subprocess.check_output(["tsp", "-l"], text=True).splitlines()
    return [line for line in lines if " finished " not in line]


class TestSpooler(EngineConformance):
    @pytest.fixture
    def site(self, tmp_path_factory, monkeypatch):
        monkeypatch.setenv("TS_SOCKET", str(tmp_path_factory.mktemp("tsp") / "socket"))
        subprocess.run(["tsp", "-S", "8"], check=True)
        options = {"poll_s": 0.2, "grace_s": 1}
        yield SiteUnderTest("spooler", queue, options, enforces_memory=False, grants_slot_ranges=False)
        subprocess.run(["tsp", "-K"], check=True)

"""The conformance suite for a strict site. `test_site_conformance.py` runs this as that site's ordinary user."""

import json
import os
import subprocess

import pytest

from submitter.testing import EngineConformance, SiteUnderTest


def queue():
    env = {name: value for name, value in os.environ.items() if name != "SLURM_JWT"}
    return subprocess.check_output(["squeue", "--noheader", "--format=%j"], env=env, text=True).splitlines()


class TestSite(EngineConformance):
    @pytest.fixture
    def site(self):
        with open("site.json") as file:
            return SiteUnderTest(queue=queue, hosts=("cn01", "cn02"), gpu_hosts=("gpu01",), **json.load(file))

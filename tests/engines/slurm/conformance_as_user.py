"""The conformance suite for a strict site. `test_site_conformance.py` runs this as that site's ordinary user."""

import json
import os
import subprocess
import sys

import pytest

from submitter.testing import EngineConformance, SiteUnderTest, after


def queue():
    env = {name: value for name, value in os.environ.items() if name != "SLURM_JWT"}
    return subprocess.check_output(["squeue", "--noheader", "--format=%j"], env=env, text=True).splitlines()


class TestSite(EngineConformance):
    @pytest.fixture
    def site(self):
        with open("site.json") as file:
            return SiteUnderTest(queue=queue, hosts=("cn01", "cn02"), gpu_hosts=("gpu01",), **json.load(file))

    def test_the_kernel_ends_only_the_task_that_fills_a_bundle(self, bench):
        # With no limit of its own, only the job's control group stops it.
        hog = {"command": [sys.executable, "-c", "held = bytearray(b'x') * (2 << 30)"]}
        calm = {"command": after("gate"), "resources": {"memory": "50M"}}
        run = bench.submit({"hog": hog, "calm": calm}, {"defaults": {"cpu": "none", "ram": "none"}}, bundle=True)
        bench.until(run, lambda status: status.nodes["hog"].state == "failed")
        bench.open()
        tasks = [node.task(0) for node in bench.finish(run, "failed").nodes.values()]
        assert [(task.reason, task.attempts, task.job) for task in tasks] == [
            ("out_of_memory", 1, tasks[0].job),
            (None, 1, tasks[0].job),
        ]

"""Runs the conformance suite as an ordinary user of the strict site, with the profile that `init` writes there."""

import os
import shutil
from pathlib import Path

import pytest
import yaml

from submitter.testing import EngineConformance
from tests.clusters.site import Site

pytestmark = [pytest.mark.cluster, pytest.mark.parametrize("engine", ["slurm", "slurm-rest"])]
OUT_OF_MEMORY = "test_out_of_memory_is_retried_with_twice_the_memory"


def run_as_user(project, engine, test, enforces_memory=False):
    profile = yaml.safe_load((project.init(engine).folder / "profile.yaml").read_text())
    options = {**profile.pop("options"), "grace_s": 1, "poll_s": 0.5}
    site = {"engine": engine, "options": options, "profile": profile, "enforces_memory": enforces_memory}
    project.write("site.json", site)
    suite = shutil.copy(Path(__file__).with_name("conformance_as_user.py"), project.folder)
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    done = project.execute(project.site.python, "-m", "pytest", "--basetemp=tmp", f"{suite}::TestSite::{test}")
    assert " 1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("test", [name for name in vars(EngineConformance) if name.startswith("test_")])
def test_conformance(at_site, engine, test):
    run_as_user(at_site, engine, test)


def test_out_of_memory_under_cgroups(engine):
    Site.check_requirements()
    if not os.access("/sys/fs/cgroup/memory", os.W_OK):
        pytest.skip("this machine has no writable cgroup v1 memory controller")
    with Site(CGROUP=1) as site:
        run_as_user(site.project(), engine, OUT_OF_MEMORY, enforces_memory=True)
        run_as_user(site.project(), engine, "test_the_kernel_ends_only_the_task_that_fills_a_bundle")

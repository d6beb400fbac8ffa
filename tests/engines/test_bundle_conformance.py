"""The conformance suite, with bundles turned on in the profile.

Slurm runs all of it. The other engines run the tests in which the scheduler has a part, or all with FULL_CONFORMANCE=1.
"""

import os
from dataclasses import replace

import pytest

from submitter.testing import EngineConformance
from tests.engines.slurm.test_rest import rest_site  # noqa: F401

pytestmark = pytest.mark.cluster
SCHEDULER_TESTS = (
    "test_slot_range",
    "test_placement",
    "test_a_killed_runner_is_lost_and_retried",
    "test_out_of_memory_is_retried_with_twice_the_memory",
    "test_pause_lets_running_tasks_finish",
    "test_cancel_and_resume",
    "test_two_people_retry_skip_and_update_at_once",
    "test_awkward_text",
    "test_tasks_inherit_the_environment_but_it_is_not_stored",
)
_LEFT_OUT = [name for name in vars(EngineConformance) if name.startswith("test_") and name not in SCHEDULER_TESTS]
Conformance = type(
    "Conformance", (EngineConformance,), {} if os.environ.get("FULL_CONFORMANCE") else dict.fromkeys(_LEFT_OUT)
)


def with_bundles(site):
    return replace(site, profile={**site.profile, "bundle": {"slots": 4, "time": "20m"}})


class TestSlurm(EngineConformance):
    @pytest.fixture
    def site(self, slurm):
        return with_bundles(slurm.site())


class TestSlurmRest(Conformance):
    @pytest.fixture
    def site(self, rest_site):  # noqa: F811
        return with_bundles(rest_site)


class TestGridEngine(Conformance):
    @pytest.fixture
    def site(self, sge):
        return with_bundles(sge.site())


class TestHTCondor(Conformance):
    @pytest.fixture
    def site(self, condor):
        return with_bundles(condor.site())

    @pytest.fixture
    def folder(self, condor_folder):
        return condor_folder

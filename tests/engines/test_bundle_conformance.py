"""The conformance suite, with bundles turned on in the profile."""

from dataclasses import replace

import pytest

from submitter.testing import EngineConformance
from tests.engines.slurm.test_rest import rest_site  # noqa: F401

pytestmark = pytest.mark.cluster


def with_bundles(site):
    return replace(site, profile={**site.profile, "bundle": {"slots": 4, "time": "20m"}})


class TestSlurm(EngineConformance):
    @pytest.fixture
    def site(self, slurm):
        return with_bundles(slurm.site())


class TestSlurmRest(EngineConformance):
    @pytest.fixture
    def site(self, rest_site):  # noqa: F811
        return with_bundles(rest_site)


class TestGridEngine(EngineConformance):
    @pytest.fixture
    def site(self, sge):
        return with_bundles(sge.site())


class TestHTCondor(EngineConformance):
    @pytest.fixture
    def site(self, condor):
        return with_bundles(condor.site())

    @pytest.fixture
    def folder(self, condor_folder):
        return condor_folder

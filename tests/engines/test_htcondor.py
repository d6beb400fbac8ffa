import pytest

from submitter.testing import EngineConformance
from tests.clusters.condor import condor, condor_folder, condor_pool  # noqa: F401

pytestmark = pytest.mark.cluster


class TestHTCondor(EngineConformance):
    @pytest.fixture
    def site(self, request):
        return request.getfixturevalue("condor").site()

    @pytest.fixture
    def folder(self, request):
        return request.getfixturevalue("condor_folder")

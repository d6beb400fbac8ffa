import shutil

import pytest

from submitter.testing import Bench, EngineConformance
from tests.clusters.condor import condor, condor_folder, condor_pool  # noqa: F401
from tests.gnn_example import check_cora
from tests.helpers import Project

pytestmark = pytest.mark.cluster


class TestHTCondor(EngineConformance):
    @pytest.fixture
    def site(self, condor):  # noqa: F811
        return condor.site()

    @pytest.fixture
    def folder(self, condor_folder):  # noqa: F811
        return condor_folder


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_gnn_example_reaches_its_accuracy_on_cora(condor, condor_folder, shared_data):  # noqa: F811
    cora = shutil.copytree(shared_data("cora"), condor_folder / "cora")
    check_cora(Project(condor_folder), cora, Bench(condor.site(), condor_folder).profile())

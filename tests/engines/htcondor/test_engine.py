import shutil

import pytest

from submitter.testing import Bench, EngineConformance
from tests.engines.cora import accuracy_on_cora
from tests.helpers import Project

pytestmark = pytest.mark.cluster


class TestHTCondor(EngineConformance):
    @pytest.fixture
    def site(self, condor):
        return condor.site()

    @pytest.fixture
    def folder(self, condor_folder):
        return condor_folder


@pytest.mark.slow
def test_the_gnn_example_reaches_its_accuracy_on_cora(condor, condor_folder, shared_data):
    cora = shutil.copytree(shared_data("cora"), condor_folder / "cora")
    assert accuracy_on_cora(Project(condor_folder), cora, Bench(condor.site(), condor_folder).profile()) >= 0.8

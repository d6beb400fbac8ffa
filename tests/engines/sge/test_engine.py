import pytest

from submitter.testing import EngineConformance
from tests.engines.cora import accuracy_on_cora

pytestmark = pytest.mark.cluster


class TestGridEngine(EngineConformance):
    @pytest.fixture
    def site(self, sge):
        return sge.site()


@pytest.mark.slow
def test_the_gnn_example_reaches_its_accuracy_on_cora(sge, project, shared_data):
    assert accuracy_on_cora(project, shared_data("cora"), "sge") >= 0.8

# ruff: noqa: F811
import pytest

from submitter.testing import EngineConformance
from tests.clusters.sge import sge, sge_cluster  # noqa: F401
from tests.gnn_example import check_cora

pytestmark = pytest.mark.cluster


class TestGridEngine(EngineConformance):
    @pytest.fixture
    def site(self, sge):
        return sge.site()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_gnn_example_reaches_its_accuracy_on_cora(sge, project, shared_data):
    check_cora(project, shared_data("cora"), "sge")

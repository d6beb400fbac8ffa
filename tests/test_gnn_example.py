import pytest

from tests.gnn_example import check_cora


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", pytest.param("slurm", marks=pytest.mark.cluster)])
def test_cora_accuracy_and_reuse(project, shared_data, request, engine):
    if engine != "local":
        request.getfixturevalue(engine)
    submit, accuracies = check_cora(project, shared_data("cora"), engine)
    assert submit("seed=0") == (accuracies[0], [])
    assert submit("seed=0", "learning_rate=0.02")[1] == ["train"]

import json
from pathlib import Path
from statistics import mean

import pytest

from tests.helpers import REPOSITORY

EXAMPLE = REPOSITORY / "examples/gnn/pipeline.json"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", ["local", pytest.param("slurm", marks=pytest.mark.cluster)])
def test_cora_accuracy_and_reuse(project, shared_data, request, engine):
    if engine != "local":
        request.getfixturevalue(engine)

    def submit(*settings):
        flags = [word for setting in (f"data={shared_data('cora')}", *settings) for word in ("--set", setting)]
        status = project.json(EXAMPLE, "--engine", engine, "--wait", "--work", "work", *flags)
        metrics = json.loads((Path(status["nodes"]["train"]["out"]) / "metrics.json").read_text())
        ran = [name for name, node in status["nodes"].items() if not all(task["reused"] for task in node["tasks"])]
        return metrics["test_accuracy"], ran

    accuracies = [submit(f"seed={seed}")[0] for seed in range(3)]
    print(engine, accuracies)
    assert mean(accuracies) >= 0.805
    assert submit("seed=0") == (accuracies[0], [])
    assert submit("seed=0", "learning_rate=0.02")[1] == ["train"]

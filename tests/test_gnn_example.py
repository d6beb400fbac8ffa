import json
from pathlib import Path

import pytest

from tests.engines.cora import EXAMPLE


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", pytest.param("slurm", marks=pytest.mark.cluster)])
def test_cora_accuracy_and_reuse(project, shared_data, request, engine):
    """One seed is enough here, since tests/stages/test_stages.py checks the mean over three."""
    if engine != "local":
        request.getfixturevalue(engine)

    def submit(*settings):
        flags = [word for setting in (f"data={shared_data('cora')}", *settings) for word in ("--set", setting)]
        status = project.json(EXAMPLE, "--engine", engine, "--wait", "--work", "work", *flags)
        metrics = json.loads((Path(status["nodes"]["train"]["out"]) / "metrics.json").read_text())
        ran = [name for name, node in status["nodes"].items() if not all(task["reused"] for task in node["tasks"])]
        return metrics["test_accuracy"], ran

    accuracy, _ = submit()
    assert accuracy >= 0.8
    assert submit() == (accuracy, [])
    assert submit("learning_rate=0.02")[1] == ["train"]

import json
from pathlib import Path
from statistics import mean

from tests.helpers import REPOSITORY

EXAMPLE = REPOSITORY / "examples/gnn/pipeline.json"


def check_cora(project, cora, engine, example=EXAMPLE):
    """Runs the example for three seeds. Returns a function that runs it again, and the accuracies."""

    def submit(*settings):
        flags = [word for setting in (f"data={cora}", *settings) for word in ("--set", setting)]
        status = project.json(example, "--engine", engine, "--wait", "--work", "work", *flags)
        metrics = json.loads((Path(status["nodes"]["train"]["out"]) / "metrics.json").read_text())
        ran = [name for name, node in status["nodes"].items() if not all(task["reused"] for task in node["tasks"])]
        return metrics["test_accuracy"], ran

    accuracies = [submit(f"seed={seed}")[0] for seed in range(3)]
    print(accuracies)
    assert mean(accuracies) >= 0.805
    return submit, accuracies

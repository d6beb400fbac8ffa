import json
from pathlib import Path

from tests.helpers import REPOSITORY

EXAMPLE = REPOSITORY / "examples/gnn/pipeline.json"


def accuracy_on_cora(project, cora, engine):
    """Run the GNN example with one seed, and return its accuracy. Other tests cover the spread over seeds."""
    status = project.json(EXAMPLE, "--engine", engine, "--wait", "--work", "work", "--set", f"data={cora}")
    return json.loads(Path(status["nodes"]["train"]["out"], "metrics.json").read_text())["test_accuracy"]

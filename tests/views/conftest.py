import shutil

import pytest

MARKUP = '<img src=x onerror=alert(1)> "é" & </svg>'


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture
def failed_run(project):
    """Every name and log holds markup."""
    command = """echo "$SUBMIT_NODE"; echo "<svg xmlns='http://www.w3.org/2000/svg'/>" > {{ out }}/plot.svg
        [ $SUBMIT_CHUNK = 0 ]"""
    nodes = {
        "first": {"command": "true", "cpu": "intensive"},
        MARKUP: {"command": command, "needs": "first", "chunks": ["=1+1", "@x"], "retries": 1},
        "last": {"command": "true", "needs_each": MARKUP},
    }
    project.pipeline(nodes, name=MARKUP)
    return project.run("--label", MARKUP, "--slots", 4, code=1)["run"]

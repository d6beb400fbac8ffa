"""The status JSON is written in pieces, to the terminal, the `finally` command and the dashboard's clients."""

import json
import resource
import subprocess
from urllib.request import Request, urlopen

import pytest

from tests.dashboard.conftest import Dashboard
from tests.helpers import SUBMIT

MANY = 400_000
"""As one document, this many tasks take about 400 MB."""


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (200 << 20, 200 << 20))


def fetch_status(dashboard):
    return urlopen(Request(f"{dashboard.base}/api/runs/1", headers={"Authorization": f"Bearer {dashboard.token}"}))


@pytest.fixture
def large(project):
    """A run that fails at once, with many blocked tasks."""
    nodes = {"first": {"command": "false"}, "many": {"command": "true", "chunks": MANY, "needs": ["first"]}}
    project.pipeline(nodes, **{"finally": "tr -cd '{' | wc -c > objects"})
    return project


def test_every_reader_gets_the_text_of_the_whole_document(project):
    project.write("rows.csv", 'name,note\na,"]}"\nb,é\n')
    blocked = {f"n{count}": {"command": "true", "chunks": count, "needs": ["bad"]} for count in (0, 500, 501, 1500)}
    nodes = {"bad": {"command": "false"}, 'é "rows"': {"command": "true", "chunks": {"table": "rows.csv"}}, **blocked}
    project.pipeline(nodes, **{"finally": "cat > seen"})
    printed = project.cli("pipeline.json", "--json", code=1).stdout
    whole = project.latest().status().to_json()
    assert printed == project.cli("status", "--json").stdout == json.dumps(whole) + "\n"
    assert project.lines("seen") == [json.dumps(whole)]
    with fetch_status(Dashboard(project)) as reply:
        assert reply.headers["Content-Type"] == "application/json"
        assert reply.read().decode() == json.dumps(whole, separators=(",", ":")) + "\n"


@pytest.mark.slow
def test_a_large_status_fits_in_little_memory(large):
    large.cli("pipeline.json", code=1, preexec_fn=cap_memory)
    assert int(large.lines("objects")[0]) > 2 * MANY
    printed = large.cli("status", "--json", preexec_fn=cap_memory).stdout
    assert printed.count('"chunk"') == MANY + 1 and printed.endswith("]}}}\n")

    dashboard = Dashboard(large)
    with fetch_status(dashboard) as reply:
        assert reply.read().count(b'"chunk"') == MANY + 1
    with open(f"/proc/{large.started[-1].pid}/status") as server:
        assert next(int(line.split()[1]) for line in server if line.startswith("VmHWM")) < 200 << 10


def test_a_closed_pipe_is_quiet(project):
    project.pipeline({"bad": {"command": "false"}, "many": {"command": "true", "chunks": 5000, "needs": ["bad"]}})
    project.cli("pipeline.json", code=1)
    argv = ["bash", "-c", '"$0" status --json | head -c 7', SUBMIT]
    done = subprocess.run(argv, cwd=project.folder, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ('{"run":', "")

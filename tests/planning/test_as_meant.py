"""Paths, variables, lists and numbers mean what they would in a shell or in JSON."""

import pytest

from submitter import InputError, Pipeline
from submitter.testing import TRACE

LONG = "x" * 150_000


def run(project, node, state="succeeded", **top):
    status = Pipeline.load(project.pipeline({"a": node}, **top)).run()
    assert status.state == state, project.latest().explain()
    return status


@pytest.mark.parametrize("path", ["~/ref", "$HOME/ref", "${HOME}/r*", "$DATA/ref", "~/{ref,idx}", "{{ params.glob }}"])
def test_an_input_is_expanded_as_in_the_command(project, monkeypatch, path):
    monkeypatch.setenv("HOME", str(project.folder / "home [1]"))
    project.write("home [1]/idx", "")
    node = {"command": TRACE, "inputs": path, "env": {"DATA": "home [1]"}}
    for text in ("1", "1", "22"):
        project.write("home [1]/ref", text)
        run(project, node, params={"glob": "home*/ref"})
    assert project.lines() == ["a.0"] * 2


@pytest.mark.parametrize(
    ("output", "state"),
    [
        *((path, "succeeded") for path in ("~/made", "{{ out }}/*.bam", "$SUBMIT_OUT/x.{bam,bai}", "lit[1]")),
        *((path, "failed") for path in ("{{ out }}/*.vcf", "{{ out }}/x.{bam,vcf}", "{{ out }}/{{ chunk.item }}")),
    ],
)
def test_so_is_an_output_but_an_item_stays_literal(project, monkeypatch, output, state):
    monkeypatch.setenv("HOME", str(project.folder))
    command = "touch ~/made {{ out }}/x.bam {{ out }}/x.bai 'lit[1]'"
    status = run(project, {"command": command, "outputs": output, "chunks": ["*.bam"]}, state)
    assert [task.reason for task in status.failures()] == ["missing_output"] * (state == "failed")


def test_an_item_in_an_input_is_no_glob(project):
    project.write("a.txt", "")
    with pytest.raises(InputError, match="nothing is there"):
        run(project, {"command": "true", "inputs": "{{ chunk.item }}.txt", "chunks": ["*"]})


def test_a_variable_can_extend_itself_and_other_text_stays(project, monkeypatch):
    project.write("tools/tool", '#!/bin/sh\necho "$NEWPATH|$FLAGS|$PRICE"').chmod(0o755)
    monkeypatch.setenv("FLAGS", "-g")
    env = {"PATH": "tools:$PATH", "NEWPATH": "lib:${NEWPATH}", "FLAGS": "-O2 $FLAGS", "PRICE": "5$HOME"}
    run(project, {"command": "tool | cat", "env": env})
    assert project.latest().log("a") == "lib|-O2 -g|5$HOME\n"
    env = {"JSONPATH": "$..a[?(@.x==$HOME)][::2]", "S3_PATH": "s3://b/$HOME", "MANPATH": ":~/man:$HOME/more"}
    monkeypatch.setenv("HOME", "/home/me")
    run(project, {"command": ["printenv", *env], "env": env})
    assert project.latest().log("a").split() == [env["JSONPATH"], env["S3_PATH"], ":/home/me/man:/home/me/more"]
    with pytest.warns(UserWarning, match="export DATA="):
        run(project, {"command": "true", "env": {"DATA": "$HOME/data"}})


def test_a_json_list_for_a_null_parameter_is_a_list_where_one_is_due(project):
    nodes = {"a": {"command": "echo {{ params.shots }}", "chunks": {"items": "{{ params.shots }}"}}}
    project.pipeline(nodes, params={"shots": None})
    for value, items in (('["a","b"]', ["a", "b"]), ("[ab]*", ["[ab]*"])):
        assert [task["item"] for task in project.run("--set", f"shots={value}")["nodes"]["a"]["tasks"]] == items
        assert project.latest().log("a") == f"{value}\n"


@pytest.mark.parametrize("name", ["p.yaml", "p.json"])
def test_numbers_in_metadata_are_numbers(project, name):
    text = (
        '{"nodes": {"a": {"command": ["echo", 0.10]}}, "metadata": {"n": [0.00001, 1e-3, 0.10, -2E+2, 3], "t": "0.10"}}'
    )
    (submitted := Pipeline.load(project.write(name, text)).submit()).wait()
    assert (project.latest().metadata, submitted.log("a")) == ({"n": [1e-5, 1e-3, 0.1, -200, 3], "t": "0.10"}, "0.10\n")


@pytest.mark.parametrize("keys", [{}, {"wrapper": "env"}, {"setup": "true"}])
def test_a_long_shell_command_runs(project, keys):
    command = f"echo {LONG} {{{{ chunk.index }}}} | wc -c"
    run(project, {"command": command, **keys}, **{"finally": f"echo {LONG} | wc -c > ended"})
    assert (project.latest().log("a"), project.lines("ended")) == ("150003\n", ["150001"])


@pytest.mark.parametrize(
    ("node", "place"),
    [
        ({"env": {"A": LONG}}, "env.A"),
        ({"env": {"A": "é" * 70_000}}, "env.A"),
        ({"chunks": [LONG]}, "chunks"),
        ({"command": ["echo", LONG]}, "command"),
        ({"command": "echo {{ params.long }}"}, "command"),
    ],
)
def test_a_value_that_no_program_can_be_given_is_refused(project, node, place):
    with pytest.raises(InputError, match=f"nodes.a.{place}: .* over the system's limit"):
        Pipeline.load(project.pipeline({"a": {"command": "true", **node}}, params={"long": LONG})).plan()


def test_a_closed_pipe_is_named_and_its_remedy_works(project):
    command = "seq 2000000 | head -n 1"
    detail = run(project, {"command": command}, "failed").failures()[0].detail
    assert "SIGPIPE" in detail and "`set +o pipefail;`" in detail
    run(project, {"command": f"set +o pipefail; {command}"})

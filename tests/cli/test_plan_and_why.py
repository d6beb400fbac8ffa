import shlex
import subprocess

import pytest

NODES = {
    "prep": {"command": "cat config > {{ out }}/f; echo {{ params.size }} >> {{ out }}/f", "inputs": "config"},
    "render": {
        "command": "cat {{ nodes.prep.out }}/f shots/{{ chunk.item }} > {{ chunk.out }}/frame",
        "chunks": {"items": "{{ params.shots }}"},
        "inputs": "shots/{{ chunk.item }}",
        "publish": {"results/{{ chunk.item }}.txt": "frame"},
    },
    "movie": {
        "command": ["sh", "-c", 'cat "$0"/*/frame > movie.txt', "{{ nodes.render.out }}"],
        "outputs": "movie.txt",
    },
}


@pytest.fixture
def shots(project):
    for name in ("config", "shots/a", "shots/b c", "shots/d"):
        project.write(name, f"{name}\n")
    project.pipeline(NODES, params={"size": 1, "shots": ["a", "b c"], "unused": 0})
    return project


def forecast(project, *args):
    return {
        n["name"]: (n["to_run"], n["reused"], n["why"]) for n in project.json("plan", "pipeline.json", *args)["nodes"]
    }


def test_plan_says_what_would_run_and_writes_nothing(shots):
    assert forecast(shots)["render"] == (2, 0, "it has not run before")
    assert not (shots.folder / ".submit").exists()
    shots.run()
    before = {path: path.lstat().st_mtime_ns for path in shots.folder.rglob("*")}
    assert forecast(shots) == {"prep": (0, 1, None), "render": (0, 2, None), "movie": (0, 1, None)}
    assert forecast(shots, "--set", "size=2") == {
        "prep": (1, 0, "the parameter size changed from 1 to 2"),
        "render": (2, 0, "its prerequisite prep has new results"),
        "movie": (1, 0, "its prerequisite render has new results"),
    }
    assert forecast(shots, "--set", 'shots=["a", "b c", "d"]')["render"] == (1, 2, "the item d is new")
    reordered = forecast(shots, "--set", 'shots=["b c", "a"]')
    assert reordered["render"] == (0, 2, None)
    assert reordered["movie"] == (1, 0, "the list of chunks of its prerequisite render changed")
    assert forecast(shots, "--redo", "render:0")["render"] == (1, 1, "the item a was to be redone")
    assert {path: path.lstat().st_mtime_ns for path in shots.folder.rglob("*")} == before


@pytest.mark.parametrize(
    ("edit", "node", "why"),
    [
        ("echo more >> config", "prep", "the input config changed"),
        ("echo more >> shots/a", "render", "for the item a, the input shots/a changed"),
        ("rm .submit/latest/render/a-*/frame", "render", "/frame is missing"),
        ("echo junk > movie.txt", "movie", "movie.txt has changed"),
        ("sed -i 's/cat config/tac config/' pipeline.json", "prep", "its command or arguments changed"),
    ],
)
def test_plan_and_a_submission_name_what_changed(shots, edit, node, why):
    shots.run()
    subprocess.run(edit, shell=True, cwd=shots.folder, check=True)
    plan = forecast(shots)
    assert (plan[node][0], plan[node][2].endswith(why)) == (1, True)
    assert why in shots.cli("plan", "pipeline.json").stdout
    to_run, reused = (sum(entry[column] for entry in plan.values()) for column in (0, 1))
    line = shots.cli("pipeline.json").stderr.splitlines()[0]
    assert line == f"{to_run} task{'s' * (to_run > 1)} to run, {reused} reused. {node}: {plan[node][2]}."


def test_a_fan_out_is_counted_once_its_list_is_known(project):
    nodes = {
        "list": {"command": "seq 3 > {{ out }}/f"},
        "fan": {"command": "true", "chunks": {"from": "{{ nodes.list.out }}/f"}},
    }
    project.pipeline(nodes)
    assert forecast(project)["fan"][:2] == (None, None)
    project.run()
    assert forecast(project)["fan"] == (0, 3, None)


def test_why_names_the_task_that_made_a_file(shots):
    first = shots.run()
    shots.run("--set", 'shots=["d", "b c", "a"]')
    shots.cli("clean", "--yes")
    (frame,) = shots.folder.glob(".submit/latest/render/b_c-*/frame")
    for path in (frame, frame.resolve(), "results/b c.txt"):
        answer = shots.json("why", path)
        assert (answer["node"], answer["item"], answer["run"]) == ("render", "b c", first["run"])
        assert (answer["params"], answer["inputs"], answer["intact"]) == ({"size": 1}, ["shots/b c"], True)
        assert answer["host"] == first["nodes"]["render"]["tasks"][1]["host"]
    text = frame.read_text()
    frame.unlink()
    subprocess.run(["bash", "-c", answer["command"]], cwd=answer["cwd"], check=True)
    assert frame.read_text() == text
    assert shlex.split(shots.json("why", "movie.txt")["command"])[:2] == ["sh", "-c"]
    assert "item     b c" in shots.cli("why", frame).stdout


def test_why_shows_a_command_as_it_was_written(project):
    project.pipeline({"a": {"command": "echo {{ params.x }} > f", "outputs": "f"}}, params={"x": 1})
    runs = [project.run("--set", f"x={x}")["run"] for x in (1, 2)]
    assert [project.json("why", "f")[key] for key in ("command", "run")] == ["echo 2 > f", runs[1]]
    project.write("f", "edited")
    assert "changed or removed since" in project.cli("why", "f").stdout


@pytest.mark.parametrize("word", ["{{ params.x }}", "'{{ params.x }}'", '"<{{ params.x }}>"', "${{ params.x }}"])
def test_the_command_that_why_shows_makes_the_same_file(project, word):
    project.pipeline({"a": {"command": f"echo {word} > f", "outputs": "f"}}, params={"x": "it's  $HOME"})
    project.run()
    made, answer = (project.folder / "f").read_text(), project.json("why", "f")
    assert answer["command"].startswith("echo ") == (word == "{{ params.x }}")
    subprocess.run(["bash", "-c", "rm f; " + answer["command"]], cwd=answer["cwd"], check=True)
    assert (project.folder / "f").read_text() == made


def test_why_says_what_it_does_not_know(project):
    project.pipeline({"a": {"command": "touch {{ out }}/{{ chunk.index }} undeclared", "chunks": 2}})
    project.run()
    assert [project.json("why", ".submit/latest/a/1")[key] for key in ("node", "chunk", "chunks")] == ["a", None, "0-1"]
    assert "has a record of it" in project.cli("why", "undeclared", code=2).stderr
    assert "no such file" in project.cli("why", "typo", code=2).stderr
    assert "is a folder" in project.cli("why", ".submit", code=2).stderr

import json

import pytest

from submitter import InputError, Pipeline

NODE_ERRORS = [
    ({"comand": "x"}, "nodes.a.comand", "Did you mean 'command'?"),
    ({"command": "x", "needs": ["frist"]}, "nodes.a.needs", "Did you mean 'first'?"),
    ({"command": "x", "cpu": "intensiv"}, "nodes.a.cpu", "Did you mean 'intensive'?"),
    ({"command": "x", "memory": "4G"}, "nodes.a.memory", "under 'resources'"),
    ({"command": "x", "resources": {"memroy": "4G"}}, "resources.memroy", "Did you mean 'memory'?"),
    ({"command": "x", "resources": {"memory": 4}}, "resources.memory", "512M or 4G"),
    ({"command": "x", "resources": {"time": 90}}, "resources.time", "90s"),
    ({"command": "x", "resources": {"time": "01:00"}}, "resources.time", "01:30:00"),
    ({"command": "x", "resources": {"slots": [4, 2]}}, "resources.slots", "[2, 4]"),
    ({"command": "x", "resources": {"slots": 0}}, "resources.slots", "at least 1"),
    ({"command": "x", "resources": {"queue": "a\n#SBATCH --x"}}, "resources.queue", "not one word"),
    ({"command": "x", "retries": -1}, "nodes.a.retries", "greater than or equal to 0"),
    ({"command": "x", "retries": True}, "nodes.a.retries", "whole number"),
    ({"command": "x", "pack": 0}, "nodes.a.pack", "auto"),
    ({"command": "x", "chunks": {"size": 10}}, "nodes.a.chunks", "size with block"),
    ({"command": "x", "chunks": {"itmes": []}}, "chunks.itmes", "Did you mean 'items'?"),
    ({"command": "x", "chunks": {"frames": "10-1"}}, "chunks.frames", "lower end first"),
    ({"command": "x", "chunks": {"frames": "1-999999999999"}}, "chunks.frames", "limit"),
    ({"command": "x", "chunks": 10**12}, "nodes.a.chunks", "limit"),
    ({"command": "x", "chunks": {"from": "{{ out }}/x"}}, "chunks.from", "no value here"),
    ({"command": "x", "chunks": "{{ slots }}"}, "nodes.a.chunks", "only parameters"),
    ({"command": "x", "chunks": 2, "needs_each": "first"}, "needs_each", "2 chunks, but 'first' has 1"),
    ({"command": "{{ chunk.indx }}"}, "nodes.a.command", "Did you mean 'chunk.index'?"),
    ({"command": "{{ params.sede }}"}, "nodes.a.command", "Did you mean 'seed'?"),
    ({"command": "{{ params.unset }}"}, "nodes.a.command", "--set unset=VALUE"),
    ({"command": "{{ nodes.frist.out }}"}, "nodes.a.command", "Did you mean 'first'?"),
    ({"command": "docker ps --format {{.ID}}"}, "nodes.a.command", "{{ '{{' }}"),
    ({"command": "{{ ''.__class__ }}"}, "nodes.a.command", "unknown placeholder"),
    ({"command": "echo {{ out"}, "nodes.a.command", "never closed"),
    ({"command": "{{ chunk.item }}", "chunks": 2}, "nodes.a", "has no items"),
    ({"command": "a\0b"}, "nodes.a.command", "NUL"),
    ({"command": []}, "nodes.a.command", "empty"),
    ({"command": "x", "env": {"A B": "1"}}, "nodes.a.env", "environment variable"),
    ({"command": "x", "inputs": "absent*.txt"}, "nodes.a.inputs", "absent*.txt"),
    ({"command": "x", "inputs": "{{ nodes.first.out }}"}, "nodes.a.inputs", "Use 'needs'"),
    ({"command": "x", "options": {"acount": "x"}}, "options.acount", "unknown option"),
    ({}, "nodes.a", "command or a stage"),
    ("echo", "nodes.a", "expected a mapping"),
    ({"stage": "smaple"}, "nodes.a.stage", "Did you mean 'sample'?"),
    ({"stage": "prepare", "args": {"dtaa": ""}}, "args.dtaa", "Did you mean 'data'?"),
]


@pytest.mark.parametrize(("node", "place", "remedy"), NODE_ERRORS, ids=lambda value: str(value)[:40])
def test_an_error_in_a_node_has_file_line_place_and_remedy(project, node, place, remedy):
    file = project.pipeline({"first": {"command": "x"}, "a": node}, params={"seed": 1, "unset": None})
    with pytest.raises(InputError) as caught:
        Pipeline.load(file).submit()
    assert int(caught.value.file.removeprefix(f"{file}:")) >= 6
    assert place in caught.value.place
    assert caught.value.cause
    assert caught.value.remedy
    assert remedy in str(caught.value)
    assert not (project.folder / ".submit").exists()


FILE_ERRORS = [
    ("p.json", "", "empty"),
    ("p.json", "[]", "not a pipeline"),
    ("p.json", "{}", "'nodes' is missing"),
    ("p.json", '{"node": {}}', "Did you mean 'nodes'?"),
    ("p.json", '{"nodes": {},\n}', "Remove the comma"),
    ("p.json", '{\n// note\n"nodes": {}}', "line 2, column 1"),
    ("p.json", '{"nodes": {"a": {},\n"a": {}}}', "line 2: the key 'a' is given twice"),
    ("p.json", "[" * 100_000, "nested"),
    ("p.json", '{"version": 2, "nodes": 1}', "Upgrade"),
    ("p.json", '{"nodes": [{"command": "x"}]}', "needs a name"),
    ("p.json", '{"nodes": {"a": {"command": "x"}}, "edges": [{"from": "a", "to": "b"}]}', "edges[0].to"),
    ("p.yaml", "nodes:\n  a: {command: x}\n  a: {command: y}\n", "line 3: the key 'a' is given twice"),
    ("p.yaml", "nodes:\n  a:\n    command: {{ out }}\n", "quotes around the placeholder"),
    ("p.yaml", "nodes:\n  a:\n   command: x\n    cpu: none\n", "line 4"),
    ("p.yaml", "nodes: !!python/object/apply:os.system [x]", "tag"),
    ("p.yaml", "nodes: &loop [*loop]", "refers to no complete value"),
    ("p.yaml", "[" * 100_000, "nest"),
    ("p.yaml", "nodes:\n  a:\n    command: ! grep x", "line 3: the tag '!'"),
    ("p.yaml", "nodes:\n\ta: {command: x}", "Indent with spaces"),
    ("p.yaml", "name: a\nnodes:\n  a:\xa0{command: x}\n  b: {}", "U+00A0"),
    ("p.yaml", "```yaml\nnodes: {}\n```", "Remove the lines that start with ```"),
    ("p.yaml", 'nodes: {a: {command: "C:\\my"}}', "backslash twice"),
    ("p.yaml", "name: a\nnodes: \x1b", "line 2: not valid YAML: it holds the character U+001B"),
    ("p.yaml", "name: a\n---\nname: b", "line 2: a second document"),
    ("p.yaml", "nodes: {a: {command: [ls, ~]}}", "Put quotes around it"),
    ("p.yaml", "version: 02\nstages: {}", "Upgrade"),
    ("p.yaml", "nodes:\n- name: 1\n  command: x\n- name: 2\n  comand: x", "p.yaml:5: nodes.2.comand"),
    ("p.json", '{"nodes": [{"name": "a", "command": "x"},\n{"name": "b",\n"cpu": 1}]}', "p.json:3: nodes.b.cpu"),
    ("p.json", '{"a\\"": "}", "b": {"a\\"": 1},\n"\\u0062": 2}', "line 2: the key 'b' is given twice"),
    ("p.json", '{"name": "C:\\my"}', "backslash twice"),
    ("p.json", "{\u201cnodes\u201d: {}}", "straight double quotes"),
]


@pytest.mark.parametrize(("name", "text", "message"), FILE_ERRORS, ids=lambda value: value[:30])
def test_an_error_in_the_file(project, name, text, message):
    with pytest.raises(InputError) as caught:
        Pipeline.load(project.write(name, text)).plan()
    assert name in str(caught.value)
    assert message in str(caught.value)


def test_a_cycle_is_reported_as_its_path(project):
    project.pipeline({name: {"command": "x", "needs": [needs]} for name, needs in ("ac", "ba", "cb", "da")})
    assert "a -> b -> c -> a" in project.cli("pipeline.json", code=2).stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--set", "sede=1"], "Did you mean 'seed'?"),
        (["--set", "seed"], "seed=VALUE"),
        (["--to", "aa"], "Did you mean 'a'?"),
        (["--redo", "a:5"], "no chunk 5"),
        (["--redo", "a:x"], "a:3,7-9"),
        (["--engine", "slrum"], "Did you mean 'slurm'?"),
        (["--engine", "absent.yaml"], "absent.yaml: no such file"),
        (["--engine", "slurm", "--slots", "2"], "--slots"),
        (["--work", "pipeline.json"], "not a folder"),
        (["--slots", "0"], "--slots"),
    ],
)
def test_a_bad_flag_exits_2_and_runs_nothing(project, args, message):
    project.pipeline({"a": {"command": "touch ran"}}, params={"seed": 1})
    assert message in project.cli("pipeline.json", *args, code=2).stderr
    assert not (project.folder / "ran").exists()


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ({"engine": "slurm", "levels": {"cpu": {"intensiv": {}}}}, "Did you mean 'intensive'?"),
        ({"engine": "slurm", "levels": {"cpu": {"normal": {"slot": 1}}}}, "Did you mean 'slots'?"),
        ({"engine": "slurm", "options": {"acount": "x"}}, "Did you mean 'account'?"),
        ({"engine": "slurm", "options": {"max_queued": 2}}, "4 or more"),
        ({"engine": "slurm", "options": {"account": "a\n#SBATCH --x"}}, "more than one line"),
        ({"engine": "slurm", "options": {"directives": ["--job-name=x"]}}, "--job-name is set by"),
        ({"engine": "slurm", "options": {"directives": ["--qos=a -o x"]}}, "--output is set by"),
        ({"engine": "slurm", "options": {"directives": ["--out=x"]}}, "--output is set by"),
        ({"engine": "slurm", "levels": {"cpu": {"normal": {}, "NORMAL": {}}}}, "'normal' is given twice"),
        ({"version": 2, "engines": []}, "Upgrade"),
        ({"levels": {}}, "'engine' is missing"),
    ],
)
def test_an_error_in_a_profile(project, profile, message):
    with pytest.raises(InputError) as caught:
        Pipeline.from_dict({"nodes": {"a": {"command": "x"}}}).plan(
            engine=project.write("site.yaml", json.dumps(profile))
        )
    assert "site.yaml" in str(caught.value)
    assert message in str(caught.value)

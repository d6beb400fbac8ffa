import json
import os

import jsonschema
import pytest

from submitter import InputError, Pipeline
from submitter.pipeline.frames import Frames
from submitter.units import parse_memory, parse_time
from tests.helpers import REPOSITORY

YAML = "name: café\nnodes:\n  a:\n    command: |\n      echo one\n      echo two\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends_give_the_same_plan(project, encoding, newline):
    (project.folder / "P.YAML").write_bytes(YAML.replace("\n", newline).encode(encoding))
    assert Pipeline.load(project.folder / "P.YAML").plan() == Pipeline.load(project.write("p.yaml", YAML)).plan()


def test_a_code_page_is_not_guessed(project):
    (project.folder / "p.yaml").write_bytes(YAML.encode("cp1252"))
    with pytest.raises(InputError, match=r"line 1: byte 0xe9.*\n.*UTF-8"):
        Pipeline.load(project.folder / "p.yaml")


def test_yaml_words_stay_as_typed(project):
    words = ["no", "010", "1.10", "2024", "1e3", "true", "2024-01-02", "0x1F", "1_000", "12:30"]
    text = f"nodes:\n  2024:\n    command: [echo, {', '.join(words)}]\n    reuse: no\n    retries: 01\n"
    run = Pipeline.load(project.write("p.yaml", text)).submit()
    assert run.wait().state == "succeeded"
    assert run.log("2024").split() == words


def test_a_node_list_with_edges_equals_a_mapping_with_needs():
    listed = {"nodes": [{"name": n, "command": "x"} for n in "ba"], "edges": [{"from": "a", "to": "b"}]}
    mapped = {"nodes": {"a": {"command": "x"}, "b": {"command": "x", "needs": "a"}}}
    assert Pipeline.from_dict(listed).plan() == Pipeline.from_dict(mapped).plan()


@pytest.mark.parametrize(
    ("text", "frames"),
    [("1001-1006x2", ["1001", "1003", "1005"]), ("-1-1", ["-1", "0", "1"]), ("009-010, 7,7", ["009", "010", "7"])],
)
def test_frames(text, frames):
    assert Frames.parse(text).items() == frames


def test_units():
    assert [parse_memory(text) for text in ("25G", "1.5 GiB", "512mb", "1k", "2T")] == [25600, 1536, 512, 1, 2 << 20]
    times = ("48 h", "30s", "1h30m", "01:30:00", "2-00:00:00", "0.5 s", "3 days")
    assert [parse_time(text) for text in times] == [172800, 30, 5400, 5400, 172800, 1, 259200]


def test_the_schema_accepts_what_we_accept_and_catches_a_typo(project):
    schema = json.loads(project.cli("schema").stdout)
    jsonschema.validate(json.loads((REPOSITORY / "examples/gnn/pipeline.json").read_text()), schema)
    node = {"command": "x", "cpu": "NORMAL", "chunks": {"frames": "1-3"}, "resources": {"slots": [1, 2]}, "needs": "b"}
    jsonschema.validate({"nodes": [{"name": "a", **node}], "finally": ["x"]}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"nodes": {"a": {"comand": "x"}}}, schema)


def test_text_survives_an_ascii_locale(project):
    project.pipeline({"café": {"command": "echo {{ chunk.item }} $SUBMIT_NODE > trace", "chunks": ["thé"]}})
    project.cli("pipeline.json", env={**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert project.lines() == ["thé café"]

import json
import os
import subprocess
import sys

import jsonschema
import pytest

from submitter import Pipeline
from submitter.spec.chunk_rules import Frames
from submitter.spec.units import parse_memory, parse_time
from tests.helpers import REPOSITORY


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
    assert schema["$defs"]["Node"]["properties"]["setup"]["description"] == "Shell lines that run before the command."
    node = {"command": "x", "cpu": "NORMAL", "chunks": {"frames": "1-3"}, "resources": {"slots": [1, 2]}, "needs": "b"}
    jsonschema.validate({"nodes": [{"name": "a", **node}], "finally": ["x"]}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"nodes": {"a": {"comand": "x"}}}, schema)


def test_json_is_read_and_its_errors_get_a_line_without_the_yaml_library(project):
    script = """if True:
        import sys, submitter
        try:
            submitter.Pipeline.load(sys.argv[1]).plan()
        except submitter.InputError as error:
            print(error.file.rpartition(":")[2], "yaml" in sys.modules)"""
    file = project.pipeline({"a": {"comand": "x"}})
    assert subprocess.check_output([sys.executable, "-c", script, file], text=True) == "4 False\n"


def test_text_survives_an_ascii_locale(project):
    project.pipeline({"café": {"command": "echo {{ chunk.item }} $SUBMIT_NODE > trace", "chunks": ["thé"]}})
    project.cli("pipeline.json", env={**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert project.lines() == ["thé café"]

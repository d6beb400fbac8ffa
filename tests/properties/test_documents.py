"""A document reads back as it was written. A damaged one is either usable or refused with an InputError."""

import copy
import json
from pathlib import Path
from random import Random

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from submitter import InputError, Pipeline
from submitter.spec.documents import read_document
from submitter_plugins.meshroom import saved_project
from submitter_plugins.stages.launching.model_file import read_model_file
from tests.helpers import STUDIO
from tests.seeded import seeded, text_of

WORDS = text_of("a", "é", "no", "010", '"', "\\", "{", "]", ",", ": ", " #", "\n", "😀", most=4).map("x{}".format)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
WRITERS = {
    "d.json": lambda data: json.dumps(data, indent="\t"),
    "d.yaml": lambda data: yaml.safe_dump(data, sort_keys=False, allow_unicode=True),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("documents")


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", WRITERS)
@seeded(40)
@given(VALUES, VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.sampled_from(["\n", "\r\n"]))
def test_a_document_reads_back_and_knows_its_lines(folder, name, before, beside, encoding, line_end):
    data = {"before": before, "list": [beside, {"other": beside, "wanted": before}]}
    text = WRITERS[name](data)
    document = read_document(saved(folder / name, text.replace("\n", line_end).encode(encoding)))
    assert document.data == data
    line = text[: text.index("wanted")].count("\n") + 1
    assert document.error(["list", 1, "wanted", "absent", 7], "cause").file.endswith(f"{name}:{line}")


SYNTAX = [
    *"{}[],:\"'\\\n\t #&*!|>-?%a1\x85\ufeff",
    ": ",
    "- ",
    "&a ",
    "*a",
    "<<: ",
    '"a":',
    "---\n",
    "!!str ",
    "\\u",
    "a: ",
]


@pytest.mark.parametrize("name", WRITERS)
@seeded(150)
@given(text_of(*SYNTAX, most=16).map(str.encode) | st.binary(max_size=12))
def test_any_bytes_are_a_document_or_are_refused(folder, name, content):
    try:
        error = read_document(saved(folder / name, content)).error(["a", 0, "a"], "cause", "remedy")
    except InputError as refusal:
        error = refusal
    assert name in error.file
    assert error.remedy


PIPELINE = {
    "version": 1,
    "name": "n",
    "params": {"v": "x", "n": 2, "list": ["a", "b"], "none": None},
    "defaults": {"retries": 1, "env": {"A": "1"}, "resources": {"time": "1h"}, "options": {"account": "a"}},
    "nodes": {
        "a": {"command": "x {{ params.v }}", "chunks": {"items": "{{ params.list }}"}, "setup": ["y"], "pack": 2},
        "b": {"command": ["x", "{{ chunk.item }}"], "needs_each": ["a"], "wrapper": "env", "outputs": ["{{ out }}"]},
        "c": {"command": "x", "chunks": {"from": "{{ nodes.b.out }}/x"}, "inputs": [""], "priority": 1},
        "d": {"roles": {"s": {"command": "x", "service": True}, "w": {"command": "x", "count": "{{ params.n }}"}}},
        "e": {"stage": "prepare", "args": {"data": "{{ out }}"}, "resources": {"slots": [1, 1], "memory": "1G"}},
        "f": {"command": "x", "chunks": {"size": 5, "block": 2}, "max_parallel": 1, "cpu": "none", "reuse": False},
        "g": {"command": "x", "chunks": {"frames": "1-3"}, "options": {"account": "b"}},
    },
    "edges": [{"from": "a", "to": "d"}],
    "finally": ["x"],
    "metadata": {"k": 1},
}
PROFILE = yaml.safe_load(Path(STUDIO).read_text()) | {
    "ceiling": {"memory": "9G"},
    "node_types": {"t": {"gpus": 1}},
    "options": {"account": "a", "setup": ["x"], "templates": {}, "max_queued": 9, "python": "python", "poll_s": 1},
}
MODEL = {
    "model": "gcn",
    "params": {"data": "", "seed": 0, "n": 2},
    "sampler": {"data": "{{ params.data }}/x", "neighbours": [3, "{{ params.n }}"], "sender_num": 2, "port": 9000},
    "train": {"dropout": 0.5, "worker_num": "{{ params.n }}", "log_dir": "logs", "trainer": "a:B", "cpu": "none"},
}
SPLIT = {"blockSize": 1, "split": 2}
PROJECT = {
    "header": {"fileVersion": "2.0"},
    "graph": {
        "A": {"nodeType": "X", "uid": "1", "parallelization": SPLIT, "inputs": {"in": "x"}, "outputs": {"out": ""}},
        "B": {"nodeType": "X", "uids": {"0": "2"}, "parallelization": SPLIT, "inputs": {"in": ["{A.in}", "{A.out}"]}},
    },
}
ODD_TEXT = [
    "",
    " ",
    "a",
    "b",
    "\0",
    "\ud800",
    "\udce9",
    "x\ny",
    "~nobody-here/x",
    "..",
    "/",
    "**x",
    "[",
    "x" * 300,
    "²",
]
ODD_TEXT += ["{{", "{{ params.list }}", "{{ params.none }}", "{{ nodes.a.out }}", "{{ chunk.item }}", "nan", "{B.in}"]
ODD_KEYS = [
    *ODD_TEXT[:8],
    "name",
    "count",
    "items",
    "roles",
    "needs",
    "needs_each",
    "chunks",
    "hosts",
    "args",
    "inputs",
]
ODD_VALUES = [*ODD_TEXT, None, True, 0, -1, 3, 1.5, 10**25, "9" * 5000, [], {}, [[]], [None], [{}], {"a": None}, ["a"]]


def positions_in(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from positions_in(value[key])


def damaged(data, random):
    data = json.loads(json.dumps(data))
    for _ in range(random.randint(1, 2)):
        positions = list(positions_in(data))
        (parent, key), (other, other_key) = random.choice(positions), random.choice(positions)
        if isinstance(parent, dict) and random.randint(0, 3) == 0:
            key = random.choice(ODD_KEYS)
        parent[key] = copy.deepcopy(other[other_key] if random.randint(0, 4) == 0 else random.choice(ODD_VALUES))
    return json.dumps(data)


def dry_run(path, engine):
    return Pipeline.load(path).dry_run(engine=engine, warn=lambda _: None)


ENGINES = ["local", "slurm", "sge", "htcondor"]
READERS = {
    "pipeline": (PIPELINE, lambda path, random: dry_run(path, random.choice(ENGINES))),
    "profile": (PROFILE, lambda path, _: dry_run(saved(path.with_name("p.json"), json.dumps(PIPELINE)), path)),
    "model": (MODEL, lambda path, _: read_model_file(path, {"seed": "1"}, site={}, flags={})),
    "project": (PROJECT, lambda path, _: saved_project.describe(path, ["compute"])),
}


@pytest.mark.parametrize("kind", READERS)
@seeded(60)
@given(st.randoms(use_true_random=True))
def test_a_damaged_file_is_used_or_refused_with_a_cause(folder, without_schedulers, kind, random):
    data, read = READERS[kind]
    try:
        assert read(saved(folder / "damaged.json", damaged(data, random)), random)
    except InputError as refusal:
        assert refusal.cause


@pytest.mark.parametrize("kind", READERS)
def test_the_files_are_good_before_they_are_damaged(folder, without_schedulers, kind):
    data, read = READERS[kind]
    assert read(saved(folder / "good.json", json.dumps(data)), Random(0))

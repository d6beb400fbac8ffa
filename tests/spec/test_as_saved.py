"""Files as people save and type them give what a clean file gives, or a message that names the cause."""

import json
from pathlib import Path

import pytest

from submitter import InputError, Pipeline
from submitter.planning.planner import engine_options
from submitter.spec.documents import Document, read_document
from submitter.spec.profile import config_folder, find_profile
from submitter.spec.reader import read_pipeline
from submitter.spec.text import read_items
from submitter_plugins.stages.launching.model_file import read_model_file


@pytest.fixture(autouse=True)
def _in_an_empty_folder_with_no_programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("MESHROOM_ROOT", raising=False)


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def nodes_in(path, **overrides):
    return read_pipeline(read_document(path), overrides).nodes


def sampler_of(path):
    return read_model_file(path, {}, site={}, flags={})[1].sampler


SAVED_NODE = {"nodeType": "X", "uid": "1", "parallelization": {"blockSize": 1, "split": 3}}
READERS = {
    "p.yaml": (
        "nodes:\n  a:\n    command: |\n      echo \\\n      café\n",
        lambda path: nodes_in(path)["a"].command,
        "echo \\\ncafé\n",
    ),
    "p.json": ('{"nodes": {\n"a":\n{"command": "café"}}}\n', lambda path: nodes_in(path)["a"].command, "café"),
    "site.yml": (
        "engine: slurm\noptions:\n  account: café\n",
        lambda path: engine_options(find_profile(path)),
        {"account": "café"},
    ),
    "model.yaml": ("model: gcn\nsampler:\n  data: café\n", lambda path: sampler_of(path).data, "café"),
    "items.txt": ("010\na, b \ncafé\n", read_items, ["010", "a, b ", "café"]),
    "scan.mg": (
        json.dumps({"graph": {"café": SAVED_NODE}}, indent=1, ensure_ascii=False),
        lambda path: [(node["name"], node["tasks"]) for node in Pipeline.load(path).plan(warn=str)["nodes"]],
        [("café", 3)],
    ),
}
WAYS = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "converted twice": lambda text: text.replace("\n", "\r\r\n") + "\x1a",
    "joined files": lambda text: "\ufeff" + text.replace("\n", "\n\ufeff", 1),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n", 1) + "\n\n",
}


@pytest.mark.parametrize("name", READERS)
def test_every_way_of_saving_gives_the_same(name):
    text, read, expected = READERS[name]
    found = {way: read(saved(name.upper(), save(text))) for way, save in WAYS.items()}
    assert found == dict.fromkeys(WAYS, expected)


@pytest.mark.parametrize("name", READERS)
def test_a_code_page_is_not_guessed_where_the_text_matters(name):
    text, read, _ = READERS[name]
    line = text[: text.index("é")].count("\n") + 1
    with pytest.raises(InputError, match=rf"{name}: line {line}: byte 0xe9 .*\n.*UTF-8"):
        read(saved(name, text.encode("cp1252")))


def test_a_byte_order_mark_does_not_shift_the_place_of_an_invalid_byte():
    with pytest.raises(InputError, match="line 3: byte 0xe9 is not valid UTF-8"):
        read_items(saved("items.txt", "a\rb\r".encode("utf-8-sig") + b"\xe9\r"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["", "a", "a\n", "a\ufffd"])
def test_a_very_short_file_is_read(text, encoding):
    assert read_items(saved("items.txt", text.encode(encoding))) == text.split()


@pytest.mark.parametrize("name", ["p.yaml", "site.yml", "model.yaml"])
def test_a_comment_may_be_in_any_code_page(name):
    text, read, expected = READERS[name]
    assert read(saved(name, "# Größe\n---\n".encode("cp1252") + text.encode() + b"---\n")) == expected


@pytest.mark.parametrize("name", sorted(READERS.keys() - {"items.txt"}))
def test_a_duplicate_key_is_named_with_its_line(name):
    text, read, _ = READERS[name]
    text = '{"extra": 1,\n"extra": 1,' + text[1:] if text.startswith("{") else "extra: 1\nextra: 1\n" + text
    with pytest.raises(InputError, match=f"{name}: line 2: the key 'extra' is given twice"):
        read(saved(name, text))


@pytest.mark.parametrize("name", ["p.json", "scan.mg"])
def test_comments_and_trailing_commas_in_json_are_refused_with_their_line(name):
    text, read, _ = READERS[name]
    with pytest.raises(InputError, match=r"line 1, column 1: .*\n.*no comments"):
        read(saved(name, "// saved by me\n" + text))
    with pytest.raises(InputError, match=r"line 2, column \d+: .*\n.*Remove the comma"):
        read(saved(name, '{\n"a": [1,]}'))


WORDS = ["no", "010", "1.10", "2024", "1.5", "1e3", "true", "-0", "2024-01-02", "0x1F", "1_000", "12:30"]
EVERYWHERE = """
name: WORD
params:
  WORD: WORD
nodes:
  WORD:
    type: WORD
    command:
    - WORD
    - "{{ params.WORD }}"
    env:
      A: WORD
    chunks:
      items: WORD
    resources:
      queue: WORD
      features: WORD
    options:
      account: WORD
    setup: WORD
    outputs: WORD
    reuse: no
    retries: 010
  last:
    command: WORD
    needs: WORD
edges:
  from: WORD
  to: last
"""


@pytest.mark.parametrize("word", WORDS)
def test_a_word_stays_as_typed_and_one_value_is_a_list(word):
    file = saved("p.yaml", EVERYWHERE.replace("WORD", word))
    (name, node), (_, last) = nodes_in(file).items()
    assert {name, node.type, node.command[0], node.env["A"], node.resources.queue, last.command, *last.needs} == {word}
    assert [node.chunks.items, node.resources.features, node.setup, node.outputs] == [[word]] * 4
    assert (node.reuse, node.retries) == (False, 10)
    for params in ({}, {word: word}):
        plan = Pipeline.load(file)._plan({"engine": "slurm", "params": params, "warn": str})[0]
        assert (plan.name, plan.nodes[0].options) == (word, {"account": word})
        assert plan.nodes[0].program.argv[-2:] == [[word], [word]]


@pytest.mark.parametrize("word", WORDS)
def test_a_word_in_a_profile_stays_as_typed_and_one_value_is_a_list(word):
    text = "engine: slurm\nlog_dir: WORD\nnode_types:\n WORD:\n  licenses: WORD\noptions:\n queue: WORD\n setup: WORD\n"
    profile = find_profile(saved("site.yaml", text.replace("WORD", word)))
    assert (profile.file.log_dir, profile.file.node_types[word].licenses) == (word, [word])
    assert engine_options(profile) == {"queue": word, "setup": [word]}


@pytest.mark.parametrize(("given", "items"), [("010", ["010"]), ("", []), ('[1.10, "a,b"]', ["1.10", "a,b"])])
def test_a_list_is_set_to_one_value_or_to_json(given, items):
    file = saved("p.yaml", "params: {p: [x]}\nnodes: {a: {command: x, chunks: '{{ params.p }}'}}")
    assert nodes_in(file, p=given)["a"].chunks.items == items


def test_a_comma_in_a_set_list_is_ambiguous():
    with pytest.raises(InputError, match="--set p: 'a,b' could be one value or several"):
        read_pipeline(Document({"params": {"p": []}}, "p"), {"p": "a,b"})


def test_frames_may_be_a_list_and_slots_one_value():
    node = nodes_in(saved("p.yaml", "nodes: {a: {command: x, chunks: {frames: [1-2, 010]}, resources: {slots: [2]}}}"))
    assert (node["a"].chunks.frame_ranges.items(), node["a"].resources.slots) == (["1", "2", "010"], (2, 2))


def test_anchors_merge_with_the_first_and_the_nodes_own_keys_winning():
    text = "metadata: {a: &a {command: a, retries: 1}, b: &b {command: b, pack: 2}}\n"
    node = nodes_in(saved("p.yaml", text + "nodes: {n: {retries: 3, <<: [*a, *b]}}"))["n"]
    assert (node.command, node.retries, node.pack) == ("a", 3, 2)


@pytest.mark.parametrize(("file", "choice"), [("FARM.YML", "farm"), ("farm.json", "Farm"), ("Profile.YAML", None)])
def test_a_saved_profile_is_found_in_any_letter_case_unless_there_are_two(file, choice):
    saved(config_folder() / file, '{"engine": "SGE"}')
    assert find_profile(choice).file.engine == "sge"
    saved(config_folder() / f"{Path(file).stem}.Yaml", "engine: slurm")
    with pytest.raises(InputError, match="could be the profile"):
        find_profile(choice)

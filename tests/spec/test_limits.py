"""A file that is over a limit is refused without using much memory or CPU time."""

import json
import subprocess
import sys

import pytest

from submitter import Pipeline
from submitter.spec.reader import MAX_NODES
from submitter.spec.text import MAX_BYTES, MAX_ITEMS, read_items
from submitter.spec.values import MAX_DEPTH, MAX_VALUES

READ_UNDER_CAPS = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from submitter import InputError, Pipeline
from submitter.spec.text import read_items
for path in sys.argv[1:]:
    try:
        read_items(path) if path.endswith(".txt") else Pipeline.load(path).plan()
        print("accepted")
    except InputError as error:
        print(repr(str(error)), flush=True)
"""


def pipeline(count=1, node=(), **top):
    return json.dumps({"nodes": {f"n{number}": {"command": "x", **dict(node)} for number in range(count)}, **top})


def aliases(first, levels):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 8}]\n" for n in range(levels))


def meshroom(count, chunks):
    node = {"nodeType": "X", "uid": "1", "parallelization": {"blockSize": 1, "split": chunks}}
    return json.dumps({"graph": {f"n{number}": node for number in range(count)}})


def files_over_the_limits():
    """Yield each file's name, its text, and part of the expected message."""
    yield "large.yaml", " " * (MAX_BYTES + 1), "limit of 64 MB"
    yield "values.json", f"[{'[],' * (MAX_BYTES // 4)}[]]", "limit of 2,000,000 values"
    yield "values.yaml", aliases("x", 6) + f"b: [{'*a6,' * 6}{'a,' * 4 * MAX_VALUES}]", "limit of 2,000,000 values"
    yield "deep.json", "[" * 10**6, "limit of 64 levels"
    yield "deep.yaml", "[" * 10**6, "limit of 64 levels"
    yield "deep aliases.yaml", aliases("x", 70).replace(", *a", ", a"), "limit of 64 levels"
    yield "aliases.yaml", aliases("x", 30), "aliases expand past the limit"
    yield "long aliases.yaml", aliases("x" * 10**6, 5), "aliases expand past the limit"
    yield "nodes.json", pipeline(nodes=[1] * (MAX_NODES + 1)), "200,001 nodes are over the limit of 200,000"
    yield "keys.json", pipeline(MAX_NODES + 1), "200,001 keys in one mapping are over the limit of 200,000"
    yield "chunks.json", pipeline(node={"chunks": 10**7 + 1}), "limit of 10,000,000 chunks"
    yield "frames.json", pipeline(node={"chunks": {"frames": "0-1000000"}}), "limit of 1,000,000 items"
    yield "items.json", pipeline(node={"chunks": ["a"] * (MAX_ITEMS + 1)}), "limit of 1,000,000 items"
    yield "all frames.json", pipeline(1000, {"chunks": {"frames": "1-1000000"}}), "1,000,000,000 chunks in all"
    partners = {"c": {"needs_each": "b"}, "b": {"needs_each": "a"}, "a": {"chunks": 4 * 10**6}}
    yield "partners.json", pipeline(nodes=partners, defaults={"command": "x"}), "12,000,000 chunks in all"
    yield "defaults.json", pipeline(1000, defaults={"setup": ["x"] * 10**5}), "limit of 256 MB"
    uses = {"command": "{{ params.p }}" * 1000}
    yield "params.json", pipeline(node=uses, params={"p": "x" * 10**6}), "limit of 256 MB"
    yield "command.json", pipeline(node={"command": "(" * 10**6 + "{{ out }}"}), "nested too deeply"
    yield "word.json", pipeline(node={"command": ["x" * 10**6]}), "limit of 128 KB"
    yield "shell.json", pipeline(node={"command": "$(" * 10**4 + "{{ out }}"}), "nested too deeply"
    yield "items.txt", "ab\n" * (MAX_BYTES // 4), "limit of 1,000,000 items"
    yield "nodes.mg", meshroom(2001, 1), "limit of 2,000 nodes"
    yield "chunks.mg", meshroom(1000, 10**6), "1,000,000 chunks"
    # These are within the limits, but have an error that a naive check would take minutes to report.
    yield "typo.json", pipeline(20_000, edges={"from": "n1", "to": "m19999"}), "Did you mean 'n19999'?"
    yield "faults.json", pipeline(node={"inputs": [None] * 10**6}), "expected text"
    yield "faulty nodes.json", pipeline(50_000, {"cpu": "x", "ram": "x", "gpu": "x", "pack": 0}), "unknown level"
    yield "spaces.json", pipeline(node={"pack": "{{ params.a" + " " * 10**6 + "b"}), "never closed"


def test_each_limit_holds(tmp_path):
    expected = {}
    for name, text, message in files_over_the_limits():
        (tmp_path / name).write_text(text)
        expected[name] = message
    done = subprocess.run(
        [sys.executable, "-c", READ_UNDER_CAPS, *expected], cwd=tmp_path, capture_output=True, text=True, timeout=840
    )
    for name in expected:
        (tmp_path / name).unlink()
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    for (name, message), refusal in zip(expected.items(), done.stdout.splitlines(), strict=True):
        assert name in refusal
        assert message in refusal
        assert len(refusal) < 2000


@pytest.mark.parametrize("name", ["p.json", "p.yaml"])
def test_a_file_at_the_limits_is_read(project, name):
    nested = json.loads("[" * (MAX_DEPTH - 2) + "]" * (MAX_DEPTH - 2))
    text = pipeline(node={"chunks": 10**7}, metadata={"deep": nested, "commas": "," * MAX_VALUES})
    assert Pipeline.load(project.write(name, text)).plan()["nodes"][0]["tasks"] == 10**7


def test_a_list_at_the_limit_is_read_whole(project):
    items = list(map(str, range(MAX_ITEMS)))
    assert read_items(project.write("items", "\n\n".join(items))) == items

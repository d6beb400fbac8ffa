import io
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from submitter import InputError
from submitter.api.pickling import NodeHandle, pack
from tests.helpers import REPOSITORY

# Each number from 101 up is something that `task` depends on.
SCRIPT = """
import abc, collections, dataclasses, enum, functools, typing
import numpy as np
T = typing.TypeVar("T")
RATE, WORDS, ARRAY = 101, {"a", "b", "c", ("d", frozenset({("e", 102), "f"}))}, np.arange(103)
CYCLE = [104]
CYCLE.append(CYCLE)
Pair = collections.namedtuple("Pair", "a b", defaults=[105])
class Colour(enum.Enum):
    RED = 106
    BLUE = 0
class Base(abc.ABC, typing.Generic[T]):
    size = 107
    @property
    def a(self): return 108
    @staticmethod
    def b(): return 109
    @classmethod
    def c(cls): return 110
    def d(self): return 111
class Model(Base[int]):
    def d(self): return super().d() + 112
@dataclasses.dataclass(frozen=True)
class Options:
    name: str
    depth: int = 113
    marker: object = object()
    more: tuple = dataclasses.field(default_factory=lambda: (114,))
def logged(function):
    @functools.wraps(function)
    def wrapper(*args): return function(*args) + 115
    return wrapper
@logged
def helper(): return 116
@functools.lru_cache(maxsize=117)
def fib(n): return 118 if n < 2 else fib(n - 1) + fib(n - 2)
def adder(n): return lambda x: x + n
add, bound, part = adder(119), Model().d, functools.partial(max, 120)
CHOICES = {Options("x"), Options("y"), Options("z", 121), Colour.RED, Colour.BLUE}
def task(x=122, *, y=123):
    import json
    class Local:
        z = 124
    return [RATE, len(WORDS), ARRAY.sum(), CYCLE[0], Pair(1).b, helper(), fib(5), add(x), bound(), part(y),
            len(CHOICES), x in {"p", "q", "r"}, Local.z, [n + 125 for n in range(2)]]
"""
REPORT = "from submitter.api.pickling import pack\npacked = pack(task)\nprint(packed.digest, *packed.files)\n"


def run(folder, text, seed=0):
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text(text)
    env = {**os.environ, "PYTHONPATH": str(REPOSITORY), "PYTHONHASHSEED": str(seed), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.check_output([sys.executable, folder / "script.py"], env=env, text=True).splitlines()


def test_the_digest_is_the_same_in_every_process(tmp_path):
    texts = [SCRIPT, "# Hello\n" * 300 + SCRIPT, SCRIPT.replace(":\n", ":  # Why\n\n"), SCRIPT + "def other(): pass\n"]
    assert len({run(tmp_path / str(seed), text + REPORT, seed)[0] for seed, text in enumerate(texts)}) == 1


def test_a_cell_is_reused_until_something_in_it_is_edited(tmp_path):
    notebook = f"""
from submitter.api.pickling import pack
for count, number in enumerate([0, 0, *range(101, 126)]):
    exec(compile({SCRIPT!r}.replace(str(number or 101), "99" if number else "101"), f"<cell {{count}}>", "exec"))
    print(pack(task).digest)
    task()
    print(pack(task).digest)
"""
    digests = run(tmp_path, notebook)
    assert digests[::2] == digests[1::2]
    assert digests[0] == digests[2]
    assert len(set(digests)) == 26


def test_the_pickle_runs_in_another_process(tmp_path):
    path = str(tmp_path / "task.pickle")
    saved = run(tmp_path, f"{SCRIPT}{REPORT}open({path!r}, 'wb').write(packed.data)\nprint(task())")
    assert run(tmp_path, f"import pickle\nprint(pickle.load(open({path!r}, 'rb'))())") == saved[1:]


@pytest.mark.parametrize(
    "text",
    [
        "from own.steps import fit as task",
        "from own.steps import cached as task",
        "from own.steps import Model\ntask = Model()",
        "import own.steps\ndef task(): return own.steps.fit()",
        "def task():\n from own import steps",
        "def task():\n return lambda: __import__('own.steps')",
        "from own.factory import make\ntask = make()",
    ],
)
def test_the_file_counts_for_what_the_task_imports(tmp_path, text):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/factory.py").write_text("def make():\n def task():\n  from .steps import fit\n return task")
    (steps := tmp_path / "own/steps.py").write_text(
        "import functools\ndef fit(): return 1\n@functools.cache\ndef cached(): return fit()\nclass Model: pass"
    )
    edit = f"import pathlib\np = pathlib.Path({str(steps)!r})\np.write_text(p.read_text().replace('1', '2'))\n"
    before, not_reloaded = run(tmp_path, f"{text}\n{REPORT}{edit}{REPORT}")
    assert before.split()[1:] == [str(steps)]
    assert [before] != [not_reloaded] == run(tmp_path, f"{text}\n{REPORT}")


def test_a_function_that_is_gone_from_its_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "renamed_steps.py").write_text("def fit(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    fit = __import__("renamed_steps").fit
    (tmp_path / "renamed_steps.py").write_text("def fit2(): pass")
    with pytest.raises(InputError, match="does not define 'fit'\n  Did you mean 'fit2'"):
        pack(fit)


def test_values_that_behave_differently_differ():
    grid = np.arange(6).reshape(2, 3)
    values = [1, 1.0, True, "1", b"1", bytearray(b"1"), NodeHandle("1"), None, 0.0, -0.0, (1,), [1], [True], {1}]
    values += [frozenset({1}), {1: 2, 3: 4}, {3: 4, 1: 2}, [1, 2, 3, 4], [[0]] * 2, [[0], [0]], [[0, 0]], ..., int]
    values += [grid, grid.T, grid.reshape(3, 2), grid.view(float), grid[:, ::2], grid.astype(object), len, np.add]
    assert len({pack(value).digest for value in values}) == len(values)


def test_the_identity_of_constants_does_not_count():
    def make():
        return ["".join(["a", "b"]), tuple(range(3)), Path("a"), float("1"), NodeHandle("a")]

    assert pack(make() * 2).digest == pack(make() + make()).digest


def test_handles_are_persistent_ids():
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            assert type(name) is str
            return name.upper()

    handle = NodeHandle("b")
    packed = pack([{"x": NodeHandle("a")}, "a", handle, lambda: handle])
    *plain, function = Unpickler(io.BytesIO(packed.data)).load()
    assert (plain, function(), packed.nodes) == ([{"x": "A"}, "a", "B"], "B", ["a", "b"])


def test_a_graph_of_sets_does_not_take_for_ever():
    class Vertex:
        pass

    vertices = [Vertex() for _ in range(15)]
    for vertex in vertices:
        vertex.neighbours = set(vertices)
    assert pack(vertices).digest


def test_what_cannot_be_pickled_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"cannot pickle .*lock.*\n  Create that object inside the function"):
        pack([threading.Lock()])
    text = "class One:\n def __reduce__(self): return 'one'\none = One()\nfrom submitter.api.pickling import *\n"
    assert "one can only be" in run(tmp_path, f"{text}try: pack(one)\nexcept InputError as e: print(e)")[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [np.ones(12_500_000)],
        lambda: [[n / 3 for n in range(1_000_000)]],
        lambda: [((n, Path("a")), {"rate": 0.1}) for n in range(2000)],
    ],
)
def test_packing_is_fast(make):
    values, start = make(), time.process_time()
    for value in values:
        pack(value)
    assert time.process_time() - start < 3

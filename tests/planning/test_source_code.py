import os
import subprocess
import sys
from hashlib import sha256
from importlib.util import spec_from_file_location

import pytest

from submitter.errors import cause_and_remedy
from submitter.planning import source_code
from submitter.planning.source_code import is_findable, read_sources
from tests.helpers import REPOSITORY

STEPS = """
raise SystemExit("this file must never run")
RATE = 1
def helper(): return 2
def fit(): return helper() * RATE + model.eval()
def pick():
    import only_for_pick
    return 3
@register
def decorated(): return 4
def listed(): return 5
TABLE = [listed]
def with_a_call(x=setup(6)): pass
if __name__ == "__main__":
    print(vars(pick(7)))
else:
    LIMIT = 8
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder, files, module="steps", name="fit"):
    write(folder, files)
    return read_sources(module, name, [str(folder)])


@pytest.mark.parametrize("number", "12345678")
def test_only_code_that_the_function_can_reach_counts(tmp_path, number):
    before, after = {"steps.py": STEPS}, {"steps.py": STEPS.replace(number, "0")}
    assert (read(tmp_path, before).digest == read(tmp_path, after).digest) == (number in "37")
    assert read(tmp_path, before, name=None).digest != read(tmp_path, after, name=None).digest


def test_comments_the_folder_and_the_process_do_not_count(tmp_path):
    files = {"steps.py": f"import a, b\n{STEPS}", "a.py": "", "b.py": ""}
    write(tmp_path / "moved", {name: f"# Hello\n\n{text}" for name, text in files.items()})
    code = f"from {source_code.__name__} import *; print(read_sources('steps', 'fit', [sys.argv[1]]).digest)"
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "moved"], cwd=REPOSITORY, text=True)
    assert output.strip() == read(tmp_path, files).digest


@pytest.mark.parametrize(
    "line",
    ["globals()", "eval(x)", "exec(x)", "vars()", "sys.modules", "from sys import modules", "import sys as s"],
)
def test_everything_counts_if_names_are_looked_up(tmp_path, line):
    assert len({read(tmp_path, {"steps.py": f"{line}\n{STEPS.replace('3', n)}"}).digest for n in "03"}) == 2


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("import other", "other.py"),
        ("from . import other", "top/other.py"),
        ("from .other import x", "top/other.py"),
        ("import space.deep.other", "space/deep/other.py"),
        ("from space import other", "space/other.py"),
        ("importlib.import_module('other')", "other.py"),
        ("from star import *", "star/other.py"),
        ("pass", "top/__init__.py"),
    ],
)
def test_imports_are_followed(tmp_path, line, path):
    files = {"top/__init__.py": "", "top/steps.py": f"def fit():\n {line}", "star/__init__.py": "__all__ = ['other']"}
    before = read(tmp_path, {**files, path: "def f(): return 1"}, "top.steps")
    assert before.files[str(tmp_path / path)] == sha256(b"def f(): return 1").hexdigest()
    assert read(tmp_path, {path: "def f(): return 2"}, "top.steps").digest != before.digest


def test_a_cycle_can_lead_to_another_function(tmp_path):
    write(tmp_path, {"other.py": "from steps import pick"})
    assert len({read(tmp_path, {"steps.py": f"import other\n{STEPS.replace('3', n)}"}).digest for n in "03"}) == 2


def test_imports_of_unreachable_functions_are_not_followed(tmp_path):
    assert list(read(tmp_path, {"steps.py": STEPS, "only_for_pick.py": "("}).files) == [str(tmp_path / "steps.py")]


@pytest.mark.parametrize("module", ["json", "os.path", "sys", "math", "pytest", "submitter.names", "absent"])
def test_other_peoples_modules_have_no_digest(module):
    assert read_sources(module, "anything", sys.path) == ("", {})


def test_an_editable_install_is_the_users_own(tmp_path, monkeypatch):
    class Finder:
        __module__ = "__editable___steps_finder"

        def find_spec(self, name, path, target=None):
            return spec_from_file_location(name, tmp_path / "steps.py") if name == "steps" else None

    write(tmp_path, {"steps.py": STEPS})
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Finder()])
    assert list(read_sources("steps", "fit", []).files) == [str(tmp_path / "steps.py")]


def test_a_kept_result_ends_with_an_edit_or_a_new_file(tmp_path, monkeypatch):
    monkeypatch.setattr(source_code, "_SETTLED_NS", 0)
    write(tmp_path, {"steps.py": "import other\nfit = 1"})
    os.utime(tmp_path, (0, 0))
    edits = [{}, {}, {"steps.py": "import other\nfit = 22"}, {"other.py": ""}]
    assert len({read(tmp_path, files).digest for files in edits}) == 3


def test_errors_give_a_cause_and_a_remedy(tmp_path):
    with pytest.raises(ValueError, match=r"other\.py, line 2: .*\. Fix this syntax error\.$"):
        read(tmp_path, {"steps.py": "from other import fit", "other.py": "\ndef ("})
    with pytest.raises(ValueError) as caught:
        read(tmp_path, {"steps.py": STEPS}, name="fitt")
    assert cause_and_remedy(caught.value) == (f"{tmp_path}/steps.py does not define 'fitt'", "Did you mean 'fit'?")


@pytest.mark.parametrize(
    "text",
    [
        "from x import *",
        "from x import y as fit",
        "if x:\n class fit: pass",
        "def __getattr__(name): pass",
        "globals().update(x)",
        "def setup():\n global fit\n fit = 1",
        "fit = " + "+".join("1" * 900),
    ],
    ids=lambda text: text[:20],
)
def test_a_name_that_may_be_defined_is_accepted(tmp_path, text):
    assert read(tmp_path, {"steps.py": text}, name="fit.method").digest


def test_is_findable(tmp_path):
    write(tmp_path, {"steps.py": STEPS, "space/a.py": ""})
    assert all(is_findable(module, [str(tmp_path)]) for module in ("steps", "space.b", "json", "sys", "pytest"))
    assert not any(is_findable(module, [str(tmp_path)]) for module in ("absent", "absent.a", "", ".steps"))

"""Tries every way to install, with and without extras. This installs PyTorch four times."""

import json
import shutil
import subprocess
import tarfile

import pytest

from tests.helpers import REPOSITORY

from .conftest import Environment

TYPED_USE = """from submitter import Pipeline

Pipeline().add("a", "true", cpu="huge")
reveal_type(Pipeline().submit().wait())
"""


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def git_url(source, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    git = ["git", f"--git-dir={repository}", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, "init", "--quiet", "--bare"], check=True)
    for action in (["add", "."], ["commit", "--quiet", "--message=Test"]):
        subprocess.run([*git, "--work-tree=.", *action], cwd=source, check=True)
    # Older versions of pip refuse a named URL that has no host.
    return f"git+file://localhost{repository}"


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_the_demo_and_then_the_gnn_example(route, built, wheel, git_url, folder):
    url = {"wheel": wheel.as_uri(), "sdist": next(built.glob("*.tar.gz")).as_uri(), "git": git_url}[route]
    fresh = Environment(folder, f"dag-submitter @ {url}")
    fresh.check_the_demo()
    for name in ("plugins", "templates", "tests", "benchmarks"):
        fresh.run("python", "-c", f"import importlib.util; assert not importlib.util.find_spec({name!r})")
    fresh.run("pip", "install", "--quiet", "--no-compile", f"dag-submitter[gnn] @ {url}")
    fresh.run("sh", "-c", "submit init gnn --example gnn && submit gnn/pipeline.json")
    assert json.loads((folder / "gnn/.submit/latest/train/metrics.json").read_text())["test_accuracy"] > 0.5


def test_the_commands_that_refusals_give_install_the_extras(wheel, folder):
    fresh = Environment(folder, wheel)
    shutil.copy(REPOSITORY / "examples/gnn/model.yaml", folder)
    train = ("submit", "train", "--model", "model.yaml", "--engine", "LocalMPI", "--set", "epochs=2")
    for extra in ("mpi", "gnn"):
        fresh.run("sh", "-c", fresh.suggested_install(*train, extra=extra) + " --no-compile")
    fresh.run(*train)
    fresh.run("sh", "-c", fresh.suggested_install("submit", "dashboard", "--port", "0", extra="dashboard"))
    fresh.run("python", "-c", "import submitter.dashboard.app")


def test_mypy_sees_our_types(wheel, folder):
    fresh = Environment(folder, wheel)
    fresh.run("pip", "install", "--quiet", "mypy")
    (folder / "use.py").write_text(TYPED_USE)
    wrong_level, revealed, _ = fresh.run("mypy", "--strict", "use.py", code=1).stdout.splitlines()
    assert ('Argument "cpu"' in wrong_level, revealed.endswith('.Status"')) == (True, True)


def test_the_sdist_holds_the_manual_and_the_tests(built):
    with tarfile.open(next(built.glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"docs/tutorial.md", "tests/conftest.py", "examples/gnn/pipeline.json", "Makefile", "LICENSE"} <= names

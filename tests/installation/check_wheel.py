"""Tries the package with no extras, installed from a wheel that was built from the sdist."""

import shlex
import zipfile
from pathlib import Path

import pytest

from submitter import __version__

from .conftest import Environment


@pytest.fixture(scope="module")
def core(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("core"), wheel)


def test_the_wheel_holds_our_packages_whole_and_no_others(wheel, source):
    packages = {"submitter": "submitter", "plugins": "submitter_plugins", "templates": "submitter_templates"}
    expected = {
        f"{package}/{path.relative_to(source / folder)}"
        for folder, package in packages.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_demo(core):
    core.check_the_demo()
    assert core.run("submit", "--version").stdout == f"dag-submitter {__version__}\n"


def test_reports_and_job_scripts_need_no_extra(core):
    core.run("sh", "-c", "submit init own && submit own/pipeline.json && submit report own --html report.html")
    assert "<svg" in (core.folder / "report.html").read_text()
    assert "#SBATCH" in core.run("submit", "own/pipeline.json", "--force", "--engine", "slurm", "--dry-run").stdout


@pytest.mark.parametrize(
    ("command", "extra", "requirement"),
    [
        ("submit init gnn --example gnn && submit gnn/pipeline.json", "gnn", "torch"),
        ("echo 'model: gcn' > gcn.yaml && submit train --model gcn.yaml", "gnn", "torch"),
        ("echo 'model: ctr' > ctr.yaml && submit train --model ctr.yaml --engine LocalCluster", "gnn", "torch"),
        ("echo 'model: gcn' > gcn.yaml && submit train --model gcn.yaml --engine LocalMPI", "mpi", "mpi4py"),
        ("submit probe", "gnn", "numpy"),
        ("submit dashboard --port 0", "dashboard", "flask"),
    ],
)
def test_a_missing_extra_gives_its_command(core, command, extra, requirement):
    words = shlex.split(core.suggested_install("sh", "-c", command, extra=extra))
    assert (Path(words[0]).parent, words[1:4]) == (core.python.parent, ["-m", "pip", "install"])
    assert requirement in [word.partition(">=")[0] for word in words[4:]]

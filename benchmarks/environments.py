"""Installs each contender in an environment of its own, under `.bench`. Other tools are installed only once."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tests.helpers import REPOSITORY
from tests.installation.release import RELEASE_MISSING, export_release, has_release

HOME = REPOSITORY / ".bench"
DATA = Path(os.environ.get("SUBMIT_TEST_DATA", REPOSITORY.parent / "shared" / "data")).absolute()
"""The public data, which is not in the repository."""


def _run(*argv: object, **variables: str) -> None:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run([str(word) for word in argv], env=os.environ | variables, text=True, **pipes)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stdout}")


def _is_installed(folder: Path, packages: Sequence[str]) -> bool:
    """Whether the folder has exactly these packages. If not, it is removed, to be installed again."""
    if (folder / "installed").exists() and (folder / "installed").read_text() == " ".join(packages):
        return True
    shutil.rmtree(folder, ignore_errors=True)
    return False


def from_pypi(name: str, *packages: str) -> Path:
    """Install the packages with pip unless they are there already, and return the environment's `bin`."""
    folder = HOME / name
    if not _is_installed(folder, packages):
        _run(sys.executable, "-m", "venv", folder)
        _run(folder / "bin/pip", "install", "--quiet", *packages)
        (folder / "installed").write_text(" ".join(packages))
    return folder / "bin"


def from_conda_forge(name: str, *packages: str, then_pip: Sequence[str] = ()) -> Path:
    """Like `from_pypi`, but from conda-forge. pip then adds `then_pip`, without its dependencies."""
    folder = HOME / name
    if not _is_installed(folder, [*packages, *then_pip]):
        if not (conda := shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")):
            sys.exit(f"{name} comes from conda-forge. Install micromamba, and run this again.")
        channel = ("--override-channels", "--channel", "conda-forge")
        _run(conda, "create", "--yes", "--quiet", "--prefix", folder, *channel, *packages, CONDA_OVERRIDE_CUDA="")
        if then_pip:
            _run(folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-deps", *then_pip)
        (folder / "installed").write_text(" ".join([*packages, *then_pip]))
    return folder / "bin"


def from_debian(program: str, package: str) -> str:
    """Install the package if the program is missing, and return the program's name."""
    if not shutil.which(program):
        if os.geteuid() != 0:
            sys.exit(f"{program} is missing. Install Debian's package {package}, and run this again.")
        _run("apt-get", "install", "--yes", "-qq", "--no-install-recommends", package, DEBIAN_FRONTEND="noninteractive")
    return program


def _from_source(name: str, source: Path) -> Path:
    """Install a version of dag-submitter as a user would, and return the environment's `bin`.

    The environment is always new, so that two versions get the same releases of their dependencies. The installation
    is not editable, because that would slow every start of Python.
    """
    shutil.rmtree(HOME / name, ignore_errors=True)
    return from_pypi(name, str(source))


@cache
def ours() -> Path:
    """Install the working tree, and return the environment's `bin`."""
    # From a copy, because a build leaves files behind that would get into the next.
    source = HOME / "source"
    shutil.rmtree(source, ignore_errors=True)
    shutil.copytree(REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    return _from_source("ours", source)


@cache
def release() -> Path | None:
    """Install the release, and return the environment's `bin`, or None if the checkout's history lacks it."""
    if not has_release():
        print(f"{RELEASE_MISSING}, so the rows that compare with it are left out.", file=sys.stderr)
        return None
    source = HOME / "release-source"
    shutil.rmtree(source, ignore_errors=True)
    return _from_source("release", export_release(source))

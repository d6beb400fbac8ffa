"""Installs each contender in an environment of its own, once, under `.bench`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
HOME = REPOSITORY / ".bench"


def _run(*argv: object, **variables: str) -> None:
    subprocess.run([str(word) for word in argv], env=os.environ | variables, stdout=sys.stderr, check=True)


def _is_installed(folder: Path, packages: Sequence[str]) -> bool:
    """Clears away an installation that is half done, or of other packages."""
    if (folder / "installed").exists() and (folder / "installed").read_text() == " ".join(packages):
        return True
    shutil.rmtree(folder, ignore_errors=True)
    return False


def from_pypi(name: str, *packages: str) -> Path:
    """Returns the environment's `bin`."""
    folder = HOME / name
    if not _is_installed(folder, packages):
        _run(sys.executable, "-m", "venv", folder)
        _run(folder / "bin/pip", "install", "--quiet", *packages)
        (folder / "installed").write_text(" ".join(packages))
    return folder / "bin"


def from_conda_forge(name: str, *packages: str, then_pip: Sequence[str] = ()) -> Path:
    """Returns the environment's `bin`. `then_pip` is installed without its dependencies."""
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
    if not shutil.which(program):
        if os.geteuid() != 0:
            sys.exit(f"{program} is missing. Install Debian's package {package}, and run this again.")
        _run("apt-get", "install", "--yes", "-qq", "--no-install-recommends", package, DEBIAN_FRONTEND="noninteractive")
    return program


@cache
def ours() -> Path:
    """The working tree, installed as a user would. An editable installation slows every start of Python."""
    folder = from_pypi("ours", str(REPOSITORY))
    _run(folder / "pip", "install", "--quiet", "--no-deps", "--force-reinstall", REPOSITORY)
    return folder

"""A Python environment with this checkout in it, for jobs that run as a user who may not reach ours."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY

PACKAGES = {"submitter": "submitter", "submitter_plugins": "plugins", "submitter_templates": "templates"}


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def is_open_to_all(path):
    return all(folder.stat().st_mode & 0o001 for folder in (path, *path.parents))


def make_environment(folder):
    """This checkout and its dependencies on the system's Python, in `folder`."""
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    if not (system := shutil.which(version, path="/usr/local/bin:/usr/bin")):
        pytest.skip(f"other users' jobs need a system-wide {version}")
    subprocess.run([system, "-m", "venv", "--without-pip", folder], check=True)
    own, ours = folder / "lib" / version / "site-packages", Path(sysconfig.get_path("purelib"))
    for name, source in PACKAGES.items():
        shutil.copytree(REPOSITORY / source, own / name)
    # Jobs keep their compiled code here. Otherwise each compiles it anew.
    for package, _, _ in os.walk(own):
        os.chmod(package, 0o777)
    if not is_open_to_all(ours):
        ours = shutil.copytree(ours, folder / "dependencies", copy_function=link_or_copy)
    (own / "dependencies.pth").write_text(f"{ours}\n")
    return str(folder / "bin/python")

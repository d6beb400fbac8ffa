"""The release that the upgrade test starts from, and that the benchmarks compare with."""

import shutil
import subprocess
from pathlib import Path

from tests.helpers import REPOSITORY

RELEASE_COMMIT = "b11f7f9dfb35c3ef4cac0d2d6139fde49b193af1"
RELEASE_MISSING = f"Git cannot find the release (commit {RELEASE_COMMIT[:7]}) in this checkout"


def has_release() -> bool:
    """Whether the checkout's history has the release. A shallow clone or an export does not."""
    if not (REPOSITORY / ".git").exists() or not shutil.which("git"):
        return False
    return subprocess.run(["git", "cat-file", "-e", RELEASE_COMMIT], cwd=REPOSITORY).returncode == 0


def export_release(folder: Path) -> Path:
    """Write the release's source into a new folder, and return that folder."""
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=REPOSITORY)
    folder.mkdir(parents=True)
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
    return folder

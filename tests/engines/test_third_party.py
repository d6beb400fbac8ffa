import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY


@pytest.mark.slow
def test_the_example_engine_installs_by_itself_and_passes_the_suite(tmp_path):
    if not shutil.which("tsp"):
        pytest.skip("Task Spooler is not installed (Debian: task-spooler)")
    source = shutil.copytree(REPOSITORY / "examples/spooler-engine", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source]
    subprocess.run(pip, check=True)
    shutil.copy(source / "test_spooler.py", tmp_path)
    suite = [sys.executable, "-m", "pytest", "-q", "--numprocesses=2", "--timeout=400", "test_spooler.py"]
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "PYTEST_ADDOPTS": ""}
    done = subprocess.run(suite, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr

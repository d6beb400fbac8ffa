import os
import shlex
import shutil

import pytest

from submitter.testing import Bench
from tests.clusters.condor import condor, condor_folder, condor_pool  # noqa: F401
from tests.clusters.sge import on_sge, sge, sge_cluster  # noqa: F401
from tests.clusters.site import at_site, site_cluster  # noqa: F401

pytest.register_assert_rewrite("tests.engines.site_faults")


@pytest.fixture
def wrap(tmp_path, monkeypatch):
    """Puts a script in front of a real command, for a fault that the test cluster cannot produce."""
    folder = tmp_path / "wrappers"
    folder.mkdir()
    path = os.environ["PATH"]

    def install(program, script):
        real = shlex.quote(shutil.which(program, path=path))
        preamble = f'#!/bin/bash\nreal() {{ {real} "$@"; }}\nhere={shlex.quote(str(folder))}\n'
        (folder / program).write_text(f'{preamble}{script}\nreal "$@"\n')
        (folder / program).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        return folder

    return install


@pytest.fixture
def on_slurm(slurm, project):
    return Bench(slurm.site(), project.folder)

import os
import shlex
import shutil

import pytest

from submitter.testing import Bench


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

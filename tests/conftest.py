import os
import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("submitter.testing")

from tests.clusters.slurm import slurm, slurm_cluster  # noqa: E402, F401
from tests.clusters.twohosts import two_hosts  # noqa: E402, F401
from tests.helpers import REPOSITORY, Project  # noqa: E402


def pytest_configure():
    """Under `nohup` or `&` these are ignored, and would stay so in the programs that tests interrupt."""
    for number, usual in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, lambda *_: None)):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, usual)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"In CI a skip is a failure: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def _own_configuration(monkeypatch, tmp_path_factory):
    """No test sees the developer's profile or run ids."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(home / "site"))
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("SUBMIT_ENGINE", raising=False)
    # Tests share the cores, and PyTorch's threads would spin while they wait for each other.
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session")
def shared_data():
    def find(name):
        path = Path(os.environ.get("SUBMIT_TEST_DATA", REPOSITORY.parent / "shared" / "data")) / name
        if not path.exists():
            pytest.skip(f"{path} is absent; SUBMIT_TEST_DATA names the data folder")
        return path

    return find


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "my 'project' (1)")
    yield project
    project.stop_everything()

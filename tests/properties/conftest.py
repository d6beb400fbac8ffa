import pytest


@pytest.fixture
def without_schedulers(monkeypatch):
    """A dry run asks the scheduler about its hosts if it finds one."""
    monkeypatch.setenv("PATH", "")

import pytest


@pytest.fixture
def without_schedulers(monkeypatch):
    """Hide the schedulers' commands, because a dry run would use them to list the hosts."""
    monkeypatch.setenv("PATH", "")

from urllib.parse import urlsplit

import pytest

from tests.views.conftest import failed_run  # noqa: F401


class Dashboard:
    def __init__(self, project, *flags):
        self.address = project.start("dashboard", "--port", "0", *flags).stdout.readline().strip()
        parts = urlsplit(self.address)
        self.host, self.base, self.token = parts.netloc, f"http://{parts.netloc}", parts.query.removeprefix("token=")


@pytest.fixture
def dashboard(project):
    return Dashboard(project)

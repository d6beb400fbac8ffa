import os

import pytest

from submitter import processes
from submitter.store.lookup import newest_first
from submitter.testing import EngineConformance, SiteUnderTest
from tests.helpers import processes_in


class TestLocal(EngineConformance):
    @pytest.fixture
    def site(self, folder):
        def queue():
            runs = [run for work in folder.rglob(".submit") for run in newest_first(os.fspath(work))]
            return [
                f"{header.id} {process}"
                for run, header in runs
                for process in (*processes_in(f"{run.path} "), *processes.with_variable(f"SUBMIT_RUN={header.id}"))
            ]

        return SiteUnderTest("local", queue, {"slots": 4, "gpus": [0]}, gpu_hosts=())


@pytest.mark.cluster
class TestSlurm(EngineConformance):
    @pytest.fixture
    def site(self, slurm):
        return slurm.site()

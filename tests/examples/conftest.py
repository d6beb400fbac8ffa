import shutil

import pytest

from tests.helpers import REPOSITORY, Project


class Example(Project):
    """A copy of a folder of `examples`, whose runs go to the engine under test."""

    def __init__(self, folder, engine):
        super().__init__(folder)
        self.engine = engine

    def copy(self, name, *programs):
        for program in programs:
            if not shutil.which(program):
                pytest.skip(f"{program} is not installed; run tests/clusters/install.sh")
        source = REPOSITORY / "examples" / name
        ignored = source / ".gitignore"
        generated = ignored.read_text().replace("/", "").split() if ignored.exists() else []
        shutil.copytree(source, self.folder, ignore=shutil.ignore_patterns(".*", *generated), dirs_exist_ok=True)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def submit(self, *flags):
        """Run the pipeline to its end, and return the tasks that were not reused."""
        self.cli("pipeline.yaml", "--wait", *flags)
        return self.tasks_that_ran()

    def tasks_that_ran(self):
        self.latest().wait()
        status = self.json("status")
        assert (status["state"], status["engine"]) == ("succeeded", self.engine)
        return {
            name if task["item"] is None else f"{name}@{task['item']}"
            for name, node in status["nodes"].items()
            for task in node["tasks"]
            if not task["reused"]
        }


@pytest.fixture(params=["local", pytest.param("slurm", marks=pytest.mark.cluster)])
def example(request, project, monkeypatch):
    if request.param == "slurm":
        request.getfixturevalue("slurm")
    monkeypatch.setenv("SUBMIT_ENGINE", request.param)
    return Example(project.folder, request.param)

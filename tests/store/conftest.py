import pytest

from submitter import Pipeline


@pytest.fixture
def ran(project):
    """Runs a pipeline, and returns the tasks that were executed."""

    def run(nodes, state="succeeded", top=None, **options):
        run.status = Pipeline.load(project.pipeline(nodes, **(top or {}))).run(**options)
        assert run.status.state == state, project.latest().explain()
        return project.take_trace()

    return run

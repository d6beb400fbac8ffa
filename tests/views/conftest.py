import io
import os
import shutil
from pathlib import Path

import pytest

from submitter.store.journal import Attempt, JournalWriter
from submitter.store.layout import RunFolder

MARKUP = '<img src=x onerror=alert(1)> "é" & </svg>'


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture
def failed_run(project):
    """Every name and log holds markup."""
    command = """echo "$SUBMIT_NODE"; echo "<svg xmlns='http://www.w3.org/2000/svg'/>" > {{ out }}/plot.svg
        [ $SUBMIT_CHUNK = 0 ]"""
    nodes = {
        "first": {"command": "true", "cpu": "intensive"},
        MARKUP: {"command": command, "needs": "first", "chunks": ["=1+1", "@x"], "retries": 1},
        "last": {"command": "true", "needs_each": MARKUP},
    }
    project.pipeline(nodes, name=MARKUP)
    return project.run("--label", MARKUP, "--slots", 4, code=1)["run"]


class ScriptedRun:
    """A real run that never starts. The test writes its journal, as a runner would, and so chooses every figure."""

    def __init__(self, project, nodes, **top):
        project.pipeline({name: {"command": "true", **node} for name, node in nodes.items()}, **top)
        self.created = project.run("--paused")["created"]
        self.run, self._names = project.latest(), project.latest().node_names
        self._folder = RunFolder.numbered(self.run.status().work, 1)
        os.makedirs(self._folder.journals, exist_ok=True)
        self._journal = JournalWriter.claim(self._folder.element_journal(99, 0, 0), {"restart": "0"}, sync=False)

    def attempt(self, node, chunk, start=1, end=2, reason=None, *, number=1, log=None, **facts):
        """Record an attempt. Times are in seconds from the run's creation."""
        facts = {"host": "n1", "slots": 1, "exit_code": int(bool(reason)), "peak_mb": 1.0, "cpu_s": 0.0, **facts}
        times = {"started": start and self.created + start, "ended": end and self.created + end}
        self._journal.write(
            self._names.index(node), chunk, Attempt(number, reason=reason, **times, **facts), in_batch=True
        )
        if log is not None:
            path = Path(self._folder.log(self._names.index(node), node, chunk, number))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(log)

    def status(self):
        return self.run.status(fresh=True)


def png(colour, size=(16, 9), **options):
    from PIL import Image

    Image.new("RGB", size, colour).save(data := io.BytesIO(), **{"format": "PNG", **options})
    return data.getvalue()

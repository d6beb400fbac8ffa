"""A cluster's runner, started as its job script would, but with no scheduler around it."""

import tempfile
from pathlib import Path

from submitter.interpreter import runner_command
from submitter.planning.program import Chunks, NodeManifest, Program
from submitter.runner.element import JobManifest
from submitter.store import files
from submitter.store.journal import Attempt, JournalReader
from submitter.store.layout import FORMAT, RunFolder

from .environments import ours


class RunnerJob:
    def __init__(self, scratch: Path, chunks: int) -> None:
        self.work = tempfile.mkdtemp(dir=scratch)
        self._folder = folder = RunFolder.numbered(self.work, 1)
        for path in (folder.jobs, folder.journals, f"{self.work}/out"):
            Path(path).mkdir(parents=True)
        node = NodeManifest(0, "node", Program([["true"]], {}, [], []), Chunks(chunks), {"out": f"{self.work}/out"})
        job = JobManifest(
            FORMAT, "1", self.work, 0, f"0-{chunks - 1}", chunks, {}, [], 1, 0, None, None, 0, False, None
        )
        for path, content in (
            (folder.node_manifest(0), node),
            (folder.job_manifest(1), job),
            (folder.job_binding(1), "1"),
        ):
            files.replace(path, files.encode(content))
        library = str(next(ours().parent.glob("lib/python*/site-packages")))
        self.argv = [*runner_command(str(ours() / "python"), "submitter.runner.job", library), folder.path, "1"]
        self.argv += ["id=1", "element=0", "name=1_0", "host=here"]

    def attempts(self) -> list[Attempt]:
        attempts = [attempt for *_, attempt in JournalReader(self._folder.element_journal(1, 0, 0)).read()]
        assert attempts and all(attempt.succeeded for attempt in attempts)
        return attempts

"""Drives an engine without the core. As a program, it submits a job that saves its environment."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from submitter.engine import JobRequest, Prerequisite, Resources, RunFolder, Target
from submitter.store.ledger import Link
from submitter.testing import eventually
from submitter_plugins.engines.sge import GridEngine
from submitter_plugins.engines.slurm import SlurmEngine

RUN_ID = "20260101-000000-abcdef"


class Jobs:
    """Jobs are known here by the scheduler's ids. The default command takes no time."""

    def __init__(self, engine, folder):
        self.engine, self.folder, self.site = engine, RunFolder(str(folder)), engine.site()
        self.numbers = {}
        os.makedirs(self.folder.jobs, exist_ok=True)
        os.chmod(self.folder.jobs, 0o777)

    def submit(self, size=1, command="true", links=(), number=None, **fields):
        number = number or len(self.numbers) + 1
        request = JobRequest(
            number,
            f"test.{RUN_ID}.{number}",
            f"{RUN_ID}.{number}",
            self.folder,
            ["bash", "-c", f'for fact; do declare "$fact"; done; {command}', "bash"],
            Resources(memory_mb=50, time_s=300),
            size,
            [Link(condition, self.numbers[job]) for condition, job in links],
            options=self.engine.NodeOptions(),
            site=self.site,
            may_be_relinked=True,
        )
        ids = {number: job for job, number in self.numbers.items()}
        [(_, job)] = self.engine.submit([replace(request, **fields)], ids)
        self.numbers[job] = number
        return job

    def gate(self, size=1):
        """A job whose elements wait for `open`, even where a hold cannot be released."""
        return self.submit(size, "until [ -e open.$id.$element ]; do sleep 0.1; done")

    def open(self, job, *elements):
        for element in elements:
            Path(self.folder.path, f"open.{job}.{element}").touch()

    def relink(self, job, *prerequisites, elements=None):
        """Each prerequisite is a condition, a job and perhaps its elements."""
        self.engine.relink(Target(job, elements), [Prerequisite(kind, Target(*rest)) for kind, *rest in prerequisites])

    def rows(self, job):
        """The rows of the job's live elements, by element."""
        rows = [row for row in self.engine.query(RUN_ID, self.folder) if row.id == job and row.phase != "ended"]
        return {element: row for row in rows for element in row.elements}

    def phases(self, job):
        return {element: row.phase for element, row in self.rows(job).items()}

    def until(self, job, phases):
        eventually(lambda: self.phases(job) == phases, f"job {job} to be {phases}")


if __name__ == "__main__":
    name, path, number = sys.argv[1:]
    command = f"{sys.executable} -c 'import json, os; print(json.dumps(dict(os.environ)))' > {number}.part"
    jobs = Jobs({"slurm": SlurmEngine, "sge": GridEngine}[name]({}), path)
    jobs.submit(command=f"{command}; mv {number}.part {number}.json", number=int(number))

"""Runs pipelines through Task Spooler (`tsp`), a queue with no arrays, no holds and hardly any dependencies."""

import os
import re
from collections.abc import Mapping, Sequence

from submitter.engine import (
    Capabilities,
    Host,
    JobRequest,
    Phase,
    Reply,
    RunFolder,
    SchedulerEngine,
    SchedulerUnreachable,
    Seen,
    Site,
    Submission,
    Target,
    job_number,
    run_command,
)

_JOB = re.compile(r"^(\d+) +(\w+) .*?\[([\w.-]+)\]", re.MULTILINE)
_PHASES: dict[str, Phase] = {"queued": "queued", "allocating": "queued", "finished": "ended", "skipped": "ended"}


class SpoolerEngine(SchedulerEngine):
    capabilities = Capabilities(dependencies="none", follow_ups="timer", holds=False, ignores=("priority", "licenses"))
    programs = ("tsp",)
    template_package = __name__

    def _run(self, *argv: str) -> Reply:
        return run_command(argv, env=os.environ, timeout_s=self.options.timeout_s)

    def _jobs(self) -> list[tuple[str, str, str]]:
        """List the id, state and label of each job that has a label, as ours do. Other lines are others' commands."""
        return self._run("tsp", "-l").read(_JOB.findall)

    def site(self) -> Site:
        memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        return Site([Host(os.uname().nodename, self._run("tsp", "-S").read(int), memory_mb)], most_elements=1)

    def prepare(self, request: JobRequest, ids: Mapping[int, str]) -> Submission:
        slots = request.resources.slots[0]
        script = self.render("job.sh.j2", request)
        return Submission({request.script: script}, ["tsp", "-n", "-L", request.name, "-N", str(slots), request.script])

    def send(self, request: JobRequest, submission: Submission) -> str:
        self._run(*submission.command).read(str)
        for job_id, _, label in self._jobs():
            if label == request.name:
                return job_id
        raise SchedulerUnreachable("tsp does not list the job that it took.")

    def query(self, run_id: str, folder: RunFolder) -> list[Seen]:
        seen = []
        for job_id, state, label in self._jobs():
            if (number := job_number(run_id, label)) is not None:
                # tsp has no start time, so the job script sleeps for its delay and then creates this file.
                asleep = state == "running" and not os.path.exists(f"{folder.job_script(number)}.awake")
                seen.append(Seen(number, job_id, [0], "waiting" if asleep else _PHASES.get(state, "running")))
        return seen

    def cancel(self, targets: Sequence[Target]) -> None:
        for target in targets:
            state = self._run("tsp", "-s", target.id).stdout.strip()
            if _PHASES.get(state) != "ended":
                self._run("tsp", "-k" if state == "running" else "-r", target.id)

    def element_name(self, job_id: str, element: int) -> str:
        return job_id

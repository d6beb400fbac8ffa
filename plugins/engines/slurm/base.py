"""What is the same for a Slurm job, however it was submitted."""

from __future__ import annotations

import re

from submitter.engine import Capabilities, RunFolder, SchedulerEngine

SCRIPT_TEMPLATE = "slurm/job.sh.j2"


class SlurmBase(SchedulerEngine):
    capabilities = Capabilities(slot_ranges="resize", spans_hosts=True)

    def element_name(self, job_id: str, element: int) -> str:
        return f"{job_id}_{element}"

    def output_path(self, folder: RunFolder, job: int, element: int) -> str:
        return folder.job_output(job, None if "\\" in folder.path else element)

    def diagnose(self, output: str) -> str | None:
        if re.search(r"exceeded (job |step )?memory limit|oom[-_]kill", output, re.IGNORECASE):
            return "out_of_memory"
        return "timeout" if "DUE TO TIME LIMIT" in output else None

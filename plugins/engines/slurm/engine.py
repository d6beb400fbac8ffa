"""The Slurm engine, through sbatch, squeue, sinfo, scontrol and scancel."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from submitter.engine import (
    Capabilities,
    JobRequest,
    Reply,
    RunFolder,
    SchedulerEngine,
    SchedulerError,
    SchedulerUnreachable,
    Seen,
    Site,
    Submission,
    Target,
    format_ranges,
    run_command,
)

from . import replies
from .options import SlurmNodeOptions, SlurmOptions
from .request import clean_environment, job_flags, output_pattern

SCRIPT_TEMPLATE = "slurm/job.sh.j2"
TARGETS_PER_CALL = 500


class SlurmBase(SchedulerEngine):
    """What the `slurm` and `slurm-rest` engines share."""

    capabilities = Capabilities(slot_ranges="resize", spans_hosts=True)

    def element_name(self, job_id: str, element: int) -> str:
        return f"{job_id}_{element}"

    def output_path(self, folder: RunFolder, job: int, element: int) -> str:
        return folder.job_output(job, None if "\\" in folder.path else element)

    def diagnose(self, output: str) -> str | None:
        if re.search(r"exceeded (job |step )?memory limit|oom[-_]kill", output, re.IGNORECASE):
            return "out_of_memory"
        return "timeout" if "DUE TO TIME LIMIT" in output else None


class SlurmEngine(SlurmBase):
    """Submits and controls jobs with Slurm's commands."""

    Options = SlurmOptions
    NodeOptions = SlurmNodeOptions
    programs = ("sbatch", "squeue", "sinfo", "scontrol", "scancel")
    options: SlurmOptions

    def _path(self, program: str) -> str:
        """Return the name to run a Slurm command by. A subclass can put a folder in front."""
        return program

    def _run(self, program: str, *arguments: str) -> Reply:
        cluster = self.options.cluster
        argv = [self._path(program), *([f"--clusters={cluster}"] if cluster else []), *arguments]
        # Without this, squeue cuts a long list of array indices short.
        env = clean_environment() | {"SLURM_BITSTR_LEN": "0"}
        return run_command(argv, env=env, timeout_s=self.options.timeout_s)

    @cached_property
    def _limits(self) -> dict[str, str]:
        return replies.parse_limits(self._run("scontrol", "show", "config").stdout)

    def site(self) -> Site:
        reply = self._run("sinfo", "--noheader", "--all", "--Node", f"--format={replies.HOST_FORMAT}")
        return Site(reply.read(replies.parse_hosts), replies.max_array_elements(self._limits), self._limits)

    def prepare(self, request: JobRequest, ids: Mapping[int, str]) -> Submission:
        script = self.render(SCRIPT_TEMPLATE, request, flags=job_flags(request, ids, self.options))
        # Paths go on the command line, where any character is safe.
        command = [self._path("sbatch"), "--parsable"]
        command += [f"--chdir={request.folder.path}", f"--output={output_pattern(request)}"]
        command += [f"--clusters={self.options.cluster}"] if self.options.cluster else []
        return Submission({request.script: script}, [*command, request.script])

    def send(self, request: JobRequest, submission: Submission) -> str:
        set_flags = re.findall(r"^#SBATCH --([\w-]+)", submission.files[request.script], re.MULTILINE)
        env = clean_environment(set_flags)
        reply = run_command(
            submission.command, env=env, timeout_s=self.options.timeout_s, give_up_on=replies.SBATCH_RETRY_MESSAGE
        )
        if reply.code:
            raise replies.to_error(reply.describe(), reply.stderr + reply.stdout)
        if (accepted := replies.accepted_id(reply.stdout)) is None:
            raise SchedulerUnreachable(f"sbatch's reply holds no clear job id. {reply.describe()}")
        job_id, cluster = accepted
        if cluster and cluster not in (self.options.cluster, os.environ.get("SLURM_CLUSTERS")):
            self._check_visible(job_id, cluster, request)
        return job_id

    def _check_visible(self, job_id: str, cluster: str, request: JobRequest) -> None:
        """Cancel a job that sbatch sent to another cluster, unless squeue shows it here, as it does in a federation."""
        if request.name not in self._squeue(request.folder).read(str):
            argv = [self._path("scancel"), f"--clusters={cluster}", f"--name={request.name}"]
            run_command(argv, env=clean_environment(), timeout_s=self.options.timeout_s)
            raise SchedulerError(
                f"sbatch sent job {job_id} to the cluster {cluster!r}, which squeue here does not show.\n"
                f"  Set `cluster: {cluster}` in the profile's options."
            )

    def _squeue(self, folder: RunFolder) -> Reply:
        # Without --array, squeue merges an array's pending elements, and gives one size and priority for all.
        arguments = ["--noheader", "--all", "--array", "--states=all", f"--user={os.stat(folder.path).st_uid}"]
        arguments += [] if self.options.cluster else ["--federation"]
        return self._run("squeue", *arguments, f"--format={replies.QUEUE_FORMAT}")

    def query(self, run_id: str, folder: RunFolder) -> list[Seen]:
        return self._squeue(folder).read(lambda output: replies.parse_queue(output, run_id))

    def _apply(self, targets: Sequence[Target], *command: str) -> None:
        """Run a command on the targets, in batches."""
        for start in range(0, len(targets), TARGETS_PER_CALL):
            reply = self._run(*command, *map(_id_argument, targets[start : start + TARGETS_PER_CALL]))
            errors = [line for line in reply.stderr.splitlines() if line.strip()]
            if reply.code and not replies.are_harmless(errors):
                raise replies.to_error(reply.describe(), reply.stderr)

    def cancel(self, targets: Sequence[Target]) -> None:
        self._apply(targets, "scancel")

    def hold(self, targets: Sequence[Target]) -> None:
        self._apply(targets, "scontrol", "uhold")

    def release(self, targets: Sequence[Target]) -> None:
        self._apply(targets, "scontrol", "release")

    def resize(self, target: Target, slots: int) -> None:
        # Best effort: a site may forbid it, and the job may have started meanwhile.
        sizes = (f"{field}={slots}" for field in ("CPUsPerTask", "NumCPUs", "MinCPUsNode"))
        self._run("scontrol", "update", f"job={_id_argument(target)}", *sizes)


def _id_argument(target: Target) -> str:
    return target.id if target.elements is None else f"{target.id}_[{format_ranges(target.elements)}]"

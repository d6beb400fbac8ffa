"""The Grid Engine engine, through qsub, qstat, qdel and related commands."""

from __future__ import annotations

import os
import pwd
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest

from submitter.engine import (
    Capabilities,
    JobRequest,
    PlannedNode,
    Reply,
    RunFolder,
    SchedulerEngine,
    SchedulerUnreachable,
    Seen,
    Site,
    Submission,
    Target,
    format_ranges,
    run_command,
)

from . import replies
from .options import GridNodeOptions, GridOptions, check_resources
from .request import CARRIER_PREFIX, directives, qsub_environment, queue_limits_s, time_limit_s, working_folder

TARGETS_PER_CALL = 500
MAX_GPUS_PER_HOST = 64
OUT_OF_TIME = "The job has reached its time limit in Grid Engine."
_JOB_GONE = re.compile(r"does not exist|do not exist|already in deletion")
_DENIED = re.compile(r"neither submit nor admin host|no submit host|SGE_ROOT")


class GridEngine(SchedulerEngine):
    """Submits and controls jobs with Grid Engine's commands."""

    Options = GridOptions
    NodeOptions = GridNodeOptions
    capabilities = Capabilities(follow_ups="all", slot_ranges="native", parks_silently=True)
    programs = ("qsub", "qstat", "qdel", "qhold", "qrls", "qconf", "qselect")
    options: GridOptions

    def shortcomings(self, node: PlannedNode) -> Iterator[str]:
        check_resources(node)
        yield from super().shortcomings(node)
        if node.resources.memory_mb and self.options.memory_resource in ("h_vmem", "s_vmem", "h_data"):
            yield "limits address space here, and a task that fails to allocate is not retried with more memory"

    def _run(self, *argv: str, log_reply: bool = True) -> Reply:
        return run_command(argv, env=os.environ, timeout_s=self.options.timeout_s, log_reply=log_reply)

    def _qstat(self, *arguments: str) -> Reply:
        reply = self._run("qstat", "-xml", *arguments)
        if reply.code and _DENIED.search(reply.stderr + reply.stdout):
            raise replies.to_error(reply)
        return reply

    def _optional_output(self, *argv: str) -> str:
        """Run a command that the site may forbid. A refusal is ignored, but an unreachable scheduler raises."""
        reply = self._run(*argv)
        if reply.code and isinstance(error := replies.to_error(reply), SchedulerUnreachable):
            raise error
        return reply.stdout

    @cached_property
    def _complexes(self) -> dict[str, replies.Complex]:
        return replies.parse_complexes(self._optional_output("qconf", "-sc"))

    def _gpus(self) -> dict[str, int]:
        """Count each queue instance's GPUs. This uses qselect, because qstat reports only the free ones."""
        gpus: dict[str, int] = {}
        for count in range(1, MAX_GPUS_PER_HOST + 1):
            output = self._optional_output("qselect", "-l", f"{self.options.gpu_resource}={count}")
            if not (instances := re.findall(r"^[^\s@]+@\S+$", output, re.MULTILINE)):
                break
            gpus.update(dict.fromkeys(instances, count))
        return gpus

    def site(self) -> Site:
        hosts = self._qstat("-F").read(lambda output: replies.parse_hosts(output, self._complexes, self._gpus()))
        limits = replies.parse_limits(self._optional_output("qconf", "-sconf"))
        return Site(hosts, int(limits.get("max_aj_tasks", 75_000)), limits)

    def prepare(self, request: JobRequest, ids: Mapping[int, str]) -> Submission:
        script = self.render(
            "sge/job.sh.j2",
            request,
            flags=directives(request, ids, self.options, self._complexes if request.site else {}),
            carrier=CARRIER_PREFIX,
            time_limit_s=time_limit_s(request),
            queue_limits_s=queue_limits_s(request.site),
            out_of_time=OUT_OF_TIME,
        )
        # The command line wins over a site's sge_request. The script opens its own output, whatever the path holds.
        command = ["qsub", "-terse", "-V", "-b", "n", "-sync", "n", "-C", "#$", "-o", os.devnull, "-j", "y"]
        return Submission({request.script: script}, [*command, "-wd", working_folder(request), request.script])

    def send(self, request: JobRequest, submission: Submission) -> str:
        env = qsub_environment(in_utc=request.delay_s > 0)
        reply = run_command(submission.command, env=env, timeout_s=self.options.timeout_s)
        if reply.code:
            raise replies.to_error(reply)
        if (job_id := replies.accepted_id(reply.stdout)) is None:
            raise SchedulerUnreachable(f"qsub's reply holds no clear job id. {reply.describe()}")
        return job_id

    def query(self, run_id: str, folder: RunFolder) -> list[Seen]:
        reply = self._qstat("-r", "-s", "a", "-u", _owner(folder))
        rows = reply.read(lambda output: replies.parse_queue(output, run_id))
        if not (parked := sorted({row.id for row in rows if row.phase == "parked"})):
            return rows
        # `qstat -j` prints each job's whole environment.
        details = self._run("qstat", "-j", ",".join(parked[:TARGETS_PER_CALL]), log_reply=False)
        reasons = replies.parse_error_reasons(details.stdout)
        return [
            row._replace(detail=f"{row.detail}: {reasons[row.id]}") if row.reason and row.id in reasons else row
            for row in rows
        ]

    def _apply(self, program: str, names: Sequence[str]) -> None:
        """Run a command on the named jobs, in batches. Jobs that have already ended are no error."""
        for start in range(0, len(names), TARGETS_PER_CALL):
            reply = self._run(program, *names[start : start + TARGETS_PER_CALL])
            if reply.code and not _JOB_GONE.search(reply.stdout + reply.stderr):
                raise replies.to_error(reply)

    def cancel(self, targets: Sequence[Target]) -> None:
        self._apply("qdel", [name for target in targets for name in _id_arguments(target)])

    def _change_holds(self, program: str, targets: Sequence[Target]) -> None:
        # Given several ranges of one job, these commands act only on the first. So each call gets one range per job.
        for names in zip_longest(*map(_id_arguments, targets)):
            self._apply(program, list(filter(None, names)))

    def hold(self, targets: Sequence[Target]) -> None:
        self._change_holds("qhold", targets)

    def release(self, targets: Sequence[Target]) -> None:
        self._change_holds("qrls", targets)

    def element_name(self, job_id: str, element: int) -> str:
        return f"{job_id}.{element + 1}"

    def diagnose(self, output: str) -> str | None:
        return "timeout" if OUT_OF_TIME in output else None


def _owner(folder: RunFolder) -> str:
    try:
        return pwd.getpwuid(os.stat(folder.path).st_uid).pw_name
    except KeyError:
        return "*"


def _id_arguments(target: Target) -> list[str]:
    """Return the target as ids such as `12.3-5`. Grid Engine counts array elements from 1."""
    if target.elements is None:
        return [target.id]
    return [f"{target.id}.{span}" for span in format_ranges(index + 1 for index in target.elements).split(",")]

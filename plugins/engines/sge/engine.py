"""The Grid Engine engine, through qsub, qstat, qdel and related commands."""

from __future__ import annotations

import os
import pwd
import re
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

from submitter.engine import (
    Capabilities,
    Choice,
    JobRequest,
    Owner,
    PlannedNode,
    Prerequisite,
    Presets,
    Reply,
    RunFolder,
    SchedulerEngine,
    SchedulerUnreachable,
    Seen,
    Site,
    SiteFault,
    Submission,
    Target,
    format_ranges,
    run_command,
)

from . import clusters, replies, spellings
from .directives import without_resources, without_task_flags
from .options import GridNodeOptions, GridOptions, check_resources
from .request import (
    CARRIER_PREFIX,
    directives,
    gpu_variable,
    last_directives,
    qsub_environment,
    queue_limits_s,
    time_limit_s,
    working_folder,
)

TARGETS_PER_CALL = 500
MAX_GPUS_PER_HOST = 64
OUT_OF_TIME = "The job has reached its time limit in Grid Engine."
RATE_LIMIT_PAUSES_S = (1, 2, 4)
NO_JOB = "dag-submitter-no-job"
"""qalter ignores an empty list of jobs to wait for, but takes a name that matches none as a job that has ended."""
_SHOWS_ALL_JOBS = re.compile(r"^(SGE|GE|OGS/GE) [0-9]", re.MULTILINE)
"""The versions, as `qstat -help` names them, that cannot hide other users' jobs."""
_JOB_GONE = re.compile(r"does not exist|do not exist|already in deletion")
_DENIED = re.compile(r"neither submit nor admin host|no submit host|SGE_ROOT")


class GridEngine(SchedulerEngine):
    """Submits and controls jobs with Grid Engine's commands."""

    Options = GridOptions
    NodeOptions = GridNodeOptions
    capabilities = Capabilities(
        follow_ups="all",
        slot_ranges="native",
        parks_silently=True,
        verifies=True,
        picks_queue=True,
        relinks="jobs",
        workers_submit=True,
        mails=True,
    )
    programs = ("qsub", "qstat", "qdel", "qhold", "qrls", "qalter", "qconf", "qselect")
    options: GridOptions

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._verified: set[str] = set()

    def presets(self, node_options: Mapping[str, Any]) -> Presets:
        # `send` refuses a job that no host is left for, whatever ruled the others out.
        return Presets(limits_hosts=not self.options.check_hosts)

    def follow_up_directives(self) -> Sequence[str]:
        options = self.options
        return without_task_flags(options.directives, (options.memory_resource, options.gpu_resource))

    def mail_directives(self, address: str) -> Sequence[str]:
        return ["-m e", *[f"-M {address}"] * bool(address)]

    def shortcomings(self, node: PlannedNode) -> Iterator[str]:
        check_resources(node)
        yield from super().shortcomings(node)
        if node.resources.memory_mb and self.options.memory_resource in ("h_vmem", "s_vmem", "h_data"):
            yield "limits address space here, and a task that fails to allocate is not retried with more memory"

    def _run(self, *argv: str, env: Mapping[str, str] = os.environ, log_reply: bool = True) -> Reply:
        """Run a command that is safe to repeat. If it comes too soon after others for the site's limit, wait."""
        for pause_s in (0, *RATE_LIMIT_PAUSES_S):
            time.sleep(pause_s)
            reply = run_command(argv, env=env, timeout_s=self.options.timeout_s, log_reply=log_reply)
            if not reply.code or not replies.RATE_LIMITED.search(reply.stderr + reply.stdout):
                break
        return reply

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

    @cached_property
    def _load_values(self) -> set[str]:
        """The names and shortcuts of the resources that hosts measure again and again."""
        names = self._qstat("-F").read(replies.parse_load_values)
        return names | {alias for alias, entry in self._complexes.items() if entry.name in names}

    def site(self) -> Site:
        hosts = self._qstat("-F").read(lambda output: replies.parse_hosts(output, self._complexes, self._gpus()))
        limits = replies.parse_limits(self._optional_output("qconf", "-sconf"))
        return Site(hosts, int(limits.get("max_aj_tasks", 75_000)), limits)

    def choices(self) -> list[Choice]:
        return [*self._projects(), *spellings.memory_resources(self._complexes)]

    def _projects(self) -> Iterator[Choice]:
        """List the projects that the user may use. Asking qsub spares us the rules of access lists."""
        default = replies.parse_setting(self._optional_output("qconf", "-suser", _user_name()), "default_project")
        names = replies.parse_names(self._optional_output("qconf", "-sprjl"))
        for name in sorted(names, key=lambda name: name != default)[: spellings.MAX_TRIED]:
            reply = self._run("qsub", "-w", "v", "-P", name, "-b", "y", "true")
            if not re.search("no access to project|does not exist", reply.stderr + reply.stdout):
                yield Choice("project", name, name == default)

    def site_faults(self) -> Iterator[SiteFault]:
        yield from spellings.parallel_environment_faults(self.options, self._optional_output, _user_name())
        yield from spellings.gpu_resource_faults(self.options, self._complexes)

    def prepare(self, request: JobRequest, ids: Mapping[int, str]) -> Submission:
        options, complexes = self.options_for(request), self._complexes if request.site else {}
        flags = directives(request, ids, options, complexes)
        script = self.render(
            "sge/job.sh.j2",
            request,
            flags=flags,
            directives=last_directives(request, flags, options),
            gpu_variable=gpu_variable(options, complexes),
            carrier=CARRIER_PREFIX,
            time_limit_s=time_limit_s(request),
            queue_limits_s=queue_limits_s(request.site),
            out_of_time=OUT_OF_TIME,
        )
        # The command line wins over a site's sge_request. The script opens its own output, whatever the path holds.
        command = ["qsub", "-terse", "-V", "-b", "n", "-sync", "n", "-C", "#$", "-o", os.devnull, "-j", "y"]
        return Submission({request.script: script}, [*command, "-wd", working_folder(request), request.script])

    def verify(self, request: JobRequest, submission: Submission) -> None:
        reply = self._verify(submission.command)
        if _finds_no_queue(reply) and not self._checks_hosts(request):
            return
        # `-w v` knows nothing that hosts measure, such as `mem_free` at many sites. We judge those requests ourselves.
        if _finds_no_queue(reply) and request.site and request.site.suitable(replace(request.resources, queue=None)):
            script = submission.files[request.script]
            forced = {name for name in self._load_values if name in self._complexes and self._complexes[name].is_forced}
            if without_resources(script, forced) != script:
                return
            if (rest := without_resources(script, self._load_values)) != script:
                with tempfile.NamedTemporaryFile(dir=request.folder.jobs, prefix=".test-", buffering=0) as file:
                    file.write(os.fsencode(rest))
                    reply = self._verify([*submission.command[:-1], file.name])
        if reply.code:
            raise replies.to_error(reply)

    def _verify(self, command: Sequence[str]) -> Reply:
        reply = self._run(*command[:-1], "-w", "v", command[-1], env=qsub_environment(in_utc=False))
        # Without its number, which names no real job, the same fault always reads the same.
        return reply._replace(stderr=re.sub(r"\bJob [0-9]+ ", "It ", reply.stderr))

    def _checks_hosts(self, request: JobRequest) -> bool:
        """Whether today's hosts are all that a job can get. At some sites they start only when jobs wait."""
        return self.options.check_hosts and bool(request.site and request.site.hosts)

    def send(self, request: JobRequest, submission: Submission) -> str:
        # qsub accepts a job that no queue can ever run. So each kind of request is verified, once.
        kind = repr((request.resources, request.options, request.overrides, request.size is None))
        if kind not in self._verified and self._checks_hosts(request):
            self.verify(request, submission)
            self._verified.add(kind)
        env = qsub_environment(in_utc=request.delay_s > 0)
        reply = run_command(submission.command, env=env, timeout_s=self.options.timeout_s)
        if reply.code:
            raise replies.to_error(reply)
        if (job_id := replies.accepted_id(reply.stdout)) is None:
            raise SchedulerUnreachable(f"qsub's reply holds no clear job id. {reply.describe()}")
        return job_id

    def owner(self) -> Owner:
        return Owner(_user_name(), next(iter(clusters.masters()), ""))

    def why_hidden(self, owner: Owner) -> str | None:
        masters = clusters.masters()
        if owner.scheduler and masters and not any(clusters.is_same_master(owner.scheduler, m) for m in masters):
            return f"SGE_ROOT and SGE_CELL here lead to another cluster, whose master is {masters[0]}"
        if _is_this_user(owner.user) or self._sees_all_jobs:
            return None
        return "this version of Grid Engine may show other users' jobs only to managers"

    @cached_property
    def _sees_all_jobs(self) -> bool:
        if _SHOWS_ALL_JOBS.search(self._run("qstat", "-help").stdout):
            return True
        return _user_name() in replies.parse_names(self._optional_output("qconf", "-sm"))

    def query(self, run_id: str, folder: RunFolder) -> list[Seen]:
        return self.query_owners(run_id, folder, [Owner(str(os.stat(folder.path).st_uid))])

    def query_owners(self, run_id: str, folder: RunFolder, owners: Collection[Owner]) -> list[Seen]:
        users = {_user_name() if _is_this_user(owner.user) else owner.user for owner in owners}
        # A number is only the owner of the run's folder, who need not have submitted anything.
        reply = self._qstat(
            "-r", "-s", "a", "-u", "*" if any(map(str.isdigit, users)) else ",".join(sorted(users)) or "*"
        )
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

    def _apply(self, program: str, names: Sequence[str], *flags: str) -> None:
        """Run a command on the named jobs, in batches. Jobs that have already ended are no error."""
        for start in range(0, len(names), TARGETS_PER_CALL):
            reply = self._run(program, *flags, *names[start : start + TARGETS_PER_CALL])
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

    def relink(self, target: Target, prerequisites: Sequence[Prerequisite]) -> None:
        whole = ",".join(job.id for condition, job in prerequisites if condition != "each")
        each = ",".join(job.id for condition, job in prerequisites if condition == "each")
        self._apply("qalter", [target.id], "-hold_jid", whole or NO_JOB, "-hold_jid_ad", each or NO_JOB)

    def element_name(self, job_id: str, element: int) -> str:
        return f"{job_id}.{element + 1}"

    def diagnose(self, output: str) -> str | None:
        return "timeout" if OUT_OF_TIME in output else None


def _finds_no_queue(reply: Reply) -> bool:
    return bool(reply.code) and "no suitable queues" in reply.stderr + reply.stdout


def _user_name() -> str:
    """This process's user. Grid Engine goes by names, since a user's number can differ from host to host."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _is_this_user(user: str) -> bool:
    return user in (_user_name(), str(os.getuid()))


def _id_arguments(target: Target) -> list[str]:
    """Return the target as ids such as `12.3-5`. Grid Engine counts array elements from 1."""
    if target.elements is None:
        return [target.id]
    return [f"{target.id}.{span}" for span in format_ranges(index + 1 for index in target.elements).split(",")]

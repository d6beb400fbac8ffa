"""The Slurm engine, through sbatch, squeue, sinfo, scontrol and scancel."""

from __future__ import annotations

import math
import os
import pwd
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from submitter.engine import (
    Capabilities,
    Choice,
    Host,
    JobRequest,
    Owner,
    Prerequisite,
    Presets,
    Reply,
    Resources,
    RunFolder,
    SchedulerEngine,
    SchedulerError,
    SchedulerUnreachable,
    Seen,
    Site,
    Submission,
    Target,
    run_command,
)

from . import accounting, replies
from .directives import minutes, readable_flags, script_directives, without_task_flags
from .environment import command_environment, job_environment
from .options import SlurmNodeOptions, SlurmOptions
from .request import dependency, has_arrays, id_argument, job_flags, last_directives, memory_per_cpu_mb, output_pattern
from .tokens import TOKEN_VARIABLE

SCRIPT_TEMPLATE = "slurm/job.sh.j2"
TARGETS_PER_CALL = 500
SPLIT_BY_SLURM = 10
"""How many pending elements of an array with `aftercorr` Slurm gives records of their own."""
MAX_SPLIT = 1000
"""The controller's work in each scheduling pass can grow with the square of an array's records."""


class SlurmBase(SchedulerEngine):
    """What the `slurm` and `slurm-rest` engines share."""

    capabilities = Capabilities(
        slot_ranges="resize", spans_hosts=True, verifies=True, relinks="elements", workers_submit=True, mails=True
    )
    secret_variables = (TOKEN_VARIABLE,)
    options: SlurmOptions

    def presets(self, node_options: Mapping[str, Any]) -> Presets:
        flags = readable_flags([*self.options.directives, *node_options.get("directives", ())])
        variables = self._sbatch_variables()
        queue = flags.get("partition") or (None if self.options.queue else variables.get("SBATCH_PARTITION"))
        reservation = node_options.get("reservation") or self.options.reservation or variables.get("SBATCH_RESERVATION")
        limits_hosts = bool(reservation or flags.keys() & {"reservation", "nodelist", "nodefile"})
        qos = flags.get("qos") or (None if self.options.qos else variables.get("SBATCH_QOS"))
        time_s = _seconds(flags.get("time") or variables.get("SBATCH_TIMELIMIT"))
        return Presets(queue or None, limits_hosts, time_s, qos or None)

    def _sbatch_variables(self) -> Mapping[str, str]:
        return {}

    def follow_up_directives(self) -> Sequence[str]:
        return list(without_task_flags(self.options.directives))

    def mail_directives(self, address: str) -> Sequence[str]:
        return ["--mail-type=END,FAIL", *[f"--mail-user={address}"] * bool(address)]

    def _script(self, request: JobRequest, ids: Mapping[int, str]) -> str:
        options = self.options_for(request)
        flags = job_flags(request, ids, options)
        return self.render(SCRIPT_TEMPLATE, request, flags=flags, directives=last_directives(request, flags, options))

    def _refuse_if_too_long(self, request: JobRequest, submission: Submission, partitions: str) -> None:
        """Raise if a job that Slurm has accepted would wait for ever, as it does without EnforcePartLimits."""
        flags = readable_flags(script_directives(submission.files[request.script]))
        time_s = _seconds(flags.get("time-min") or flags.get("time")) or 0
        hosts = [host for host in request.site.hosts if host.queue in partitions.split(",")] if request.site else []
        limit_s = max((host.most_time_s or math.inf for host in hosts), default=math.inf)
        if time_s > limit_s and not self._has_qos_for_long_jobs():
            raise SchedulerError(f"It would wait for ever in the partition {partitions} (PartitionTimeLimit).")

    @abstractmethod
    def _has_qos_for_long_jobs(self) -> bool:
        """Whether some QOS lets a job run for longer than its partition allows."""

    def submit(self, requests: Sequence[JobRequest], ids: Mapping[int, str]) -> Iterator[tuple[int, str]]:
        for request, (number, job_id) in zip(requests, super().submit(requests, ids), strict=True):
            yield number, job_id
            if (size := request.size or 0) > SPLIT_BY_SLURM and any(link.condition == "each" for link in request.links):
                # Slurm tests `aftercorr` only for elements with their own records, and takes the whole other array in
                # place of a partner that it has purged. The last element is left with the array's record.
                with suppress(SchedulerError):
                    self._split(Target(job_id, range(min(size - 1, MAX_SPLIT))), request.name)

    @abstractmethod
    def _split(self, target: Target, name: str) -> None:
        """Set the name that the elements already have. An update of part of an array gives each element a record."""

    def query(self, run_id: str, folder: RunFolder) -> list[Seen]:
        return self.query_owners(run_id, folder, [Owner(str(os.stat(folder.path).st_uid))])

    def resize(self, target: Target, slots: int) -> None:
        self.resize_to(target, Resources(slots=(slots, slots)))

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

    def _sbatch_variables(self) -> Mapping[str, str]:
        return os.environ

    def _path(self, program: str) -> str:
        """Return the name to run a Slurm command by. A subclass can put a folder in front."""
        return program

    def _run(self, program: str, *arguments: str) -> Reply:
        cluster = self.options.cluster
        argv = [self._path(program), *([f"--clusters={cluster}"] if cluster else []), *arguments]
        # Without this, squeue cuts a long list of array indices short.
        env = command_environment() | {"SLURM_BITSTR_LEN": "0"}
        return run_command(argv, env=env, timeout_s=self.options.timeout_s)

    @cached_property
    def _config_text(self) -> str:
        """Empty if the site keeps it private."""
        return self._run("scontrol", "show", "config").stdout

    @cached_property
    def _config(self) -> dict[str, str]:
        return replies.parse_config(self._config_text)

    @property
    def _limits(self) -> dict[str, str]:
        return replies.parse_limits(self._config_text)

    def site(self) -> Site:
        reply = self._run("sinfo", "--noheader", "--all", "--Node", f"--format={replies.HOST_FORMAT}")
        # With PrivateData=nodes, only an operator may list the hosts.
        hosts = [] if reply.code and replies.is_denied(reply.stderr) else reply.read(replies.parse_hosts)
        return Site(hosts, replies.max_array_elements(self._limits), self._limits)

    @cached_property
    def _partitions_text(self) -> str:
        return self._run("scontrol", "--oneliner", "show", "partition").stdout

    @cached_property
    def _memory_limits(self) -> dict[str, replies.MemoryLimit]:
        return replies.parse_memory_limits(self._partitions_text, self._config)

    def max_memory_mb(self, host: Host) -> int:
        # `sbatch --test-only` passes a job that asks for more, and without EnforcePartLimits it then waits for ever.
        if (limit := self._memory_limits.get(host.queue or "")) is None:
            return host.memory_mb
        return min(host.memory_mb, limit.memory_mb * (host.slots if limit.is_per_cpu else 1))

    def choices(self) -> list[Choice]:
        user, cluster = user_name(), self._config.get("ClusterName")
        where = [f"user={user}", *([f"cluster={cluster}"] if cluster else [])]
        rows = self._accounting("assoc", "where", *where, f"format={accounting.ASSOCIATION_FORMAT}")
        default = rows and self._accounting("user", "where", *where, "format=defaultaccount").strip()
        qos = accounting.parse_qos(rows and self._accounting("qos", f"format={accounting.QOS_FORMAT}"))
        partitions = replies.parse_partitions(self._partitions_text)
        associations = accounting.parse_associations(rows, default)
        return accounting.to_choices(associations, qos, partitions, self.options.account)

    def _accounting(self, *arguments: str) -> str:
        """Ask the accounting database, which a site need not have."""
        argv = [self._path("sacctmgr"), "--noheader", "--parsable2", "show", *arguments]
        try:
            return run_command(argv, env=command_environment(), timeout_s=self.options.timeout_s).read(str)
        except SchedulerError:
            return ""

    def prepare(self, request: JobRequest, ids: Mapping[int, str]) -> Submission:
        # Paths go on the command line, where any character is safe.
        command = [self._path("sbatch"), "--parsable"]
        command += [f"--chdir={request.folder.path}", f"--output={output_pattern(request, self.options)}"]
        command += [f"--clusters={self.options.cluster}"] if self.options.cluster else []
        return Submission({request.script: self._script(request, ids)}, [*command, request.script])

    def _sbatch(self, request: JobRequest, submission: Submission, *extra: str) -> Reply:
        flags = [*readable_flags(script_directives(submission.files[request.script]))]
        # A node that asks for no GPU in so many words gets none.
        flags += ["gpus"] * ("gpus" in request.resources.outright)
        reply = run_command(
            [submission.command[0], *extra, *submission.command[1:]],
            env=job_environment(flags, is_follow_up=request.size is None),
            timeout_s=self.options.timeout_s,
            give_up_on=replies.SBATCH_RETRY_MESSAGE,
        )
        if reply.code:
            raise replies.to_error(reply.describe(), reply.stderr + reply.stdout)
        return reply

    def verify(self, request: JobRequest, submission: Submission) -> None:
        reply = self._sbatch(request, submission, "--test-only")
        if chosen := re.search(r" in partition (\S+)$", reply.stderr, re.MULTILINE):
            self._refuse_if_too_long(request, submission, chosen[1])

    def _has_qos_for_long_jobs(self) -> bool:
        return "PartitionTimeLimit" in self._accounting("qos", "format=flags")

    def send(self, request: JobRequest, submission: Submission) -> str:
        reply = self._sbatch(request, submission)
        if (accepted := replies.accepted_id(reply.stdout)) is None:
            raise SchedulerUnreachable(f"sbatch's reply holds no clear job id. {reply.describe()}")
        job_id, cluster = accepted
        if cluster and cluster not in (self.options.cluster, os.environ.get("SLURM_CLUSTERS")):
            self._check_visible(job_id, cluster, request)
        return job_id

    def _check_visible(self, job_id: str, cluster: str, request: JobRequest) -> None:
        """Cancel a job that sbatch sent to another cluster, unless squeue shows it here, as it does in a federation."""
        if request.name not in self._squeue(()).read(str):
            argv = [self._path("scancel"), f"--clusters={cluster}", f"--name={request.name}"]
            run_command(argv, env=command_environment(), timeout_s=self.options.timeout_s)
            raise SchedulerError(
                f"sbatch sent job {job_id} to the cluster {cluster!r}, which squeue here does not show.\n"
                f"  Set `cluster: {cluster}` in the profile's options."
            )

    def owner(self) -> Owner:
        return Owner(str(os.getuid()), self._config.get("ClusterName", ""))

    def why_hidden(self, owner: Owner) -> str | None:
        here = self._config.get("ClusterName", owner.scheduler)
        if owner.scheduler not in ("", here) and not self._is_in_federation(owner.scheduler):
            return f"this host belongs to the cluster {here}"
        if os.getuid() == 0 or is_this_user(owner.user):
            return None
        if (private := self._config.get("PrivateData")) is None:
            return "Slurm does not say whether it shows other users' jobs"
        return "this site hides other users' jobs (PrivateData=jobs)" if "jobs" in private.split(",") else None

    def _is_in_federation(self, cluster: str) -> bool:
        return bool(re.search(rf"\s{re.escape(cluster)}:", self._run("scontrol", "show", "federation").stdout))

    def _squeue(self, owners: Collection[Owner]) -> Reply:
        # Without --array, squeue merges an array's pending elements, and gives one size and priority for all.
        arguments = ["--noheader", "--all", "--array", "--states=all"]
        # For several users squeue fetches everyone's jobs anyway, and it would refuse one that this host does not know.
        arguments += [f"--user={os.getuid()}"] if all(is_this_user(owner.user) for owner in owners) else []
        arguments += [] if self.options.cluster else ["--federation"]
        return self._run("squeue", *arguments, f"--format={replies.QUEUE_FORMAT}")

    def query_owners(self, run_id: str, folder: RunFolder, owners: Collection[Owner]) -> list[Seen]:
        return self._squeue(owners).read(lambda output: replies.parse_queue(output, run_id))

    def _apply(self, targets: Sequence[Target], *command: str) -> None:
        """Run a command on the targets, in batches."""
        for start in range(0, len(targets), TARGETS_PER_CALL):
            self._change(*command, *map(id_argument, targets[start : start + TARGETS_PER_CALL]))

    def _change(self, *command: str) -> None:
        """Run a command that changes jobs. Those that have started or ended meanwhile are no error."""
        reply = self._run(*command)
        if reply.code and not replies.are_harmless([line for line in reply.stderr.splitlines() if line.strip()]):
            raise replies.to_error(reply.describe(), reply.stderr)

    def cancel(self, targets: Sequence[Target]) -> None:
        self._apply(targets, "scancel")

    def hold(self, targets: Sequence[Target]) -> None:
        self._apply(targets, "scontrol", "uhold")

    def release(self, targets: Sequence[Target]) -> None:
        self._apply(targets, "scontrol", "release")

    def resize_to(self, target: Target, resources: Resources) -> None:
        # Best effort: a site may forbid it, and the job may have started meanwhile.
        sizes = [f"{field}={resources.slots[0]}" for field in ("CPUsPerTask", "NumCPUs", "MinCPUsNode")]
        if memory_mb := memory_per_cpu_mb(resources, self.options):
            sizes.append(f"MinMemoryCPU={memory_mb}")
        self._run("scontrol", "update", f"job={id_argument(target)}", *sizes)

    def relink(self, target: Target, prerequisites: Sequence[Prerequisite]) -> None:
        in_arrays = has_arrays(self.options, self._limits)
        job = id_argument(target) if in_arrays else target.id
        self._change("scontrol", "update", f"job={job}", f"dependency={dependency(prerequisites, in_arrays=in_arrays)}")

    def _split(self, target: Target, name: str) -> None:
        self._run("scontrol", "update", f"job={id_argument(target)}", f"JobName={name}")


def _seconds(time: str | None) -> int | None:
    """Read one of sbatch's times. None stands for no limit, or for a value that sbatch will refuse."""
    try:
        return 60 * minutes(time or "")
    except ValueError:
        return None


def user_name() -> str:
    """This process's user. A worker may know no names but the one that Slurm tells it."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return os.environ.get("SLURM_JOB_USER", str(os.getuid()))


def is_this_user(user: str) -> bool:
    return user == str(os.getuid()) or user == user_name()

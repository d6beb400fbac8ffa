"""The Slurm engine through slurmrestd, for machines that share the file system but have no Slurm commands."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import quote

from submitter.engine import (
    Choice,
    InputError,
    JobRequest,
    Owner,
    PlannedNode,
    Prerequisite,
    QueueFull,
    QueueFullOrRefused,
    Resources,
    RunFolder,
    SchedulerError,
    SchedulerUnreachable,
    Seen,
    Site,
    Submission,
    Target,
    run_command,
)

from . import accounting, replies, rest_replies
from .directives import parse_directives, script_directives
from .engine import SlurmBase, SlurmEngine, is_this_user, user_name
from .environment import CARRIER_VARIABLE, command_environment
from .request import dependency, has_arrays, memory_per_cpu_mb, output_pattern
from .rest_client import Client, RestReply
from .rest_control import JobControl
from .rest_fields import to_fields
from .rest_options import RestNodeOptions, RestOptions
from .rest_versions import NEWEST, Api
from .tokens import Token

ORIGIN_VARIABLE = "SUBMIT_SLURM_REST"
"""Set in each job to the API version and URL that its run was submitted through."""
TEST_JOB_DELAY = "now+3600"
_USUAL_FOLDERS = ("/usr/bin", "/usr/local/bin", "/opt/slurm/bin", "/usr/local/slurm/bin")


class SlurmRestEngine(SlurmBase):
    """Submits and controls jobs through slurmrestd.

    Jobs do not inherit the token, so a follow-up job uses Slurm's commands instead if its worker has them.
    """

    Options = RestOptions
    NodeOptions = RestNodeOptions
    options: RestOptions

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._client = Client(self.options)
        self._inherited_version = _version_from_job(self._client.url)
        version = self.options.pinned_version or self._inherited_version
        self._set_api(Api.assumed(version) if version else None)

    def _set_api(self, api: Api | None) -> None:
        """Record the API version, or None while it is unknown, as it is in planning and dry runs.

        Holds stay off until we know that the version can release a job.
        """
        self._assumed_api = api or Api.assumed(NEWEST)
        self.capabilities = replace(  # type: ignore[misc]
            SlurmBase.capabilities,
            holds=bool(api and api.can_release),
            relinks="elements" if self._assumed_api.accepts_element_ids else "jobs",
        )

    @cached_property
    def _api(self) -> Api:
        self._set_api(self._client.find_api())
        return self._assumed_api

    @cached_property
    def _commands(self) -> WorkerCommands | None:
        """The engine to use instead of slurmrestd, if this is a job on a worker that has Slurm's commands."""
        if self._inherited_version and self.options.allows_commands:
            folder = _find_commands(self.options)
            return WorkerCommands(self.options, folder) if folder else None
        return None

    def shortcomings(self, node: PlannedNode) -> Iterator[str]:
        if node.options.get("job_fields") and self.options.allows_commands:
            raise InputError(
                "a retry through sbatch on a worker would lose this node's job_fields",
                "Use `directives`, or set `worker_commands: false` and a `token_file` in the profile.",
            )
        return super().shortcomings(node)

    def _get(self, path: str, area: str = "slurm") -> RestReply:
        reply = self._client.call("GET", self._api, path, area=area)
        if reply.failed:
            raise SchedulerUnreachable(reply.describe())
        return reply

    @cached_property
    def _limits(self) -> dict[str, str]:
        # A site may keep its configuration private.
        reply = self._client.call("GET", self._api, "conf") if self._api.reports_limits else None
        return reply.read(rest_replies.parse_limits) if reply and not reply.failed else {}

    def site(self) -> Site:
        if self._commands:
            return self._commands.site()
        try:
            partitions = self._get("partitions/").body
            hosts = self._get("nodes/").read(lambda nodes: rest_replies.parse_hosts(nodes, partitions))
        except SchedulerUnreachable as error:
            # With PrivateData=nodes, only an operator may list the hosts.
            if not replies.is_denied(str(error)):
                raise
            hosts = []
        max_array_elements = replies.max_array_elements(
            self._limits, self.options.max_array or replies.DEFAULT_ARRAY_SIZE
        )
        return Site(hosts, max_array_elements, self._limits)

    def choices(self) -> list[Choice]:
        partitions, associations, qos = [], [], {}
        # A site need not show its partitions, have an accounting database, or serve that here.
        with suppress(SchedulerError):
            partitions = self._get("partitions/").read(rest_replies.parse_partitions)
            reply = self._get(f"associations/?user={quote(self.owner().user)}", "slurmdb")
            associations = reply.read(accounting.parse_rest_associations)
            qos = self._get("qos/", "slurmdb").read(accounting.parse_rest_qos)
        return accounting.to_choices(associations, qos, partitions, self.options.account)

    def prepare(self, request: JobRequest, ids: Mapping[int, str]) -> Submission:
        request = replace(request, comment=rest_replies.comment_with_size(request))
        if self._commands:
            return self._commands.prepare(request, ids)
        script = self._script(request, ids)
        return Submission({request.script: script}, ["POST", self._client.address(self._assumed_api, "job/submit")])

    def _body(
        self, request: JobRequest, script: str, api: Api, environment: Mapping[str, str], **flags: str
    ) -> dict[str, Any]:
        """Build the request body from the script's `#SBATCH` lines, so that a profile's template works as in sbatch."""
        try:
            directives = parse_directives(script_directives(script)) | flags
            if request.notice_s and api.uses_sbatch_names:
                # These versions refuse the `B:` that sends the signal to the runner. It times the limit by itself.
                directives.pop("signal", None)
            job = to_fields(directives, api)
        except ValueError as error:
            raise SchedulerError(f"{request.script}: {error}") from None
        job |= {
            "current_working_directory": request.folder.path,
            "standard_output": output_pattern(request, self.options),
        }
        job |= {**self.options.job_fields, **request.options.job_fields}
        if "cpus_per_task" in job:
            # sbatch sets this variable. slurmd updates it to the real grant, but does not add it if it is missing.
            environment = {**environment, "SLURM_CPUS_PER_TASK": str(job["cpus_per_task"])}
        listed = [f"{name}={value}" for name, value in environment.items()]
        return {"job": job | {"environment": environment if api.uses_sbatch_names else listed}, "script": script}

    def preview(self, requests: Sequence[JobRequest]) -> list[Submission]:
        shown = []
        for request, (files, command) in zip(requests, super().preview(requests), strict=True):
            body = self._body(request, files[request.script], self._assumed_api, {"...": "yours, without the token"})
            text = json.dumps(body | {"script": "the script above"}, indent=2, ensure_ascii=False)
            shown.append(Submission({**files, "request body": text}, command))
        return shown

    def send(self, request: JobRequest, submission: Submission) -> str:
        if self._commands:
            return self._commands.send(request, submission)
        return self._post(request, submission)

    def verify(self, request: JobRequest, submission: Submission) -> None:
        """slurmrestd cannot test a job, so submit it to start in an hour, and cancel it."""
        if self._commands:
            return self._commands.verify(request, submission)
        job_id = self._post(request, submission, begin=TEST_JOB_DELAY)
        try:
            partitions = self._get(f"job/{job_id}").read(lambda body: str(body["jobs"][0]["partition"]))
        finally:
            self.cancel([Target(job_id)])
        self._refuse_if_too_long(request, submission, partitions)
        # Slurm accepts such a job, and lets it wait for ever.
        if (
            request.site
            and 0 < max((host.slots for host in request.site.hosts), default=0) < request.resources.slots[0]
        ):
            raise SchedulerError("No host in any partition has that many CPUs.")
        return None

    def _has_qos_for_long_jobs(self) -> bool:
        with suppress(SchedulerError):
            return "PARTITION_TIME_LIMIT" in json.dumps(self._get("qos/", "slurmdb").body)
        return False

    def _post(self, request: JobRequest, submission: Submission, **flags: str) -> str:
        environment = _job_environment(self._client.token(), self._api.version, self._client.url)
        body = self._body(request, submission.files[request.script], self._api, environment, **flags)
        reply = self._client.call("POST", self._api, "job/submit", body)
        if job_id := reply.read(rest_replies.accepted_id):
            return job_id
        if any("array specification" in error for error in reply.errors):
            raise SchedulerError(
                f"{reply.describe()}\n  Set `max_array` in the profile to the site's MaxArraySize, or 1 for none."
            )
        error, user = reply.to_error(), self.owner().user
        is_unclear = isinstance(error, QueueFullOrRefused) and request.size
        # A partition or a QOS can have a cap of its own, which a follow-up job elsewhere says nothing about.
        if is_unclear and self._get("jobs/").read(lambda jobs: rest_replies.has_work_in(jobs, user, body["job"])):
            raise QueueFull(str(error))
        raise error

    def owner(self) -> Owner:
        # The profile's `url` fixes the cluster.
        return Owner(user_name() if self._commands else self._client.user(self._client.token()))

    def why_hidden(self, owner: Owner) -> str | None:
        if self._commands:
            return self._commands.why_hidden(owner)
        if self.owner().user in (owner.user, "root") or (owner.user.isdecimal() and is_this_user(owner.user)):
            return None
        if self._get("jobs/").read(lambda body: rest_replies.has_job_of(body, owner.user)):
            return None
        return "slurmrestd lists no job of their owner's, and does not say whether it hides other users' jobs"

    def query_owners(self, run_id: str, folder: RunFolder, owners: Collection[Owner]) -> list[Seen]:
        if self._commands:
            return self._commands.query_owners(run_id, folder, owners)
        users = {owner.user for owner in (self.owner(), *owners)}
        return self._get("jobs/").read(lambda body: rest_replies.parse_queue(body, run_id, *users))

    @cached_property
    def _control(self) -> WorkerCommands | JobControl:
        return self._commands or JobControl(self._client, self._api)

    def cancel(self, targets: Sequence[Target]) -> None:
        self._control.cancel(targets)

    def hold(self, targets: Sequence[Target]) -> None:
        self._control.hold(targets)

    def release(self, targets: Sequence[Target]) -> None:
        self._control.release(targets)

    def resize_to(self, target: Target, resources: Resources) -> None:
        if isinstance(self._control, WorkerCommands):
            self._control.resize_to(target, resources)
        else:
            self._control.resize(target, resources.slots[0], memory_per_cpu_mb(resources, self.options))

    def relink(self, target: Target, prerequisites: Sequence[Prerequisite]) -> None:
        if isinstance(self._control, WorkerCommands):
            self._control.relink(target, prerequisites)
        else:
            in_arrays = has_arrays(self.options, self._limits)
            job = target if in_arrays else Target(target.id)
            self._control.relink(job, dependency(prerequisites, in_arrays=in_arrays))

    def _split(self, target: Target, name: str) -> None:
        if isinstance(self._control, WorkerCommands):
            self._control._split(target, name)
        else:
            self._control.split(target, name)


def _job_environment(token: Token, version: int, url: str) -> dict[str, str]:
    """Return the environment for a job, without any variable that contains the token.

    `SLURM_*` variables are left out too: this machine's SLURM_CONF would mean nothing on a worker. So are `SBATCH_*`
    variables, which slurmrestd ignores and a retry through sbatch would obey.
    """
    inherited = {
        name: value
        for name, value in command_environment().items()
        if token.secret not in value and not name.startswith(("SLURM_", "SBATCH_", CARRIER_VARIABLE))
    }
    # sbatch passes the umask on in this way. Without it, results would get slurmd's.
    umask = os.umask(0o077)
    os.umask(umask)
    return inherited | {"SLURM_UMASK": f"0{umask:03o}", ORIGIN_VARIABLE: f"{version} {url}"}


def _version_from_job(url: str) -> int | None:
    """Return the API version that the surrounding job was submitted with, or None if it did not come through `url`."""
    version, _, origin = os.environ.get(ORIGIN_VARIABLE, "").partition(" ")
    return int(version) if origin == url and version.isdecimal() else None


class WorkerCommands(SlurmEngine):
    """The `slurm` engine, with its commands in a folder that the inherited PATH may lack."""

    def __init__(self, options: RestOptions, folder: str) -> None:
        self.options, self._folder = options, folder

    def _path(self, program: str) -> str:
        return os.path.join(self._folder, program)


def _find_commands(options: RestOptions) -> str | None:
    """Return the first folder with Slurm commands that work on this host."""
    chosen = options.worker_commands
    folders = [os.path.expanduser(chosen)] if isinstance(chosen, str) else [*os.get_exec_path(), *_USUAL_FOLDERS]
    for folder in filter(os.path.isabs, dict.fromkeys(folders)):
        if all(shutil.which(program, path=folder) for program in SlurmEngine.programs):
            try:
                argv = [os.path.join(folder, "sbatch"), "--version"]
                if run_command(argv, env=command_environment(), timeout_s=options.timeout_s).code == 0:
                    return folder
            except SchedulerError:
                continue
    return None

"""The HTCondor engine. Each batch of work is one DAG, and a follow-up job is held until a DAG releases it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from submitter.engine import (
    Capabilities,
    JobRequest,
    Owner,
    PlannedNode,
    Presets,
    Reply,
    RunFolder,
    SchedulerEngine,
    SchedulerError,
    SchedulerUnreachable,
    Seen,
    Site,
    SiteFault,
    Submission,
    Target,
    replace_file,
    run_command,
)

from . import domains, replies
from .dag import Dag, all_ended, fence, node_name, record_blocked, to_arrays, work_id
from .options import HTCondorNodeOptions, HTCondorOptions
from .request import (
    FALLBACK_DELAY_S,
    access_point_commands,
    check_names,
    clean_environment,
    own_requirements,
    run_id_of,
    work_commands,
)

MAX_ELEMENTS = 5000
"""The largest array. It is kept small because each element's POST script reads the array's whole `.ends` file."""
TERMS_PER_CALL = 200
UNMANAGED_DELAY_S = 5
JOB_LIMITS = ("MAX_JOBS_PER_OWNER", "MAX_JOBS_SUBMITTED", "MAX_RUNNING_SCHEDULER_JOBS_PER_OWNER")
SCHEDD_SETTINGS = (*JOB_LIMITS, "FULL_HOSTNAME", "SCHEDD_NAME", "FILESYSTEM_DOMAIN", "UID_DOMAIN")
RESERVED_JOBS = 4
"""Places under the site's job limit that are kept free for DAGMan itself and the follow-up jobs."""
_REWRITTEN_IN_FOLDERS = re.compile(r"\$\$\(|\\[\\/]|/\\|[\x00-\x1f\udc80-\udcff]")
_NOTHING_MATCHED = re.compile(
    r"Couldn't find/\w+ all jobs matching|Failed to set attribute .* by constraint", re.IGNORECASE
)


class HTCondorEngine(SchedulerEngine):
    """Submits and controls jobs with HTCondor's commands and DAGMan."""

    Options = HTCondorOptions
    NodeOptions = HTCondorNodeOptions
    capabilities = Capabilities(
        dependencies="batch",
        slot_ranges="native",
        holds=False,
        ignores=("queue",),
        submits_one_by_one=False,
        mails=True,
    )
    programs = (
        "condor_submit_dag",
        "condor_submit",
        "condor_q",
        "condor_qedit",
        "condor_release",
        "condor_rm",
        "condor_status",
        "condor_config_val",
    )
    options: HTCondorOptions

    def _run(self, *argv: str) -> Reply:
        return run_command(argv, env=clean_environment(), timeout_s=self.options.timeout_s)

    def _ads(self, constraint: str) -> list[replies.Ad]:
        columns = replies.autoformat(replies.QUEUE_COLUMNS)
        return self._run("condor_q", "-allusers", "-constraint", constraint, *columns).read(replies.parse_queue)

    def _ads_of_run(self, run_id: str) -> list[replies.Ad]:
        return self._ads(f'DagSubmitterRun == "{run_id}"')

    def _apply(self, program: str, terms: Sequence[str], *arguments: str) -> None:
        """Run a command on those of our jobs that match any of the ClassAd expressions in `terms`."""
        for start in range(0, len(terms), TERMS_PER_CALL):
            either = " || ".join(terms[start : start + TERMS_PER_CALL])
            reply = self._run(program, "-constraint", f"isString(DagSubmitterRun) && ({either})", *arguments)
            if reply.code and not _NOTHING_MATCHED.search(reply.stderr + reply.stdout):
                raise replies.to_error(reply.describe(), reply.stderr + reply.stdout)

    def mail_directives(self, address: str) -> Sequence[str]:
        # The subject has only the job's id, so the name goes into the text.
        always = ["notification = Complete", "email_attributes = JobBatchName"]
        return [*always, *[f"notify_user = {address}"] * bool(address)]

    def shortcomings(self, node: PlannedNode) -> Iterator[str]:
        check_names(node.resources, self.options.features)
        return super().shortcomings(node)

    def presets(self, node_options: Mapping[str, Any]) -> Presets:
        requirements = own_requirements([*self.options.directives, *node_options.get("directives", ())])
        return Presets(limits_hosts=any(term != domains.ANY_FILE_SYSTEM for term in requirements))

    @cached_property
    def _config(self) -> dict[str, str]:
        """The schedd's own settings, which are the same from every host. Empty if it does not give them."""
        return replies.parse_config(self._run("condor_config_val", "-schedd", "-verbose", *SCHEDD_SETTINGS).stdout)

    @property
    def _limits(self) -> dict[str, str]:
        values = {name: value for name, value in self._config.items() if re.fullmatch(r"[0-9]{1,10}", value)}
        return {name: values[name] for name in JOB_LIMITS if int(values.get(name, 2**31)) < 2**31 - 1}

    def site(self) -> Site:
        features = self.options.features
        # condor_status evaluates these against the machine's ad alone, so there is no TARGET.
        tests = [re.sub(r"(?i)\bTARGET\.", "", f"({expression}) =?= true") for expression in features.values()]
        columns = replies.autoformat([*replies.HOST_COLUMNS, *tests, self._closed_test()])
        reply = self._run("condor_status", "-constraint", "DynamicSlot =!= true", *columns)
        return Site(reply.read(lambda output: replies.parse_hosts(output, list(features))), MAX_ELEMENTS, self._limits)

    def _closed_test(self) -> str:
        """Return a ClassAd expression that is true for a slot in which none of our jobs will start."""
        tests = ['State =?= "Drained"', "Offline =?= true", "Start =?= false"]
        domain = domains.required_file_system(self._config, own_requirements(self.options.directives))
        return " || ".join(tests + [f'(FileSystemDomain != "{domain}") =?= true'] * bool(domain))

    @cached_property
    def _machine_domains(self) -> set[domains.Domains]:
        columns = replies.autoformat(replies.DOMAIN_COLUMNS)
        return self._run("condor_status", "-constraint", "DynamicSlot =!= true", *columns).read(replies.parse_domains)

    def site_faults(self) -> Iterator[SiteFault]:
        directives = self.options.directives
        return domains.faults(self._config, self._machine_domains, directives, own_requirements(directives))

    def prepare(self, request: JobRequest, ids: Mapping[int, str]) -> Submission:
        if request.size is not None:
            return self._prepare_dag([request])
        description = self.render(
            "htcondor/follow-up.sub.j2",
            request,
            commands=access_point_commands(request, self.options_for(request)),
            delay_s=FALLBACK_DELAY_S if request.links else request.delay_s,
        )
        return Submission(
            self._job_files(request, description), _in_jobs_folder(request, "condor_submit", _submit_file(request))
        )

    def _job_files(self, request: JobRequest, description: str) -> dict[str, str]:
        script = self.render("htcondor/job.sh.j2", request)
        return {request.script: script, f"{request.folder.jobs}/{_submit_file(request)}": description}

    def _prepare_dag(self, requests: Sequence[JobRequest]) -> Submission:
        first, arrays = requests[0], to_arrays(requests)
        number, run_id = first.number, run_id_of(first)
        stem = f"{first.folder.jobs}/{number}"
        files: dict[str, str] = {}
        for request in requests:
            commands = work_commands(request, self.options)
            description = self.render("htcondor/job.sub.j2", request, commands=commands, run_id=run_id, dag=number)
            files |= self._job_files(request, description)
        nodes = {array.number: [node_name(array.number, index) for index in range(array.size)] for array in arrays}
        files[f"{stem}.dag"] = self.render("htcondor/graph.dag.j2", first, jobs=requests, arrays=arrays, nodes=nodes)
        files[f"{stem}.dag.sh"] = self.render("htcondor/hooks.sh.j2", first, arrays=arrays, run_id=run_id)
        files[f"{stem}.graph"] = json.dumps(arrays) + "\n"
        # Unlike -import_env, an appended `getenv` does not write the environment to the .condor.sub file.
        commands = access_point_commands(first, self.options) | {"+DagSubmitterRole": '"dagman"'}
        appended = [word for name, value in commands.items() for word in ("-append", f"{name} = {value}")]
        name = f"{first.name.partition('.')[0]}.{run_id}.{number}"
        command = ["condor_submit_dag", "-batch-name", name, *appended, f"{number}.dag"]
        return Submission(files, _in_jobs_folder(first, *_dagman_settings(first.site), *command))

    def preview(self, requests: Sequence[JobRequest]) -> list[Submission]:
        return [submission for _, submission in self._submissions(requests)]

    def _submissions(self, requests: Sequence[JobRequest]) -> Iterator[tuple[list[JobRequest], Submission]]:
        if work := [request for request in requests if request.size is not None]:
            yield work, self._prepare_dag(work)
        yield from (([request], self.prepare(request, {})) for request in requests if request.size is None)

    def submit(self, requests: Sequence[JobRequest], ids: Mapping[int, str]) -> Iterator[tuple[int, str]]:
        for batch, submission in self._submissions(requests):
            for path, text in submission.files.items():
                replace_file(path, text)
            cluster = self.send(batch[0], submission)
            for request in batch:
                yield request.number, cluster if request.size is None else work_id(cluster, request.number)

    def send(self, request: JobRequest, submission: Submission) -> str:
        reply = self._run(*submission.command)
        cluster = replies.accepted_cluster(reply.stdout)
        if cluster is None and reply.code:
            raise replies.to_error(reply.describe(), reply.stderr + reply.stdout)
        if cluster is None:
            raise SchedulerUnreachable(f"HTCondor's reply holds no clear job id. {reply.describe()}")
        if request.size is None and request.links:
            self._release_if_due(request, cluster)
        return cluster

    def _release_if_due(self, follow_up: JobRequest, cluster: str) -> None:
        """Release a new follow-up job if what it waits for happened before it was queued."""
        linked = {link.job for link in follow_up.links}
        ads = self._ads_of_run(run_id_of(follow_up))
        dags = [dag for dag in Dag.all_in(follow_up.folder, ads) if not linked.isdisjoint(dag.arrays)]
        for dag in dags:
            record_blocked(dag, dag.states())
        # Read the states again: a POST script may have counted just before the blocked elements were recorded.
        awaited = [states for dag in dags for job, states in dag.states().items() if job in linked]
        if any(all_ended(states) or any(phase == "parked" for phase, _, _ in states) for states in awaited):
            self._apply("condor_release", [f"ClusterId == {cluster}"])
        elif not all(dag.is_managed for dag in dags):
            # Jobs of a removed DAG are still leaving the queue, and no POST script will report their end.
            self._apply("condor_qedit", [f"ClusterId == {cluster}"], "DagSubmitterDelay", str(UNMANAGED_DELAY_S))

    def owner(self) -> Owner:
        host, name = self._config.get("FULL_HOSTNAME", ""), self._config.get("SCHEDD_NAME")
        # As in HTCondor, a name with an at sign is complete. Such a schedd can move between hosts.
        return Owner(str(os.getuid()), host if not name else name if "@" in name else f"{name}@{host}")

    def why_hidden(self, owner: Owner) -> str | None:
        if not owner.scheduler or owner.scheduler == (here := self.owner().scheduler):
            return None
        if not here:
            del self._config
            raise SchedulerUnreachable(f"condor_config_val cannot tell whether the schedd here is {owner.scheduler}.")
        return f"condor_q here lists only the jobs of the access point {here}"

    def _is_unfit(self, ad: replies.Ad) -> bool:
        """Whether a job asks for a file system domain that the pool's machines are all outside of."""
        if not (domain := ad.unmatched_domain.lower()):
            return False
        try:
            machines = self._machine_domains
        except SchedulerError:
            # The queue's listing is good without the collector.
            machines = self._machine_domains = set()
        return bool(machines) and all(machine.files != domain for machine in machines)

    def query(self, run_id: str, folder: RunFolder) -> list[Seen]:
        ads = [ad._replace(is_unfit=self._is_unfit(ad)) for ad in self._ads_of_run(run_id)]
        found = [Seen(ad.job, str(ad.cluster), [0], *ad.state()) for ad in ads if ad.role == "follow-up"]
        return found + [seen for dag in Dag.all_in(folder, ads) for seen in dag.seen()]

    def cancel(self, targets: Sequence[Target]) -> None:
        terms = [f"ClusterId == {target.id}" for target in targets if "/" not in target.id]
        by_dagman: dict[int, dict[int, Sequence[int] | None]] = {}
        for target in targets:
            dagman, _, job = target.id.partition("/")
            if job:
                by_dagman.setdefault(int(dagman), {})[int(job)] = target.elements
        self._apply("condor_rm", terms)
        for cluster, jobs in by_dagman.items():
            self._withdraw(cluster, jobs)

    def _withdraw(self, cluster: int, jobs: Mapping[int, Sequence[int] | None]) -> None:
        """Cancel array elements of a DAG. DAGMan cannot forget a node, so fence them first, then remove queued ones."""
        ads = self._ads(f"isString(DagSubmitterRun) && (ClusterId == {cluster} || DAGManJobId == {cluster})")
        manager = next((ad for ad in ads if ad.role == "dagman"), None)
        dag = manager and Dag(RunFolder(os.path.dirname(manager.folder)), manager.job, ads)
        terms = []
        for job, elements in jobs.items():
            if dag:
                fence(dag.folder, job, range(dag.arrays[job].size) if elements is None else elements)
            chosen = "" if elements is None else f" && member(DagSubmitterElement, {{{','.join(map(str, elements))}}})"
            terms.append(f"DAGManJobId == {cluster} && DagSubmitterJob == {job}{chosen}")
        self._apply("condor_rm", terms)
        if dag and manager:
            self._after_withdrawal(dag, manager, jobs.keys())

    def _after_withdrawal(self, dag: Dag, manager: replies.Ad, jobs: Collection[int]) -> None:
        """Do what the POST scripts of the withdrawn elements would have done, and end a DAG with nothing left."""
        record_blocked(dag, dag.states())
        finished = {job for job in dag.arrays if dag.is_finished(job)}
        if len(finished) == len(dag.arrays):
            self._apply("condor_rm", [f"ClusterId == {manager.cluster}"])
        awaiting = f'DagSubmitterRun == "{manager.run_id}" && HoldReasonCode == {replies.SUBMITTED_ON_HOLD}'
        terms = [f"{awaiting} && member({job}, DagSubmitterAwaits)" for job in finished.intersection(jobs)]
        self._apply("condor_release", terms)

    def element_name(self, job_id: str, element: int) -> str:
        dagman, _, job = job_id.partition("/")
        return f"{dagman}/{node_name(job, element)}" if job else f"{job_id}.0"


def _submit_file(request: JobRequest) -> str:
    return f"{request.number}.sub"


def _in_jobs_folder(request: JobRequest, *argv: str) -> list[str]:
    """Make a command run in the jobs folder. Submit and DAG files cannot quote paths, so they use relative names."""
    if found := _REWRITTEN_IN_FOLDERS.search(request.folder.jobs):
        raise SchedulerError(
            f"HTCondor cannot use a folder with {found[0]!r} in its path.\n  Name another work folder with --work."
        )
    return ["env", f"--chdir={request.folder.jobs}", *argv]


def _dagman_settings(site: Site | None) -> list[str]:
    """Return DAGMan's settings as variables. A CONFIG line in the DAG would put an absolute path in a submit file."""
    # A node that cannot be submitted holds up all others, so give up soon. Warnings must not end the DAG.
    settings = {"MAX_SUBMIT_ATTEMPTS": 3, "USE_STRICT": 0, "MAX_RESCUE_NUM": 0}
    if limits := [int(site.limits[name]) for name in JOB_LIMITS[:2] if site and name in site.limits]:
        settings["MAX_JOBS_SUBMITTED"] = max(1, min(limits) - RESERVED_JOBS)
    return [f"_CONDOR_DAGMAN_{name}={value}" for name, value in settings.items()]

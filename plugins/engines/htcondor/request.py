"""Builds an HTCondor job's submit commands and environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping

from submitter.engine import InputError, JobRequest, Resources

from .options import HTCondorOptions, is_reserved, split_directive

FALLBACK_DELAY_S = 1800
"""A follow-up job starts after this long even if its DAG has not released it."""

_MINIMAL_GETENV = "CONDOR_CONFIG, _CONDOR_*, PATH, PYTHONPATH, HOME, USER, LANG, LC_ALL, TZ"
_JOB_VARIABLES = re.compile(
    r"_CONDOR_(JOB_(AD|IWD|PIDS)|MACHINE_AD|SCRATCH_DIR|SLOT.*|ANCESTOR_.*|CHIRP_.*|WRAPPER_ERROR_FILE|Assigned.*|BIN"
    r"|CREDS|(MAX_)?DAGMAN_LOG)|CONDOR_(ID|PARENT_ID|INHERIT|PRIVATE_INHERIT)|BATCH_SYSTEM|TMPDIR|TMP|TEMP"
    r"|(CUDA|ROCR|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
"""HTCondor sets these for each job, and an inherited value would win over some."""


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _JOB_VARIABLES.fullmatch(name)}


def run_id_of(request: JobRequest) -> str:
    return request.comment.rpartition("run=")[2].rpartition(".")[0]


def check_names(resources: Resources, features: Mapping[str, str]) -> None:
    """Refuse a feature or licence that is not a plain name, because it is copied unquoted into a submit file."""
    for name in (choice for feature in resources.features for choice in feature.split("|")):
        if name not in features and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            remedy = "Give its ClassAd expression in the profile's `options.features`."
            raise InputError(f"the feature {name!r} is not the name of a machine attribute.", remedy)
    for name in resources.licenses:
        if not re.fullmatch(r"[A-Za-z0-9_.]+(:[0-9.]+)?", name):
            raise InputError(f"the licence {name!r} is not a concurrency limit.", "Write it like matlab or matlab:2.")


def host_regexp(pattern: str) -> str:
    """Translate a glob into a regexp that needs no quoting. A character that no host name has matches nothing."""

    def translate(match: re.Match[str]) -> str:
        if match[0] in ("*", "?"):
            return ".*" if match[0] == "*" else "."
        negated, members = (match[1], match[2]) if match[2] else ("", match[0])
        if members := re.sub(r"[^A-Za-z0-9_.-]", "", members):
            return f"[{'^' if negated else ''}{members}]".replace("[.", "[ .")  # PCRE reserves `[.`
        return "." if negated else "(?!)"

    return re.sub(r"\[(!?)([^\]]+)\]|[^A-Za-z0-9_-]", translate, pattern)


def _requirements(resources: Resources, features: Mapping[str, str]) -> Iterator[str]:
    if resources.exclude_hosts:
        yield f'!regexp("^({"|".join(map(host_regexp, resources.exclude_hosts))})$", TARGET.Machine)'
    if resources.min_host_memory_mb:
        yield f"TARGET.TotalMemory >= {resources.min_host_memory_mb}"
    for feature in resources.features:
        yield " || ".join(f"({features.get(name, f'TARGET.{name}')}) =?= true" for name in feature.split("|"))


def own_requirements(directives: Iterable[str]) -> list[str]:
    return [value for name, value in map(split_directive, directives) if name.lower() == "requirements"]


def _dropped(options: HTCondorOptions) -> set[str]:
    return {name.lower() for name in options.drop_directives if not is_reserved(name)}


def _directives(request: JobRequest, options: HTCondorOptions) -> dict[str, str]:
    own = [*options.directives, *request.options.directives]
    required = [f"({term})" for term in (*_requirements(request.resources, options.features), *own_requirements(own))]
    others = {name: value for name, value in map(split_directive, own) if name.lower() != "requirements"}
    return others | ({"requirements": " && ".join(required)} if required else {})


def work_commands(request: JobRequest, options: HTCondorOptions) -> dict[str, str]:
    """Return the submit commands for a job that runs tasks."""
    resources = request.resources
    min_slots, max_slots = resources.slots
    free = f"min({{{max_slots}, TARGET.Cpus}})"
    values = {
        "getenv": "true",
        "should_transfer_files": "NO",
        "request_cpus": f"isUndefined(TARGET.Cpus) ? {min_slots} : max({{{min_slots}, {free}}})"
        if max_slots > min_slots
        else min_slots,
        "rank": max_slots > min_slots and free,
        "request_memory": resources.memory_mb and f"{resources.memory_mb}M",
        "request_gpus": resources.gpus[0],
        "concurrency_limits": ", ".join(resources.licenses),
        "accounting_group": request.options.account or options.account,
        "priority": -request.niceness,
        "want_graceful_removal": "true",
        "time_s": resources.time_s,
        **_initial_folder(request),
    }
    commands = {name: str(value) for name, value in values.items() if value} | _directives(request, options)
    user_set = {split_directive(line)[0] for line in (*options.directives, *request.options.directives)}
    return {name: value for name, value in commands.items() if name in user_set or name not in _dropped(options)}


def _initial_folder(request: JobRequest) -> dict[str, str]:
    """Return the command that keeps the links in the jobs folder's path. They may lead elsewhere on the workers."""
    path = request.folder.jobs
    return {} if os.path.realpath(path) == path else {"initialdir": path.replace("$", "$(DOLLAR)")}


def access_point_commands(request: JobRequest, options: HTCondorOptions) -> dict[str, str]:
    """Return the submit commands for DAGMan and follow-up jobs.

    These run on the access point and match no machine, so they get only attributes, accounting and `getenv`.
    A follow-up job also gets its own directives.
    """
    commands = {"getenv": _MINIMAL_GETENV if "getenv" in _dropped(options) else "true"}
    if (account := request.options.account or options.account) and "accounting_group" not in _dropped(options):
        commands["accounting_group"] = account
    for name, value in map(split_directive, options.directives):
        if name.lower().startswith(("+", "my.", "accounting_group", "getenv")) and "$(time_s)" not in value:
            commands[name] = value
    if request.size is None:
        commands |= map(split_directive, request.options.directives)
        if any("$(time_s)" in value for value in commands.values()):
            commands["time_s"] = str(request.resources.time_s or "undefined")
    return commands | {"+DagSubmitterRun": f'"{run_id_of(request)}"', "+DagSubmitterJob": str(request.number)}

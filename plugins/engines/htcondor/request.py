"""A job in the terms of a submit file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

from submitter.engine import InputError, JobRequest, Resources

from .options import HTCondorOptions, is_ours, split_directive

SAFETY_NET_S = 1800
"""A follow-up starts after this long in any case, should the word from its DAG have been lost."""

_FOR_THE_TOOLS = "CONDOR_CONFIG, _CONDOR_*, PATH, PYTHONPATH, HOME, USER, LANG, LC_ALL, TZ"
_OF_A_JOB = re.compile(
    r"_CONDOR_(JOB_(AD|IWD|PIDS)|MACHINE_AD|SCRATCH_DIR|SLOT.*|ANCESTOR_.*|CHIRP_.*|WRAPPER_ERROR_FILE|Assigned.*|BIN"
    r"|CREDS|(MAX_)?DAGMAN_LOG)|CONDOR_(ID|PARENT_ID|INHERIT|PRIVATE_INHERIT)|BATCH_SYSTEM|TMPDIR|TMP|TEMP"
    r"|(CUDA|ROCR|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
"""HTCondor sets these for each job, and an inherited value would win over some."""


def scrubbed_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _OF_A_JOB.fullmatch(name)}


def run_id_of(request: JobRequest) -> str:
    return request.comment.rpartition("run=")[2].rpartition(".")[0]


def check_names(resources: Resources, features: Mapping[str, str]) -> None:
    """These become part of a submit file as they are, so each must be a plain name."""
    for name in (choice for feature in resources.features for choice in feature.split("|")):
        if name not in features and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            remedy = "Give its ClassAd expression in the profile's `options.features`."
            raise InputError(f"the feature {name!r} is not the name of a machine attribute.", remedy)
    for name in resources.licenses:
        if not re.fullmatch(r"[A-Za-z0-9_.]+(:[0-9.]+)?", name):
            raise InputError(f"the licence {name!r} is not a concurrency limit.", "Write it like matlab or matlab:2.")


def host_regexp(pattern: str) -> str:
    """Needs no quoting at any level: what cannot be in a host's name is left out, and matches nothing."""

    def translate(match: re.Match[str]) -> str:
        if match[0] in ("*", "?"):
            return ".*" if match[0] == "*" else "."
        negated, members = (match[1], match[2]) if match[2] else ("", match[0])
        if members := re.sub(r"[^A-Za-z0-9_.-]", "", members):
            return f"[{'^' if negated else ''}{members}]".replace("[.", "[ .")  # PCRE reserves `[.`
        return "." if negated else "(?!)"

    return re.sub(r"\[(!?)([^\]]+)\]|[^A-Za-z0-9_-]", translate, pattern)


def _requirements(asked: Resources, features: Mapping[str, str]) -> Iterator[str]:
    if asked.exclude_hosts:
        yield f'!regexp("^({"|".join(map(host_regexp, asked.exclude_hosts))})$", TARGET.Machine)'
    if asked.min_host_memory_mb:
        yield f"TARGET.TotalMemory >= {asked.min_host_memory_mb}"
    for feature in asked.features:
        yield " || ".join(f"({features.get(name, f'TARGET.{name}')}) =?= true" for name in feature.split("|"))


def _dropped(options: HTCondorOptions) -> set[str]:
    return {name.lower() for name in options.drop_directives if not is_ours(name)}


def _directives(request: JobRequest, options: HTCondorOptions) -> dict[str, str]:
    pairs = [split_directive(directive) for directive in (*options.directives, *request.options.directives)]
    required = [f"({value})" for name, value in pairs if name.lower() == "requirements"]
    required[:0] = (f"({term})" for term in _requirements(request.resources, options.features))
    others = {name: value for name, value in pairs if name.lower() != "requirements"}
    return others | ({"requirements": " && ".join(required)} if required else {})


def work_commands(request: JobRequest, options: HTCondorOptions) -> dict[str, str]:
    asked = request.resources
    least, most = asked.slots
    free = f"min({{{most}, TARGET.Cpus}})"
    values = {
        "getenv": "true",
        "should_transfer_files": "NO",
        "request_cpus": f"isUndefined(TARGET.Cpus) ? {least} : max({{{least}, {free}}})" if most > least else least,
        "rank": most > least and free,
        "request_memory": asked.memory_mb and f"{asked.memory_mb}M",
        "request_gpus": asked.gpus[0],
        "concurrency_limits": ", ".join(asked.licenses),
        "accounting_group": request.options.account or options.account,
        "priority": -request.niceness,
        "want_graceful_removal": "true",
        "time_s": asked.time_s,
    }
    commands = {name: str(value) for name, value in values.items() if value} | _directives(request, options)
    theirs = {split_directive(line)[0] for line in (*options.directives, *request.options.directives)}
    return {name: value for name, value in commands.items() if name in theirs or name not in _dropped(options)}


def access_point_commands(request: JobRequest, options: HTCondorOptions) -> dict[str, str]:
    """For DAGMan and follow-ups. They match no machine, so only directives that say whose job it is apply."""
    commands = {"getenv": _FOR_THE_TOOLS if "getenv" in _dropped(options) else "true"}
    if (account := request.options.account or options.account) and "accounting_group" not in _dropped(options):
        commands["accounting_group"] = account
    for name, value in map(split_directive, options.directives):
        if name.lower().startswith(("+", "my.", "accounting_group", "getenv")) and "$(time_s)" not in value:
            commands[name] = value
    return commands | {"+DagSubmitterRun": f'"{run_id_of(request)}"', "+DagSubmitterJob": str(request.number)}

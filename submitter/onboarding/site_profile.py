"""`submit init --profile`: drafts a profile from the scheduler's hosts, queues and accounts, and tries it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..engine import UNKNOWN_MEMORY_MB, Choice, Host, SchedulerEngine, Site
from ..planning.job_templates import BUILT_IN, render_template
from ..planning.planner import engine_options
from ..planning.resources import lowest
from ..registry import engine_class
from ..spec.documents import Document
from ..spec.profile import Profile, built_in_levels, check_profile
from .cures import MAX_VALUES, SMALL_NODE, Change, Trial, exact_memory, exact_time, to_yaml
from .survey import host_groups, listed_limits, survey

_ACCOUNTING_OPTIONS = ("account", "qos", "project")
_ANY_HOST = Host("", 1 << 20, UNKNOWN_MEMORY_MB)
_GPU_COUNTS = (8, 4, 2, 1)
"""Those to try where the hosts cannot be listed."""


def draft_profile(given: Profile, folder: str) -> str:
    """Return the profile's text. The options of `given` are kept."""
    data: dict[str, Any] = {"engine": given.file.engine, "options": dict(given.file.options or {})}
    engine = engine_class(given.file.engine)(engine_options(given))
    if isinstance(engine, SchedulerEngine):
        # These cures come first, since they can change what the hosts are seen to have.
        data["options"] |= {key: value for fault in engine.site_faults() for key, value in fault.options.items()}
    profile = check_profile(Document(data, given.document.name))
    engine = engine_class(profile.file.engine)(engine_options(profile))
    site, is_cluster = survey(engine), isinstance(engine, SchedulerEngine)
    choices = engine.choices() if isinstance(engine, SchedulerEngine) else []
    trial, queues, unusable = Trial(profile, site, folder, choices), describe_queues(site, choices), dict[str, str]()
    if is_cluster:
        trial = _with_site_rules(trial.changed(_accounting(trial)), queues)
        queues, unusable = usable_queues(trial, queues)
        has_choice = len(queues) + len(unusable) > 1 or not any(host.in_default_queue for host in site.hosts)
        is_needed = has_choice or trial.data.get("default_time") or any("options" in e for e in queues.values())
        queues = queues if is_needed and not trial.engine.capabilities.picks_queue else {}
        trial = trial.changed([Change(("queues",), queues)])
    hosts = [host for host in site.hosts if (host.queue in queues if queues else host.in_default_queue)] or site.hosts
    times_s, max_memory_mb = [host.most_time_s for host in hosts], max((h.memory_mb for h in hosts), default=None)
    gpu_features = {name for host in hosts if host.gpus for name in host.features}
    gpu_features -= {name for host in hosts if not host.gpus for name in host.features}
    qos_limits = {choice.value: _limits(choice) for choice in choices if choice.option == "qos"}
    return render_template(
        BUILT_IN,
        {},
        "starters/profile.yaml.j2",
        to_yaml=to_yaml,
        profile=trial.data,
        is_cluster=is_cluster,
        groups=host_groups(site),
        limits=listed_limits(site),
        queues=queues,
        unusable=unusable,
        qos_limits=qos_limits if any(qos_limits.values()) else {},
        offered={option: _describe(trial, option) for option in _ACCOUNTING_OPTIONS},
        levels=fitted_levels(hosts),
        gpu_features=", ".join(sorted(gpu_features)),
        slots=max((host.slots for host in hosts), default=None),
        max_memory=exact_memory(max_memory_mb) if max_memory_mb and max_memory_mb < UNKNOWN_MEMORY_MB else None,
        max_time=exact_time(max(filter(None, times_s))) if times_s and all(times_s) else None,
    )


def _accounting(trial: Trial) -> list[Change]:
    """Take the default account, and the limits that come with it and with the default QOS."""
    used, options = [choice for option in _ACCOUNTING_OPTIONS for choice in trial.in_use(option)], trial.data["options"]
    # A QOS is named only if its limits must apply: a submit filter may choose another for some queues.
    changes = [Change(("options", c.option), c.value) for c in used if c.option != "qos" or _limits(c)]
    cap = lowest(*(choice.max_queued for choice in used))
    return changes + [Change(("options", "max_queued"), cap)] * bool(cap and cap >= 4 and "max_queued" not in options)


def _with_site_rules(trial: Trial, queues: Mapping[str, dict[str, Any]]) -> Trial:
    """Add what the site requires of every job, such as a time limit, and its way of asking for a GPU."""
    if not trial.engine.capabilities.verifies:
        return trial
    # Such a profile lists no queues, so their entries would not be there to lower the default time.
    queues = {} if trial.engine.capabilities.picks_queue else queues
    for gpus in (0, 1):
        candidates = [
            change
            for change in trial.option_changes()
            if not gpus or change.path[-1] != "default_time" or "default_time" not in trial.data
        ]
        suitable: list[str | None] = [name for name, entry in queues.items() if entry.get("gpus", 0) >= gpus]
        for name in suitable[:2] or [None] * (not gpus):
            # With the queue's entry, the default time is lowered to what the queue allows.
            listed = trial.changed([Change(("queues", name), queues[name])] if name else [])
            node = {**SMALL_NODE, "resources": {"queue": name, "gpus": gpus}}
            if (changes := listed.cure(partial(Trial.fault, node=node), candidates)) is not None:
                trial = trial.changed(changes)
                break
    return trial


def describe_queues(site: Site, choices: Sequence[Choice]) -> dict[str, dict[str, Any]]:
    """Return an entry for each queue: the default one first, then those for small jobs, and the shorter first."""
    if not site.hosts:
        return {choice.value: _limits(choice) for choice in choices if choice.option == "queue"}
    ranked = []
    is_default_known = not all(host.in_default_queue for host in site.hosts)
    for name in site.queues:
        hosts = [host for host in site.hosts if host.queue == name]
        time_s, memory_mb = max(host.most_time_s or math.inf for host in hosts), max(host.memory_mb for host in hosts)
        is_default, is_for_gpus = is_default_known and hosts[0].in_default_queue, all(host.gpus for host in hosts)
        entry = {
            "time": time_s < math.inf and exact_time(int(time_s)),
            "slots": max(host.slots for host in hosts),
            "memory": memory_mb < UNKNOWN_MEMORY_MB and exact_memory(memory_mb),
            "gpus": max(host.gpus for host in hosts),
            # Work without a GPU is kept off GPU hosts, if there are others.
            "min_gpus": int(is_for_gpus and not is_default and not all(host.gpus for host in site.hosts)),
        }
        kept: dict[str, Any] = {key: value for key, value in entry.items() if value}
        # A queue can have limits of its own that its hosts do not show, such as those of a partition's QOS.
        kept |= next((_limits(choice) for choice in choices if (choice.option, choice.value) == ("queue", name)), {})
        if any(host.features for host in site.hosts):
            kept["features"] = sorted({feature for host in hosts for feature in host.features})
        ranked.append(((not is_default, is_for_gpus, hosts[0].is_exclusive, time_s), name, kept))
    return {name: entry for _, name, entry in sorted(ranked, key=lambda row: row[0])}


def usable_queues(trial: Trial, queues: dict[str, dict[str, Any]]) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Try a small job in each queue. Return the entries of those that take one, and the refusals of the others."""
    if not trial.engine.capabilities.verifies:
        return queues, {}
    others = [{c.option: c.value} for c in trial.choices if c.option in _ACCOUNTING_OPTIONS and not c.is_default]
    usable, unusable = {}, {}
    for name, entry in queues.items():

        def fault(entry: dict[str, Any], gpus: int, name: str = name) -> str:
            node = {**SMALL_NODE, "resources": {"queue": name, "gpus": gpus}}
            return trial.changed([Change(("queues", name), entry)]).fault(node)

        counts = range(entry.get("min_gpus", 0), 2 if entry.get("gpus") or not trial.site.hosts else 1)
        variants = [
            {**entry, **({"options": options} if options else {})} for options in ({}, *others[: 2 * MAX_VALUES])
        ]
        if (found := next(((v, gpus) for v in variants for gpus in counts if not fault(v, gpus)), None)) is None:
            unusable[name] = fault(entry, counts[0])
            continue
        usable[name] = {**found[0], **({"min_gpus": 1} if found[1] else {})}
        if not trial.site.hosts and (gpus := next((n for n in _GPU_COUNTS if not fault(found[0], n)), 0)):
            usable[name]["gpus"] = gpus
    # If none takes a job, the cause lies elsewhere, such as in a full queue. `doctor` will say.
    return (usable, unusable) if usable else (queues, {})


def _limits(choice: Choice) -> dict[str, Any]:
    limits = {"time": choice.time_s and exact_time(choice.time_s), "slots": choice.slots}
    return {key: value for key, value in limits.items() if value}


def _describe(trial: Trial, option: str) -> list[str]:
    """Describe the values that an option could take besides the chosen one."""
    described: list[str] = []
    for choice in trial.choices:
        if choice.option == option and choice.value != trial.data["options"].get(option):
            facts = ["the default"] * choice.is_default + [f"{key} {value}" for key, value in _limits(choice).items()]
            facts += [f"{choice.max_queued} queued jobs"] * (choice.max_queued is not None)
            if option == "account" and len(described) < MAX_VALUES and not trial.fault(SMALL_NODE):
                other = trial.changed([Change(("options", option), choice.value)])
                facts += ["refuses a small job"] * bool(other.fault(SMALL_NODE))
            described.append(f"{choice.value} ({', '.join(facts)})" if facts else choice.value)
    return described


def fitted_levels(hosts: Sequence[Host]) -> dict[str, dict[str, dict[str, Any]]]:
    """Return the built-in levels, reduced to what the largest host has."""
    largest = max(hosts, key=lambda host: (host.memory_mb, host.slots), default=_ANY_HOST)
    levels: dict[str, dict[str, dict[str, Any]]] = {}
    for axis in ("cpu", "ram", "gpu"):
        for level, entry in getattr(built_in_levels(), axis).items():
            fitted = {
                "slots": entry.slots and [min(end, largest.slots) for end in entry.slots],
                "memory": entry.memory and exact_memory(min(entry.memory, largest.memory_mb)),
                "gpus": entry.gpus and entry.gpus[0],
            }
            levels.setdefault(axis, {})[level] = {key: value for key, value in fitted.items() if value}
    return levels

"""Tries a profile against the scheduler, and searches for the changes that make it accept a job."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import yaml

from ..cluster.routing import FollowUpPlacement, Router, refusal_in_short
from ..engine import Choice, SchedulerEngine, Site
from ..errors import InputError, QueueFull, SchedulerError
from ..planning.plan import Plan
from ..planning.planner import engine_options, make_plan
from ..planning.resources import lowest
from ..registry import engine_class
from ..spec.documents import Document
from ..spec.profile import Profile, check_profile
from ..spec.reader import read_pipeline
from ..store.history import FileHistory
from ..store.lookup import work_folder

SMALL_NODE = {"cpu": "none", "ram": "normal"}
DEFAULT_TIME_S = 4 * 3600
MAX_CHANGES, MAX_TRIALS, MAX_VALUES = 4, 120, 6


class Change(NamedTuple):
    """A value to put in the profile, at the end of a path of keys."""

    path: tuple[str, ...]
    value: Any


class ProfileLine(NamedTuple):
    under: str
    """The keys that it goes under, such as `levels.gpu`. Empty for the top level."""
    line: str


def to_yaml(value: Any) -> str:
    """Write a value on one line."""
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=math.inf, allow_unicode=True)[1:-2]


def exact_time(seconds: int) -> str:
    unit, size = next(pair for pair in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)) if seconds % pair[1] == 0)
    return f"{seconds // size}{unit}"


def exact_memory(megabytes: int) -> str:
    return f"{megabytes // 1024}G" if megabytes % 1024 == 0 else f"{megabytes}M"


def _with_value(data: Mapping[str, Any] | None, path: Sequence[str], value: Any) -> dict[str, Any]:
    data = data or {}
    return {**data, path[0]: _with_value(data.get(path[0]), path[1:], value) if path[1:] else value}


class Trial:
    """A profile at a site. Trying a job leaves nothing in the queue."""

    def __init__(self, profile: Profile, site: Site, folder: str, choices: Sequence[Choice]) -> None:
        self.profile, self.site, self.folder, self.choices = profile, site, os.path.abspath(folder), choices
        self.data: Mapping[str, Any] = profile.document.data

    @cached_property
    def engine(self) -> SchedulerEngine:
        return cast("SchedulerEngine", engine_class(self.profile.file.engine)(engine_options(self.profile)))

    def changed(self, changes: Sequence[Change]) -> Trial:
        data = self.data
        for change in changes:
            data = _with_value(data, *change)
        profile = check_profile(Document(data, self.profile.document.name)) if changes else self.profile
        return Trial(profile, self.site, self.folder, self.choices)

    def lines(self, changes: Sequence[Change]) -> list[ProfileLine]:
        """Write changes as lines, each under the deepest mapping that the profile already has."""
        lines: dict[ProfileLine, None] = {}
        for change in changes:
            before: Any = self.data
            after, depth = self.changed(changes).data, 0
            while depth < len(change.path) - 1 and change.path[depth] in (before or {}):
                before, after, depth = before[change.path[depth]], after[change.path[depth]], depth + 1
            key = change.path[depth]
            lines[ProfileLine(".".join(change.path[:depth]), f"{key}: {to_yaml(after[key])}")] = None
        return list(lines)

    def _router(self, node: Mapping[str, Any]) -> tuple[Plan, Router]:
        pipeline = read_pipeline(Document({"nodes": {"test": {"command": "true", **node}}}, "doctor"), {})
        work = work_folder(None, self.folder)
        history = FileHistory(work, self.folder)
        plan = make_plan(pipeline, self.profile, history, file=None, cwd=self.folder, work=work, relative_cwd="")
        return plan, Router(plan, self.engine, self.site)

    def fault(self, node: Mapping[str, Any]) -> str:
        """Say why a node with these keys cannot run, or return an empty string if it can."""
        plan, router = self._router(node)
        route = router.route(plan.nodes[0], plan.nodes[0].job_resources)
        why = self.site.why_unsuitable(route.resources) if self.site.hosts and self.engine.options.check_hosts else ""
        if not self.engine.capabilities.verifies:
            return why
        refusal = router.try_job(route, self.folder)
        return (
            f"{why} The scheduler says: {refusal_in_short(refusal)}".strip()
            if refusal and self._is_fault(refusal)
            else ""
        )

    def _is_fault(self, refusal: SchedulerError) -> bool:
        """A full queue is not the profile's fault, unless the user's default account has room."""
        if type(refusal) is not QueueFull:
            return True
        default = next((c.value for c in self.choices if c.option == "account" and c.is_default), None)
        if default is None or self.engine.options.account in (None, default):
            return False
        plan, router = self.changed([Change(("options", "account"), default)])._router(SMALL_NODE)
        return type(router.try_job(router.route(plan.nodes[0], plan.nodes[0].resources), self.folder)) is not QueueFull

    def follow_up(self) -> tuple[FollowUpPlacement, bool] | str:
        """Say how a follow-up job would be submitted, and whether it takes a whole host. Or say why it is refused."""
        router, refusals = self._router(SMALL_NODE)[1], []
        for placement in router.follow_up_placements():
            refusal = router.try_follow_up(placement, self.folder) if self.engine.capabilities.verifies else None
            if refusal is None or not self._is_fault(refusal):
                hosts = router.hosts(router.follow_up_resources(placement))
                return placement, bool(hosts) and all(host.is_exclusive for host in hosts)
            refusals.append(refusal)
        return f"The scheduler says: {refusal_in_short(refusals[0])}"

    def cure(self, fault: Callable[[Trial], str], candidates: Sequence[Change]) -> list[Change] | None:
        """Find a few of the candidates that together remove a fault. Return None if there are none."""
        seen, trials = {fault(self)}, iter(range(MAX_TRIALS))
        if "" in seen:
            return []

        def fault_after(changes: Sequence[Change]) -> str:
            try:
                return fault(self.changed(changes))
            except InputError as error:
                return str(error)

        def search(chosen: list[Change]) -> Iterator[list[Change]]:
            # A scheduler names one fault at a time, so a change that brings a new message may be a step forward.
            steps = []
            for candidate in candidates:
                if all(candidate.path != other.path for other in chosen) and next(trials, None) is not None:
                    if not (message := fault_after([*chosen, candidate])):
                        yield [*chosen, candidate]
                    elif message not in seen:
                        seen.add(message)
                        steps.append([*chosen, candidate])
            for step in steps if len(chosen) + 1 < MAX_CHANGES else ():
                yield from search(step)

        found = next(search([]), None)
        for change in found[:-1] if found else ():
            if not fault_after(fewer := [other for other in found or () if other != change]):
                found = fewer
        return found

    def in_use(self, option: str) -> list[Choice]:
        """The choice that the profile makes for an option, or else the default one."""
        chosen = (self.profile.file.options or {}).get(option)
        return [c for c in self.choices if c.option == option and (c.value == chosen if chosen else c.is_default)]

    def option_changes(self) -> list[Change]:
        """The changes that may make the site accept an ordinary job, the likeliest first."""
        options, changes = self.profile.file.options or {}, list[Change]()
        for choice in sorted(
            (c for c in self.choices if c.option != "queue"), key=lambda choice: not choice.is_default
        ):
            value, path = choice.value, ("options", choice.option)
            if isinstance(value, list):
                value = list(dict.fromkeys([*getattr(self.engine.options, choice.option), *value]))
            if value != options.get(choice.option) and sum(change.path == path for change in changes) < MAX_VALUES:
                changes.append(Change(path, value))
        changes += [Change(("options", key), None) for key in ("reservation", "qos", "queue") if options.get(key)]
        # A site may accept a job that is over its account's limit, and never start it.
        longest_s = lowest(DEFAULT_TIME_S, *(c.time_s for c in self.in_use("account"))) or DEFAULT_TIME_S
        limits_s = {entry.time_s for entry in self.choices} | {host.most_time_s for host in self.site.hosts}
        times_s = sorted({min(limit or longest_s, longest_s) for limit in (None, *limits_s)}, reverse=True)
        times = [Change(("default_time",), exact_time(time_s)) for time_s in times_s[:MAX_VALUES]]
        return [*changes[:1], *times, *changes[1:]]

"""The doctor's checks of what a site would accept, each with the profile lines that cure a refusal."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from ..cluster.routing import FOLLOW_UP_REMEDY
from ..names import some_of
from ..planning.resources import lowest
from ..spec.fields import LEVELS
from ..spec.units import format_time, parse_time
from .cures import MAX_VALUES, SMALL_NODE, Change, ProfileLine, Trial, exact_memory, exact_time
from .site_profile import describe_queues, fitted_levels, usable_queues

_FIX_LEVELS = "Nodes at these levels are refused. Change the profile's `levels`."
FIX_REFUSAL = "Add what the site requires to the profile: often an account, a queue or a time limit."
Result = Literal["ok", "warning", "failed"]


class Finding(NamedTuple):
    """The result of one check."""

    check: str
    result: Result
    detail: str
    fix: str = ""
    lines: Sequence[ProfileLine] = ()
    """The lines that cure it, to be added to the profile or to replace those with the same key."""

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "lines": [line._asdict() for line in self.lines]}


def with_lines(check: str, result: Result, detail: str, lines: Sequence[ProfileLine]) -> Finding:
    places = (f"Under `{under}` in the profile" if under else "At the profile's top level" for under, _ in lines)
    fix = "\n".join(f"{place}, put:\n  {line}" for place, (_, line) in zip(places, lines, strict=True))
    return Finding(check, result, detail, fix, lines)


class SiteRules:
    """Asks whether the site would take each kind of job. Each check assumes that the earlier cures are applied."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._choices = trial, trial.choices
        self.needs_gpu = False
        """Whether the profile names a queue that takes only jobs with a GPU."""

    def check(self) -> Iterator[Finding]:
        for fault in self._trial.engine.site_faults():
            changes = [Change(("options", key), value) for key, value in fault.options.items()]
            yield self._finding(fault.check, "failed" if changes else "warning", fault.detail, fault.fix, changes)
        yield from self._small_job()
        if not self._trial.fault(self._small_node):
            yield self._follow_up()
            yield from self._queues()
            yield from self._levels()

    @property
    def _small_node(self) -> dict[str, Any]:
        return {**SMALL_NODE, "gpu": "normal" if self.needs_gpu else "none"}

    def _finding(self, check: str, result: Result, why: str, advice: str, cure: Sequence[Change] | None) -> Finding:
        if not cure:
            return Finding(check, result, why, advice)
        finding = with_lines(check, result, why, self._trial.lines(cure))
        self._trial = self._trial.changed(cure)
        return finding

    def _queue_names(self) -> list[str]:
        return list(describe_queues(self._trial.site, self._choices))[:MAX_VALUES]

    def _small_job(self) -> Iterator[Finding]:
        trial = self._trial
        if not (why := trial.fault(SMALL_NODE)):
            return
        self.needs_gpu = bool(trial.engine.options.queue) and not trial.fault({**SMALL_NODE, "gpu": "normal"})
        if self.needs_gpu:
            yield Finding("levels", "warning", f"gpu none: {why}", "Remove `options.queue` if some nodes need no GPU.")
            return
        queues = [Change(("options", "queue"), name) for name in self._queue_names()]
        cure = trial.cure(partial(Trial.fault, node=SMALL_NODE), [*trial.option_changes(), *queues])
        yield self._finding("small job", "failed", why, FIX_REFUSAL, cure)

    def _follow_up(self) -> Finding:
        if not isinstance(found := self._trial.follow_up(), str):
            placement, is_exclusive = found
            facts = [f"queue {placement.queue}" if placement.queue else "the default queue"]
            facts += [format_time(placement.time_s)] if placement.time_s else []
            if is_exclusive:
                return Finding("follow-up job", "warning", f"it takes a whole host in {facts[0]}", FOLLOW_UP_REMEDY)
            has_queues = "queue" not in self._trial.engine.capabilities.ignores
            return Finding("follow-up job", "ok", ", ".join(facts) if has_queues else "it needs no queue")
        values: list[tuple[str, Any]] = [("queue", name) for name in self._queue_names()]
        defaults_first = sorted(self._choices, key=lambda choice: not choice.is_default)
        values += [(choice.option, choice.value) for choice in defaults_first if choice.option in ("qos", "account")]
        values += [("time", "10m"), ("time", "5m"), ("time", "1h"), ("memory", "200M"), ("memory", "4G"), ("gpus", 1)]
        candidates = [Change(("options", "follow_up", key), value) for key, value in values]
        cure = self._trial.cure(lambda trial: why if isinstance(why := trial.follow_up(), str) else "", candidates)
        return self._finding("follow-up job", "failed", found, FOLLOW_UP_REMEDY, cure)

    def _queues(self) -> Iterator[Finding]:
        """Try each of the profile's queues with a job of the longest time that its entry allows."""
        drafted = describe_queues(self._trial.site, self._choices)
        for name, entry in (self._trial.profile.file.queues or {}).items():
            if why := _fault_in_queue(name, self._trial):
                usable = usable_queues(self._trial, {name: drafted[name]})[0] if name in drafted else {}
                times = {
                    exact_time(c.time_s) for c in self._choices if c.time_s and c.time_s < (entry.time or math.inf)
                }
                entries = [
                    *usable.values(),
                    *(
                        {**e, "time": time}
                        for e in usable.values()
                        for time in sorted(times, key=parse_time, reverse=True)
                    ),
                ]
                cure = self._trial.cure(partial(_fault_in_queue, name), [Change(("queues", name), e) for e in entries])
                yield self._finding(
                    "queues", "warning", f"{name}: {why}", "Correct its entry in `queues`, or remove it.", cure
                )

    def _levels(self) -> Iterator[Finding]:
        has_fault = False
        for axis in ("cpu", "ram", "gpu"):
            nodes = {level: {**self._small_node, axis: level} for level in LEVELS[axis == "gpu" and self.needs_gpu :]}
            reported: set[str] = set()
            for level, node in nodes.items():
                if level not in reported and (why := self._trial.fault(node)):
                    alike = [other for other in LEVELS[LEVELS.index(level) :] if self._trial.fault(nodes[other]) == why]
                    cure = self._trial.cure(partial(Trial.fault, node=node), self._level_changes(axis, level))
                    # A level that the cure does not help gets a finding of its own.
                    alike = [other for other in alike if not cure or not self._trial.changed(cure).fault(nodes[other])]
                    reported.update(alike)
                    has_fault, names = True, some_of([f"{axis} {other}" for other in alike])
                    yield self._finding("levels", "warning", f"{names}: {why}", _FIX_LEVELS, cure)
        if not has_fault:
            yield Finding("levels", "ok", "each level fits some host")

    def _level_changes(self, axis: str, level: str) -> list[Change]:
        """The changes that may let a level run: first those that keep what it asks for."""
        trial = self._trial
        changes = [change for change in trial.option_changes() if change.path[-1] == "gpu_flag"]
        if not trial.profile.file.queues and not trial.engine.capabilities.picks_queue:
            queues = usable_queues(trial, describe_queues(trial.site, self._choices))[0]
            changes += [Change(("queues",), queues)] * bool(queues)
        fitted = fitted_levels([host for host in trial.site.hosts if host.in_default_queue])
        # Levels replace the built-in ones as a whole, and each axis's entries are for the levels above them too.
        written = trial.data.get("levels") or {"all": {"slots": 1}, **fitted_levels([])}
        below = LEVELS[: LEVELS.index(level) + 1]
        own = {str(name).lower(): (name, entry) for name, entry in (written.get(axis) or {}).items()}
        name, entry = own.get(level) or (level, next((own[o][1] for o in reversed(below) if o in own), {}))
        entry = entry or next((fitted[axis][other] for other in reversed(below) if other in fitted[axis]), {})
        largest = max(trial.site.hosts, key=lambda host: host.memory_mb, default=None)
        entries = [{**entry, "queue": queue} for queue in self._queue_names()]
        entries.append({key: value for key, value in entry.items() if key != "features"})
        entries += [{**entry, "memory": exact_memory(largest.memory_mb)}] if largest and "memory" in entry else []
        entries += [fitted[axis][other] for other in reversed(below) if other in fitted[axis]][:1]
        if "levels" in trial.data:
            return changes + [Change(("levels", axis, name), other) for other in entries]
        return changes + [Change(("levels",), {**written, axis: {**written[axis], name: other}}) for other in entries]


def _fault_in_queue(name: str, trial: Trial) -> str:
    entry = (trial.profile.file.queues or {})[name]
    qos = (trial.profile.file.qos_limits or {}).get(
        entry.options.get("qos") or (trial.profile.file.options or {}).get("qos", "")
    )
    time_s = lowest(entry.time, qos.time if qos else None, *(choice.time_s for choice in trial.in_use("account")))
    resources = {"queue": name, "gpus": entry.min_gpus, "time": time_s and exact_time(time_s)}
    return trial.fault({**SMALL_NODE, "resources": resources})

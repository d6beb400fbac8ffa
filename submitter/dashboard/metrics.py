"""Prometheus metrics. No label holds a run's id, a chunk or a host, so the number of series is bounded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ..api.listing import Search
from ..errors import SubmitError
from ..store.status import Status
from ..views.state_styles import STATE_STYLES, TASK_STATES
from .run_cache import RunCache

MAX_PIPELINES, MAX_NODES = 20, 50
OTHER_NODES = "(other)"
_GAUGES = {
    "runs": ("Runs that the dashboard lists.", ("engine", "state")),
    "run_state": ("1 for the state of each pipeline's latest run.", ("pipeline", "state")),
    "run_created_timestamp_seconds": ("When the latest run was created.", ("pipeline",)),
    "tasks": ("Tasks of the latest run.", ("pipeline", "node", "state")),
    "failed_tasks": ("Tasks of the latest run that failed and have no retry left.", ("pipeline", "reason")),
    "cpu_seconds": ("CPU time of the latest run's ended attempts.", ("pipeline", "node")),
    "slot_seconds": ("Elapsed time multiplied by slots, of the latest run's ended attempts.", ("pipeline", "node")),
    "peak_memory_bytes": ("Highest peak memory of a task of the latest run.", ("pipeline", "node")),
}
Values = dict[str, dict[tuple[str, ...], float]]


class RunCollector(Collector):
    """Reports the number of runs, and the details of each pipeline's latest run."""

    def __init__(self, cache: RunCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[GaugeMetricFamily]:
        listed = list(self._cache.search(Search()))
        values: Values = {name: {} for name in _GAUGES}
        values["runs"] = dict(Counter((run.summary["engine"], run.summary["shown_state"]) for run in listed))
        # Pipelines in different work folders often have the same name.
        pipeline_labels = ("pipeline",) if self._cache.folders.is_single else ("pipeline", "work")
        latest: dict[tuple[str, ...], str] = {}
        for run in listed:
            latest.setdefault((run.summary["name"], run.summary["work"])[: len(pipeline_labels)], run.ref)
        for pipeline, ref in list(latest.items())[:MAX_PIPELINES]:
            # The run may have been removed since it was listed.
            with suppress(SubmitError), self._cache.open(ref) as cached:
                _add_run(values, pipeline, cached.status)
        for name, (description, labels) in _GAUGES.items():
            names = (*pipeline_labels, *labels[1:]) if labels[0] == "pipeline" else labels
            family = GaugeMetricFamily(f"submit_{name}", description, labels=names)
            for label_values, value in values[name].items():
                family.add_metric([text.encode(errors="replace").decode() for text in label_values], value)
            yield family


def _add_run(values: Values, pipeline: tuple[str, ...], status: Status) -> None:
    def add(name: str, *labels: str, amount: float) -> None:
        values[name][(*pipeline, *labels)] = values[name].get((*pipeline, *labels), 0) + amount

    for state in STATE_STYLES:
        add("run_state", state, amount=state == status.shown_state)
    add("run_created_timestamp_seconds", amount=status.created)
    for task in status.failures():
        add("failed_tasks", task.reason or "", amount=1)
    for index, node in enumerate(status.nodes.values()):
        name = node.name if index < MAX_NODES else OTHER_NODES
        for state in TASK_STATES:
            add("tasks", name, state, amount=node.counts[state])
        attempts = (
            a
            for chunk, last in node.own_attempts.items()
            for a in (node.attempts(chunk) if last.number > 1 else [last])
        )
        ended = [(a, a.ended - a.started) for a in attempts if a.started and a.ended]
        add("cpu_seconds", name, amount=sum(attempt.cpu_s or 0 for attempt, _ in ended))
        add("slot_seconds", name, amount=sum(elapsed * (attempt.slots or 1) for attempt, elapsed in ended))
        peaks, key = values["peak_memory_bytes"], (*pipeline, name)
        peaks[key] = max([peaks.get(key, 0), *((attempt.peak_mb or 0) * 2**20 for attempt, _ in ended)])

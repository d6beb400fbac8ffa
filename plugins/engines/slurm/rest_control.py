"""Cancels, holds, releases, resizes and relinks jobs through slurmrestd."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from submitter.engine import SchedulerError, Target, format_ranges

from .replies import are_harmless
from .rest_client import Client, RestReply
from .rest_fields import resize_fields
from .rest_replies import Record, parse_live_records
from .rest_versions import Api

ELEMENTS_PER_URL = 200
"""Keeps a URL short enough for servers and gateways."""


class JobControl:
    """Acts on jobs or on some of their array elements, in whichever way the API version allows."""

    def __init__(self, client: Client, api: Api) -> None:
        self._client, self._api = client, api

    def cancel(self, targets: Sequence[Target]) -> None:
        if not self._api.cancels_in_bulk:
            for target in targets:
                for job_id in _url_ids(target) if self._api.accepts_element_ids else self._ids_to_cancel(target):
                    self._call("DELETE", f"job/{job_id}")
        # An empty list would select jobs by the other filters instead.
        elif jobs := [job for target in targets for job in _element_ids(target)]:
            self._call("DELETE", "jobs/", {"jobs": jobs, "signal": "SIGKILL"})

    def hold(self, targets: Sequence[Target]) -> None:
        self._update(targets, {"hold": True})

    def release(self, targets: Sequence[Target]) -> None:
        self._update(targets, {"hold": False})

    def resize(self, target: Target, slots: int, memory_per_cpu_mb: int | None) -> None:
        # Best effort: a site may forbid it, and the job may have started meanwhile.
        with suppress(SchedulerError):
            self._update([target], resize_fields(slots, memory_per_cpu_mb, self._api))

    def relink(self, target: Target, dependency: str) -> None:
        fields = {"dependency": dependency}
        if self._api.accepts_element_ids:
            self._update([target], fields)
        else:
            # An element that Slurm splits off after the first listing still has the old dependency.
            self._update_records(target, fields, skip=self._update_records(target, fields))

    def split(self, target: Target, name: str) -> None:
        if self._api.accepts_element_ids:
            self._update([target], {"name": name})

    def _update(self, targets: Sequence[Target], fields: Mapping[str, Any]) -> None:
        for target in targets:
            if self._api.accepts_element_ids:
                for job_id in _url_ids(target):
                    self._call("POST", f"job/{job_id}", fields)
            else:
                self._update_records(target, fields)

    def _update_records(self, target: Target, fields: Mapping[str, Any], skip: Container[str] = ()) -> set[str]:
        """Update the target's pending records, and return their ids. In an update, an id names a single record."""
        records = [record for record in self._live_records(target)[0] if record.is_pending and record.id not in skip]
        for record in records:
            name = {"name": record.name} if self._api.renames_on_update else {}
            self._call("POST", f"job/{record.id}", {**fields, **name})
        return {record.id for record in records}

    def _ids_to_cancel(self, target: Target) -> list[str]:
        """Return the ids that cancel the target and nothing else.

        The array's own id cancels the whole array, so it is used only if no other element is live.
        """
        if target.elements is None:
            return [target.id]
        matching, others = self._live_records(target)
        return [record.id for record in matching if record.id != target.id] if others or not matching else [target.id]

    def _live_records(self, target: Target) -> tuple[list[Record], list[Record]]:
        """Fetch the job's live records, split into those with only the target's elements and the rest."""
        reply = self._call("GET", f"job/{target.id}")
        wanted = None if target.elements is None else set(target.elements)
        matching: list[Record] = []
        others: list[Record] = []
        for record in [] if reply.failed else reply.read(parse_live_records):
            (matching if wanted is None or wanted.issuperset(record.elements) else others).append(record)
        return matching, others

    def _call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> RestReply:
        reply = self._client.call(method, self._api, path, body)
        if reply.failed and not are_harmless(reply.errors):
            raise reply.to_error()
        return reply


def _element_ids(target: Target) -> list[str]:
    return [target.id] if target.elements is None else [f"{target.id}_{element}" for element in target.elements]


def _url_ids(target: Target) -> Iterator[str]:
    """Yield the target as ids such as `12_3-5`, each short enough for a URL."""
    if target.elements is None:
        yield target.id
        return
    for start in range(0, len(target.elements), ELEMENTS_PER_URL):
        ranges = format_ranges(target.elements[start : start + ELEMENTS_PER_URL])
        yield f"{target.id}_{ranges.replace(',', '%2C')}"

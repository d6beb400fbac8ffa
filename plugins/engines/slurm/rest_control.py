"""Cancels and changes jobs, or some of their array elements, in the way that an API version allows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from submitter.engine import SchedulerError, Target, format_ranges

from .replies import are_harmless
from .rest_client import Answer, Client
from .rest_fields import resize_fields
from .rest_replies import Record, parse_live_records
from .rest_versions import Api

ELEMENTS_PER_ADDRESS = 200
"""Keeps an address within what servers and gateways take."""


class Control:
    def __init__(self, client: Client, api: Api) -> None:
        self._client, self._api = client, api

    def cancel(self, targets: Sequence[Target]) -> None:
        if not self._api.cancels_in_bulk:
            for target in targets:
                for job_id in _spelt(target) if self._api.names_elements else self._ids_to_cancel(target):
                    self._call("DELETE", f"job/{job_id}")
        # An empty list would select jobs by the other filters instead.
        elif jobs := [job for target in targets for job in _one_by_one(target)]:
            self._call("DELETE", "jobs/", {"jobs": jobs, "signal": "SIGKILL"})

    def hold(self, targets: Sequence[Target]) -> None:
        self._update(targets, {"hold": True})

    def release(self, targets: Sequence[Target]) -> None:
        self._update(targets, {"hold": False})

    def resize(self, target: Target, slots: int) -> None:
        # Best effort: a site may forbid it, and the job may have started meanwhile.
        with suppress(SchedulerError):
            self._update([target], resize_fields(slots, self._api))

    def _update(self, targets: Sequence[Target], fields: Mapping[str, Any]) -> None:
        for target in targets:
            if self._api.names_elements:
                for job_id in _spelt(target):
                    self._call("POST", f"job/{job_id}", fields)
            else:
                self._update_records(target, fields)

    def _update_records(self, target: Target, fields: Mapping[str, Any]) -> None:
        """In an update, each id means one record."""
        for record in self._live_records(target)[0]:
            if record.is_pending:
                name = {"name": record.name} if self._api.renames_on_update else {}
                self._call("POST", f"job/{record.id}", {**fields, **name})

    def _ids_to_cancel(self, target: Target) -> list[str]:
        """In a cancel, the array's own id means all of it, so that is used only if nothing else of it is live."""
        if target.elements is None:
            return [target.id]
        meant, others = self._live_records(target)
        return [record.id for record in meant if record.id != target.id] if others or not meant else [target.id]

    def _live_records(self, target: Target) -> tuple[list[Record], list[Record]]:
        """Those that hold only elements of the target, and the others."""
        answer = self._call("GET", f"job/{target.id}")
        wanted = None if target.elements is None else set(target.elements)
        meant: list[Record] = []
        others: list[Record] = []
        for record in [] if answer.failed else answer.read(parse_live_records):
            (meant if wanted is None or wanted.issuperset(record.elements) else others).append(record)
        return meant, others

    def _call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Answer:
        answer = self._client.call(method, self._api, path, body)
        if answer.failed and not are_harmless(answer.complaints):
            raise answer.refusal()
        return answer


def _one_by_one(target: Target) -> list[str]:
    return [target.id] if target.elements is None else [f"{target.id}_{element}" for element in target.elements]


def _spelt(target: Target) -> Iterator[str]:
    if target.elements is None:
        yield target.id
        return
    for start in range(0, len(target.elements), ELEMENTS_PER_ADDRESS):
        ranges = format_ranges(target.elements[start : start + ELEMENTS_PER_ADDRESS])
        yield f"{target.id}_{ranges.replace(',', '%2C')}"

"""Cancels and changes jobs, or some of their array elements, in the way that an API version allows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from submitter.engine import Target, format_ranges

from . import rest_replies
from .rest_client import Answer, Client
from .rest_versions import Api

ELEMENTS_PER_ADDRESS = 200
"""Keeps an address within what servers and gateways take."""
_HARMLESS = re.compile(
    r"invalid job id|unknown job|already (finished|completing|completed)|no longer pending", re.IGNORECASE
)


class Control:
    def __init__(self, client: Client, api: Api) -> None:
        self._client, self._api = client, api

    def cancel(self, targets: Sequence[Target]) -> None:
        if not self._api.cancels_in_bulk:
            for job_id in self._ids(targets, only_pending=False):
                self._call("DELETE", f"job/{job_id}")
        # An empty list would select jobs by the other filters instead.
        elif jobs := [job for target in targets for job in _one_by_one(target)]:
            self._call("DELETE", "jobs/", {"jobs": jobs, "signal": "SIGKILL"})

    def update(self, targets: Sequence[Target], fields: Mapping[str, Any]) -> None:
        for job_id in self._ids(targets, only_pending=True):
            self._call("POST", f"job/{job_id}", fields)

    def _ids(self, targets: Sequence[Target], *, only_pending: bool) -> Iterator[str]:
        for target in targets:
            if not self._api.names_elements:
                yield from self._record_ids(target, only_pending)
            elif target.elements is None:
                yield target.id
            else:
                for start in range(0, len(target.elements), ELEMENTS_PER_ADDRESS):
                    ranges = format_ranges(target.elements[start : start + ELEMENTS_PER_ADDRESS])
                    yield f"{target.id}_{ranges.replace(',', '%2C')}"

    def _record_ids(self, target: Target, only_pending: bool) -> list[str]:
        """A record that also holds other elements is left alone."""
        answer = self._call("GET", f"job/{target.id}")
        if answer.failed:
            return []
        wanted = None if target.elements is None else set(target.elements)
        records = answer.read(rest_replies.parse_records)
        # The record of the unsplit rest goes first, so that no more elements start from it meanwhile.
        return [
            str(record.id)
            for record in sorted(records, key=lambda record: str(record.id) != target.id)
            if (record.is_pending or not only_pending) and (wanted is None or wanted.issuperset(record.elements))
        ]

    def _call(self, method: str, path: str, body: Mapping[str, Any] | None = None) -> Answer:
        answer = self._client.call(method, self._api, path, body)
        if answer.failed and not (answer.complaints and all(map(_HARMLESS.search, answer.complaints))):
            raise answer.refusal()
        return answer


def _one_by_one(target: Target) -> list[str]:
    return [target.id] if target.elements is None else [f"{target.id}_{element}" for element in target.elements]

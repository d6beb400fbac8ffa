"""The claim log, through which a run's bundles share its tasks.

Like the ledger, it is a folder of numbered files, and the first to create the next one wins. It is kept apart from the
ledger so that busy bundles do not make `advance` decide again and again. One entry can claim many tasks.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import report_damage
from ..ranges import format_ranges, parse_ranges
from ..store import files
from ..store.layout import RunFolder
from ..store.readiness import Task
from ..store.run_state import RunState


class Claim(NamedTuple):
    """The right to make one attempt at one task. It lasts for ever, unless it is given back unused."""

    node: int
    chunk: int
    attempt: int

    def is_open(self, state: RunState) -> bool:
        """Whether the attempt may yet start, or may still be running."""
        node = state.nodes[self.node]
        is_over = self.chunk in node.results or node.has_concluded(self.chunk, self.attempt)
        # A task that is taken out of bundles before it starts keeps its claim, and no bundle uses that.
        return not is_over and self.chunk not in node.unbundled


class ClaimLog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._entries = folder, 0
        self.holders: dict[Claim, int] = {}
        """By claim: the number of the bundle that has it."""
        self.closed: set[int] = set()
        """The bundles that may claim no more."""

    def read(self) -> list[Claim] | None:
        """Apply the new entries, and return the claims in them. None means that there was no new entry."""
        claimed, before = list[Claim](), self._entries
        while True:
            with report_damage(path := self._folder.claim_entry(self._entries + 1)):
                if (entry := files.read_json(path, fresh=True)) is None:
                    return claimed if self._entries > before else None
                claimed += self._apply(entry)

    def append(
        self, job: int, claimed: Iterable[Claim] = (), given_back: Iterable[Claim] = (), *, closes: bool = False
    ) -> bool:
        """Add an entry for a bundle. Returns False, and adds nothing, if there are entries still to be read."""
        entry = {"job": job, "claimed": _to_rows(claimed), "given_back": _to_rows(given_back), "closes": closes}
        if not self._entries:
            os.makedirs(self._folder.claims, exist_ok=True)
        if not files.create(self._folder.claim_entry(self._entries + 1), files.encode(entry)):
            return False
        self._apply(entry)
        return True

    def close(self, job: int, given_back: Iterable[Claim] = ()) -> None:
        """Let a bundle claim no more, and give back claims that it has not used."""
        unused = list(given_back)
        while (unused or job not in self.closed) and not self.append(job, (), unused, closes=True):
            self.read()

    def open_after(self, state: RunState) -> set[Task]:
        """List the tasks that a bundle may start or be running, although the ledger now says otherwise.

        A bundle reads the ledger before each claim. So once a further entry is in this log, every claim that is not
        known here will have been made in the light of the last retry, skip or update.
        """
        self.read()
        self._mark(state.last_control)
        return {(claim.node, claim.chunk) for claim in self.holders if claim.is_open(state)}

    def _mark(self, ledger_entry: int) -> None:
        """Add an entry that changes no claim, once for this ledger entry. It closes a bundle that cannot exist."""
        self.close(-ledger_entry)

    def _apply(self, entry: dict[str, Any]) -> list[Claim]:
        job, claimed = entry["job"], list(_from_rows(entry["claimed"]))
        for claim in _from_rows(entry["given_back"]):
            if self.holders.get(claim) == job:
                del self.holders[claim]
        self.holders.update(dict.fromkeys(claimed, job))
        if entry["closes"]:
            self.closed.add(job)
        self._entries += 1
        return claimed


def _to_rows(claims: Iterable[Claim]) -> list[tuple[int, int, str]]:
    chunks: dict[tuple[int, int], list[int]] = {}
    for claim in claims:
        chunks.setdefault((claim.node, claim.attempt), []).append(claim.chunk)
    return [(*key, format_ranges(members)) for key, members in chunks.items()]


def _from_rows(rows: Iterable[tuple[int, int, str]]) -> Iterator[Claim]:
    return (Claim(node, chunk, attempt) for node, attempt, ranges in rows for chunk in parse_ranges(ranges))

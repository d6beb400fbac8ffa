"""Points pending jobs at the retries of their prerequisites, so that a failure does not resubmit all that follows."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ..engine.scheduler import Seen
from ..store.ledger import Job
from .job_requests import Awaits, JobRequests, Relinks
from .scheduler_client import Queue

MAX_RELINKS_PER_JOB = 50
"""Each takes a call to the scheduler. Beyond this many, it is cheaper to submit the elements again."""
MAX_NAMED_ELEMENTS = 20


class Relinker:
    """Collects the changes of one choice. `jobs` and `will_fail` are those of the `JobChooser`, and grow with it."""

    def __init__(
        self,
        queue: Queue,
        requests: JobRequests,
        jobs: Mapping[int, Job],
        will_fail: set[int],
        suspects: Collection[str],
    ) -> None:
        self._queue, self._requests, self._jobs, self._will_fail = queue, requests, jobs, will_fail
        self._suspects = set(suspects)
        self.relinks: Relinks = {}

    def may_relink(self, job: Job, row: Seen) -> bool:
        is_supported = self._requests.capabilities.relinks != "none" and job.number not in self._requests.not_relinked
        # While a host is suspected, dependents are submitted again, to keep off it.
        is_current = self._suspects.issubset(job.avoid)
        return is_supported and is_current and bool(job.links) and row.phase in ("waiting", "queued", "held", "never")

    def relink(
        self, job: Job, index: int, row: Seen, needed: Collection[int], partners: Mapping[int, set[int]]
    ) -> bool:
        """Have an element wait for the `needed` jobs, and for these chunks by job. Returns False if it cannot."""
        awaits = [self._whole(number) for number in sorted(needed)]
        # These hold for all of the job's elements: links to partners, and the turns of `max_parallel`.
        others = [link for link in job.links if link.condition != "succeeded" and link.job not in needed]
        kept = [Awaits(*link) for link in others if self._queue.live(self._jobs[link.job])]
        has_failed_partner = row.phase == "never" and any(link.condition == "each" for link in kept)
        if partners.keys() <= {link.job for link in (*awaits, *kept)} and not has_failed_partner:
            awaits += kept
        elif self._requests.capabilities.relinks == "elements":
            awaits += [link for link in kept if self._jobs[link.job].node == job.node]
            awaits += [self._with_chunks(number, chunks) for number, chunks in partners.items() if number not in needed]
        else:
            return False
        groups, key = self.relinks.get(job.number, {}), tuple(awaits)
        has_had_no_effect = job.relinked.get(index) == {link.job for link in awaits}
        if has_had_no_effect or (key not in groups and len(groups) >= MAX_RELINKS_PER_JOB):
            return False
        self.relinks.setdefault(job.number, groups).setdefault(key, []).append(index)
        return True

    def _whole(self, number: int) -> Awaits:
        return Awaits("ended" if number in self._will_fail else "succeeded", number)

    def _with_chunks(self, number: int, chunks: set[int]) -> Awaits:
        elements = self._jobs[number].elements
        indices = tuple(index for index, pack in enumerate(elements) if not chunks.isdisjoint(pack))
        if len(indices) == len(elements):
            return self._whole(number)
        if len(indices) > MAX_NAMED_ELEMENTS:
            return Awaits("ended", number)
        is_exact = all(chunks.issuperset(elements[index]) for index in indices)
        return Awaits("succeeded" if is_exact else "ended", number, indices)

"""What differs between the versions of Slurm's REST API."""

from __future__ import annotations

from typing import NamedTuple

OLDEST, NEWEST = 36, 46


class Api(NamedTuple):
    """A version of the REST API, as one Slurm release serves it."""

    version: int
    """The N of v0.0.N."""
    release: tuple[int, int]
    """The server's Slurm release. Some behaviour depends on this rather than on the API version."""

    @classmethod
    def assumed(cls, version: int) -> Api:
        """Guess the release from the version alone: the oldest one that serves it, of those that differ here."""
        return cls(version, (24, 5) if version > 40 else (23, 11) if version == 40 else (23, 2))

    @property
    def name(self) -> str:
        return f"v0.0.{self.version}"

    @property
    def uses_sbatch_names(self) -> bool:
        """Whether job fields are named after sbatch's options. Later versions name them as Slurm's RPC does."""
        return self.version < 39

    @property
    def can_release(self) -> bool:
        """Whether a hold can be lifted. Earlier versions can hold a job, but not release it."""
        return self.version >= 39

    @property
    def accepts_element_ids(self) -> bool:
        """Whether a URL can contain `12_3-5`. Otherwise an id means one record, and `_3` is refused or ignored."""
        return self.version in (37, 38)

    @property
    def renames_on_update(self) -> bool:
        """Whether an update that gives no name renames the job to "openapi"."""
        return self.version == 36

    @property
    def cancels_in_bulk(self) -> bool:
        return self.version >= 40 and self.release >= (24, 5)

    @property
    def reports_limits(self) -> bool:
        return self.version >= 45

    @property
    def gres_prefix(self) -> str:
        return "gres/" if self.release >= (23, 11) else "gres:"

"""What differs between the versions of Slurm's REST API."""

from __future__ import annotations

from typing import NamedTuple

OLDEST, NEWEST = 36, 46


class Api(NamedTuple):
    version: int
    """The N of v0.0.N."""
    release: tuple[int, int]
    """Of the server's Slurm. A release serves several versions, and some behaviour follows it instead."""

    @classmethod
    def assumed(cls, version: int) -> Api:
        """On the first release that served it, as far as that matters here."""
        return cls(version, (24, 5) if version > 40 else (23, 11) if version == 40 else (23, 2))

    @property
    def name(self) -> str:
        return f"v0.0.{self.version}"

    @property
    def mirrors_sbatch(self) -> bool:
        """A job's fields are sbatch's options. Later, they mirror the RPC."""
        return self.version < 39

    @property
    def can_release(self) -> bool:
        """Earlier versions can hold a job, but nothing in them lifts the hold."""
        return self.version >= 39

    @property
    def names_elements(self) -> bool:
        """Whether an address can hold `12_3-5`. Otherwise an id means one record, and `_3` is refused or ignored."""
        return self.version in (37, 38)

    @property
    def renames_on_update(self) -> bool:
        """An update that gives no name sets it to "openapi"."""
        return self.version == 36

    @property
    def cancels_in_bulk(self) -> bool:
        return self.version >= 40 and self.release >= (24, 5)

    @property
    def tells_limits(self) -> bool:
        return self.version >= 45

    @property
    def gres_prefix(self) -> str:
        return "gres/" if self.release >= (23, 11) else "gres:"

"""A scheduler job, as the ledger records it before it is submitted."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..planning.program import split_into_packs
from ..ranges import parse_ranges
from .layout import VOID

Condition = Literal["succeeded", "each", "ended", "failed"]
JobKind = Literal["work", "follow-up", "guard"]


class Link(NamedTuple):
    """A dependency on another job. `each` joins two arrays of one size, element by element."""

    condition: Condition
    job: int


@dataclass
class Job:
    """Work waits for all of its links. A follow-up waits for any one of them, or for its delay."""

    number: int
    kind: JobKind
    links: list[Link] = field(default_factory=list)
    delay_s: int = 0
    node: int = -1
    chunks: str = ""
    pack: int = 1
    attempts: dict[str, int] = field(default_factory=dict)
    """For the chunks that are past their first."""
    slots: int = 1
    memory_mb: int | None = None
    time_s: int | None = None
    held: bool = False

    def __post_init__(self) -> None:
        self.links = [Link(*link) for link in self.links]
        self.id: str | None = None
        """The scheduler's, once known. VOID if the job was given up."""
        self.settled: set[int] = set()
        """Elements that have ended and been judged. Their chunks are free for another job."""
        self.withdrawn: set[int] = set()
        """Elements that we cancelled."""

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def is_void(self) -> bool:
        return self.id == VOID

    @cached_property
    def elements(self) -> list[list[int]]:
        return split_into_packs(parse_ranges(self.chunks), self.pack)

    @cached_property
    def linked(self) -> set[int]:
        return {link.job for link in self.links}

    def attempt(self, chunk: int) -> int:
        return self.attempts.get(str(chunk), 1)

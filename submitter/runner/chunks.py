"""How a node's work is divided."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..layout import slug


class Chunks(NamedTuple):
    total: int
    size: int | None = None
    block: int = 1
    items: Sequence[str] | None = None
    by_item: bool = False
    """The items are distinct, so a chunk is known by its item wherever that stands in the list."""

    @classmethod
    def of_items(cls, items: Sequence[str]) -> Chunks:
        return cls(len(items), items=items, by_item=len(set(items)) == len(items))

    def span(self, index: int) -> tuple[int, int]:
        start = index * self.block
        return start, start + 1 if self.size is None else min(start + self.block, self.size)

    def identity(self, index: int) -> str:
        """Names the chunk across runs, and its own folder."""
        if self.items is None or not self.by_item:
            return str(index)
        from hashlib import sha256

        item = self.items[index]
        return f"{slug(item)}-{sha256(item.encode(errors='surrogateescape')).hexdigest()[:12]}"


def split_into_packs(chunks: Sequence[int], pack: int) -> list[list[int]]:
    """A job's array elements. Boundaries are multiples of `pack`, so equally packed nodes line up."""
    packs: dict[int, list[int]] = {}
    for chunk in chunks:
        packs.setdefault(chunk // pack, []).append(chunk)
    return list(packs.values())

"""How a node's work is divided."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..layout import slug

MOST_CHUNKS = 10_000_000


class Chunks(NamedTuple):
    total: int
    size: int | None = None
    block: int = 1
    items: Sequence[str] | None = None
    repeats: Mapping[str, int] | None = None
    """By index, for an item that came before: which time this is."""

    @classmethod
    def of_items(cls, items: Sequence[str]) -> Chunks:
        seen: dict[str, int] = {}
        repeats = {}
        for index, item in enumerate(items):
            seen[item] = seen.get(item, 0) + 1
            if seen[item] > 1:
                repeats[str(index)] = seen[item]
        return cls(len(items), items=items, repeats=repeats)

    def span(self, index: int) -> tuple[int, int]:
        start = index * self.block
        return start, start + 1 if self.size is None else min(start + self.block, self.size)

    def identity(self, index: int) -> str:
        """Names the chunk across runs, and its own folder. An item keeps it wherever it stands in the list."""
        if self.items is None:
            return str(index)
        from hashlib import sha256

        item, repeat = self.items[index], (self.repeats or {}).get(str(index))
        name = f"{slug(item)}-{sha256(item.encode(errors='surrogateescape')).hexdigest()[:12]}"
        return f"{name}-{repeat}" if repeat else name


def split_into_packs(chunks: Sequence[int], pack: int) -> list[list[int]]:
    """A job's array elements. Boundaries are multiples of `pack`, so equally packed nodes line up."""
    packs: dict[int, list[int]] = {}
    for chunk in chunks:
        packs.setdefault(chunk // pack, []).append(chunk)
    return list(packs.values())

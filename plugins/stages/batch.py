"""A mini-batch, and its form as one flat array for a file or a socket."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .arrays import Int32s


@dataclass(frozen=True)
class Block:
    """One hop. Target `t` draws on `sources[offsets[t]:offsets[t + 1]]`, its self-loop first if it has one.

    Targets and sources are local ids: positions in `Batch.nodes`.
    """

    offsets: Int32s
    sources: Int32s

    @property
    def target_count(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class Batch:
    """`nodes` begins with the seeds. Each block's targets are a prefix of it; the last block's, the seeds."""

    nodes: Int32s
    blocks: tuple[Block, ...]

    @property
    def seeds(self) -> Int32s:
        return self.nodes[: self.blocks[-1].target_count]

    @property
    def edge_count(self) -> int:
        return sum(len(block.sources) for block in self.blocks)

    def pack(self) -> Int32s:
        """The number of arrays, their lengths, and the arrays."""
        parts = [self.nodes, *(part for block in self.blocks for part in (block.offsets, block.sources))]
        return np.concatenate([np.array([len(parts), *map(len, parts)], np.int32), *parts])

    @classmethod
    def unpack(cls, packed: Int32s) -> Batch:
        """The inverse of `pack`, as views of `packed`."""
        header_length = 1 + int(packed[0])
        nodes, *parts = np.split(packed[header_length:], np.cumsum(packed[1 : header_length - 1]))
        return cls(nodes, tuple(map(Block, parts[::2], parts[1::2])))

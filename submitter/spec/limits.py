"""Refuses a pipeline that is too large, before the work of planning it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from .documents import Document
from .model import MAX_CHUNKS, Node
from .values import MAX_KEYS

MAX_NODES = MAX_KEYS
MAX_WRITTEN_OUT = 256 << 20
_PARAM_USE = re.compile(r"params\.([^{}]{1,200})\}\}")


def check_node_count(document: Document, count: int) -> None:
    if not count:
        raise document.error(["nodes"], "there are no nodes", "Give at least one.")
    if count > MAX_NODES:
        cause = f"{count:,} nodes are over the limit of {MAX_NODES:,}"
        raise document.error(["nodes"], cause, "Use chunks in place of similar nodes.")


def check_written_out(document: Document, params: Mapping[str, Any], node_count: int) -> None:
    """Every node gets a copy of the defaults, and every placeholder one of its parameter."""
    sizes = {name: len(_as_json(value)) for name, value in params.items()}

    def size(value: Any) -> int:
        text = _as_json(value)
        return len(text) + sum(sizes.get(use[1].strip(), 0) for use in _PARAM_USE.finditer(text))

    total = node_count * size(document.data.get("defaults"))
    if params:
        total += size([value for key, value in document.data.items() if key not in ("params", "defaults")])
    if total > MAX_WRITTEN_OUT:
        cause = f"with its defaults and parameters written out, it is over the limit of {MAX_WRITTEN_OUT >> 20} MB"
        raise document.error((), cause, "Keep large values in files, and pass their names.")


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def check_chunk_count(document: Document, nodes: Mapping[str, Node]) -> None:
    """Lists that are read at run time are not known yet, and count as one chunk."""
    counts = {name: node.chunks.total for name, node in nodes.items() if node.chunks}
    for name in nodes:
        # A node with no chunks of its own takes those of its first partner.
        followers = []
        while name not in counts:
            counts[name] = 1
            followers.append(name)
            name = next(iter(nodes[name].needs_each), name)
        counts.update(dict.fromkeys(followers, counts[name]))
    if (total := sum(counts.values())) > MAX_CHUNKS:
        cause = f"{total:,} chunks in all are over the limit of {MAX_CHUNKS:,}"
        raise document.error(["nodes"], cause, "Use larger blocks, or split the pipeline.")

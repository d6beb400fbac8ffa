"""Works out which chunks a run goes on without: those that are skipped, and failures that a node allows.

This follows from the journals and the ledger, so every process comes to the same answer. It never takes one back:
a failure is allowed only once the node can no longer go over its allowance.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction

from ..planning.chunks import link_to
from ..ranges import parse_ranges
from .node_state import NodeState
from .retries import FINAL_REASONS, has_failed_for_good


def update_left_out(nodes: Sequence[NodeState], position: int) -> None:
    """Bring one node's `left_out` up to date. Its prerequisites' must be so already."""
    node = nodes[position]
    if node.chunks is None:
        return
    cut_off = is_cut_off(nodes, position)
    if cut_off and all(not node.total or nodes[other].total in (0, node.total) for other in _paired_by_number(node)):
        node.error = None  # A skipped fan-out has no chunks, so it cannot have as many as its partner.
    if node.error is not None:
        return
    skipped = range(node.total) if cut_off else _skipped_chunks(nodes, node)
    node.left_out = {chunk: "skipped" for chunk in skipped if chunk not in node.results}
    node.has_allowed_failures = False
    if node.total - len(node.results) - len(node.left_out) <= _allowance(node):
        node.left_out.update(dict.fromkeys(allowed := allowed_failures(node), "failed"))
        node.has_allowed_failures = bool(allowed)
    # A partial node has finished chunks outside this run, so its dependents still have something to go on with.
    can_be_left_out = cut_off or (node.total > 0 and not node.planned.is_partial)
    node.is_left_out = can_be_left_out and len(node.left_out) == node.total


def is_cut_off(nodes: Sequence[NodeState], position: int) -> bool:
    """Whether all of a node is skipped: by `when: false` or a user, or as all that it needs of a node is left out."""
    planned = nodes[position].planned
    groups = planned.needs_together or [[other] for other in planned.needs]
    groups = [*groups, *([other] for other in planned.needs_each)]
    is_skipped = planned.is_skipped or nodes[position].all_skipped_by is not None
    return is_skipped or any(all(nodes[other].is_left_out for other in group) for group in groups)


def _paired_by_number(node: NodeState) -> list[int]:
    pairs = zip(node.planned.needs_each, node.linked_names, strict=True)
    return [other for other, name in pairs if link_to(node.chunks, name) is None]


def _skipped_chunks(nodes: Sequence[NodeState], node: NodeState) -> Iterator[int]:
    assert node.chunks
    yield from filter(node.was_told_to_skip, node.running_or_failed)
    yield from node.skipped_by.keys() - node.unconfirmed_skips
    if node.planned.wanted is not None:
        yield from set(range(node.total)).difference(parse_ranges(node.planned.wanted))
    for other in (nodes[position] for position in node.planned.needs_each if nodes[position].left_out):
        name, partners = other.planned.name, node.chunks.partners
        yield from (c for c in range(node.total) if all(p in other.left_out for p in partners(name, c)))


def _allowance(node: NodeState) -> int:
    text = node.planned.allow_failures
    return int(Fraction(text[:-1]) * node.total / 100) if text.endswith("%") else int(text)


def allowed_failures(node: NodeState) -> list[int]:
    """The chunks that have failed for good, if the node allows all of those so far. Otherwise none."""
    if node.planned.allow_failures == "0":
        return []
    failed = [c for c in node.running_or_failed if has_failed_for_good(node, c) and not node.was_told_to_skip(c)]
    # Finished work may rest on a chunk that is only made again. The final reasons say nothing of the item itself.
    allowed = [c for c in failed if c not in node.remade and node.history(c)[-1].reason not in FINAL_REASONS]
    return allowed if len(failed) <= _allowance(node) else []

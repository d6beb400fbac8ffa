"""Stores the records of the results that a new run reuses, and makes those that format 1 did not have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from ..planning.plan import InputFile
from .chunk_reuse import NodeReuse
from .closing import record_unfinished_node
from .earlier_runs import EarlierRuns
from .readiness import is_done
from .recording import hasher_for, list_outputs, own_outputs, record_node, record_task
from .records import Hasher
from .run_records import attempts_so_far
from .run_state import RunState
from .task_checks import input_entries

SMALL_INPUT_BYTES = 64 << 10


def inputs_with_digests(state: RunState) -> Mapping[str, Sequence[InputFile]]:
    """Hash the inputs that no task will, because their results are reused, and the small ones such as scripts."""
    inputs, hasher = dict(state.inputs), Hasher()
    unhashed = {name for name, group in inputs.items() if any(file.digest is None for file in group)}
    for position, node in enumerate(state.nodes if unhashed else ()):
        for chunk in (None, *node.reused) if node.planned.has_inputs else ():
            for name in unhashed.intersection(input_entries(state, position, chunk)):
                is_small = len(inputs[name]) == 1 and inputs[name][0].size <= SMALL_INPUT_BYTES
                if chunk is not None or is_done(node) or is_small:
                    records = [[*file[:3], ""] for file in inputs[name] if file.digest is None]
                    digests = {record[0]: record[3] for record in hasher.add_digests(state.plan.cwd, records)}
                    inputs[name] = [file._replace(digest=digests.get(file.path, file.digest)) for file in inputs[name]]
                    unhashed.remove(name)
    state.inputs = inputs
    return inputs


def keep_records(state: RunState, reuses: Sequence[NodeReuse], earlier: EarlierRuns) -> None:
    """Store the reused results' records wherever they will be looked for. The caller holds the work folder's lease."""
    hasher, updated = hasher_for(state.plan.cwd, state.folder.work), dict[str, tuple[RunState, list[int]]]()
    for position, (node, reuse) in enumerate(zip(state.nodes, reuses, strict=True)):
        if not node.reused:
            continue
        is_new = record_reused_files(state, position, reuse, hasher)
        # Later submissions read the last run that changed the node, and must not have to hash its files again.
        if is_new or reuse.has_new_times:
            owner = earlier.owners[node.planned.key]
            old_position = owner.plan.positions[node.planned.name]
            _copy_records(state, position, owner, old_position)
            updated.setdefault(owner.header.id, (owner, []))[1].append(old_position)
    state.records.save(position for position, node in enumerate(state.nodes) if node.reused)
    for owner, positions in updated.values():
        with suppress(PermissionError):
            owner.records.save(positions)


def record_reused_files(state: RunState, position: int, reuse: NodeReuse, hasher: Hasher | None = None) -> bool:
    """Record reused files as they are found. Returns whether there were any without a record."""
    node, records, cwd, work = state.nodes[position], state.records[position], state.plan.cwd, state.folder.work
    if not node.reused or (records.shared and not reuse.unrecorded):
        return False
    manifest, hasher = state.node_manifest(position), hasher or hasher_for(cwd, work)
    indices = own_outputs(manifest.program, node.total == 1)
    for chunk in reuse.unrecorded:
        values, before = manifest.result_values(chunk, node.results[chunk]), records.tasks.get(chunk)
        outputs = list_outputs(manifest.program, indices, values, cwd, work)
        record = record_task(manifest.program, values, node.results[chunk].number, outputs, cwd, hasher)
        records.tasks[chunk] = record._replace(written=before and before.written)
    if records.shared is None and is_done(node):
        records.shared = record_node(manifest, records.tasks.values(), cwd, work, hasher)
    elif records.shared is None:
        records.shared = record_unfinished_node(state, position, hasher)
    return True


def _copy_records(state: RunState, position: int, owner: RunState, old_position: int) -> None:
    chunks, old_node = state.nodes[position].chunks, owner.nodes[old_position]
    records, old_records = state.records[position], owner.records[old_position]
    assert chunks and records.shared
    by_identity = {chunks.identity(chunk): record for chunk, record in records.tasks.items()}
    for chunk in old_node.results:
        if old_node.chunks and (record := by_identity.get(old_node.chunks.identity(chunk))):
            old_records.tasks[chunk] = record
    if len(by_identity) >= len(old_records.tasks):
        old_records.outputs = records.outputs
    old_records.shared = records.shared._replace(attempt=0 if is_done(old_node) else attempts_so_far(old_node))

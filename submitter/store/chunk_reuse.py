"""Checks one node's earlier results against its chunks and the disk, and plans the changes to its folder."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property

from ..names import some_of
from ..planning.plan import Plan
from ..planning.program import is_in_own_folder, render
from . import changes, files
from .earlier_runs import POSITION_PLACEHOLDERS, EarlierResult, EarlierRuns, ResultIds
from .journal import Attempt
from .layout import spare_folder, superseded_marker
from .output_overlap import written_outputs
from .readiness import is_done
from .recording import has_own_files, missing_output, record_task
from .records import Change, Checker, Hasher, TaskFiles, shown
from .task_checks import input_entries


@dataclass
class NodeReuse:
    """What a new run must do to one node's folder and records, given what it reuses."""

    start_empty: bool = True
    changes_folder: bool = True
    spare: dict[str, EarlierResult] = field(default_factory=dict)
    """Results of chunks that this run does not have, such as frames outside its range, kept for later runs."""
    to_remove: list[TaskFiles] = field(default_factory=list)
    """The records of results that are made again, whose files must not be taken for the new ones."""
    to_set_aside: list[str] = field(default_factory=list)
    """Paths to move to the spare folder, from which `to_restore` moves others back."""
    to_restore: list[str] = field(default_factory=list)
    has_leftovers: bool = False
    """Chunks that are gone or have changed may have left files in `out`, and there is no telling which."""
    outputs_left: list[str] = field(default_factory=list)
    """Outputs outside the node's folder that chunks which are gone have written. They are the user's to remove."""
    deleted: dict[int, EarlierResult] = field(default_factory=dict)
    """By chunk: the results of a temporary node that count as reused, although their files are gone."""
    shared_is_deleted: bool = False
    unrecorded: list[int] = field(default_factory=list)
    """Reused chunks whose files are to be recorded now."""
    has_new_times: bool = False
    holds_old_path: str | None = None
    """A reused file that has the project's former path in it."""


class ChunkReuse:
    """Compares one node's chunks with the results that the last run to change its folder left."""

    def __init__(self, new: ResultIds, position: int, old: ResultIds, earlier: EarlierRuns) -> None:
        self.new, self.position, self.old, self.earlier = new, position, old, earlier
        self.state, self.node, self.manifest = new.state, new.state.nodes[position], new.state.node_manifest(position)
        self.old_position = old.positions[self.node.planned.key]
        self.old_node, self.old_records = old.state.nodes[self.old_position], old.state.records[self.old_position]
        self.out, self.cwd, program = new.state.out(position), new.state.plan.cwd, self.manifest.program
        self.has_folders = "chunk.out" in program.uses
        self.has_records = has_own_files(self.old_node.planned.program, self.old_node.total == 1)
        self.outputs_differ = files.encode(self.old_records.outputs) != files.encode(program.outputs)
        self.may_be_deleted = self.node.planned.temporary or self.old_node.planned.temporary
        self.is_superseded = old.state.header.format < 2 and os.path.exists(superseded_marker(self.out))
        self.checker, self.reuse = Checker(), NodeReuse(start_empty=False)
        self.has_unknown_old_files = False
        self.causes = changes.ChunkCauses(new.state, position, old.state, self.old_position)

    def decide(self, redone: set[int]) -> NodeReuse:
        node, reuse = self.node, self.reuse
        shared = self.old.state.records.last_shared(self.old_position)
        if cause := self._folder_fault(shared):
            node.not_reused_because = cause
            return NodeReuse()
        candidates = self.old.results(self.old_position)
        self._match_chunks(candidates, redone)
        node.not_reused_because = self.causes.summary()
        node.asked_again = self._left_out_last_time()
        # Files that are named by position may have been written over since.
        by_position = self.manifest.chunks.items is None or bool(POSITION_PLACEHOLDERS & {*self.manifest.program.uses})
        if candidates and by_position and not self.has_folders and not node.results:
            return NodeReuse()
        if by_position and self.manifest.chunks.items is not None and not self.has_records:
            candidates = {identity: result._replace(fingerprint="-") for identity, result in candidates.items()}
        reuse.spare.update(candidates)
        self._plan_for_chunks_that_are_gone(candidates, shared)
        reuse.changes_folder = len(node.results) < node.total or bool(
            reuse.to_set_aside or reuse.to_restore or reuse.to_remove
        )
        reuse.has_new_times = self.checker.new_times > 0
        # A record that only says which files exist is made anew, as one that is missing is.
        if (current := self.old.state.records.current_shared(self.old_position)) and not self.outputs_differ:
            self.state.records[self.position].shared = current._replace(attempt=0 if is_done(node) else 1)
        elif reuse.shared_is_deleted:
            self.state.records[self.position].shared = shared and shared._replace(attempt=0)
        return reuse

    def _left_out_last_time(self) -> list[int]:
        """The chunks that dependents went on without, and that have had no result since."""
        old, node = self.old_node, self.node
        chunks = {*old.left_out, *old.asked_again} - old.results.keys()
        if not old.chunks or not chunks or _waiting_needs_temporary_files(self.state.plan, self.position):
            return []
        identities, identity = set(map(old.chunks.identity, chunks)), self.manifest.chunks.identity
        return [chunk for chunk in range(node.total) if identity(chunk) in identities]

    def _folder_fault(self, shared: TaskFiles | None) -> str | None:
        """Say why nothing in the node's folder can be reused."""
        owner = self.old.state
        is_there = os.path.isdir(self.out) and not self.old_records.lost_folder
        change = self.checker.of_task(shared, self.out, self.cwd) if shared and is_there else None
        if self.may_be_deleted and (change or not is_there):
            self.reuse.shared_is_deleted = True
        elif not is_there:
            return "its output folder was removed"
        elif change:
            return self._describe(change)
        if shared and shared.holds_path and (cause := self._old_path_fault(shared)):
            return cause
        if shared is None and owner.is_copy and not owner.closed and "out" in self.manifest.program.uses:
            return f"its folder was copied while run {owner.header.number} was writing to it"
        return self._added_input_fault()

    def _match_chunks(self, candidates: dict[str, EarlierResult], redone: set[int]) -> None:
        """Reuse each chunk whose fingerprint and files are unchanged. The candidates of no chunk are left over."""
        node, reuse, identity_of = self.node, self.reuse, self.manifest.chunks.identity
        records = self.state.records[self.position].tasks
        for chunk, fingerprint in enumerate(self.new.fingerprints(self.position)):
            if (kept := candidates.pop(identity := identity_of(chunk), None)) is None:
                self.causes.add_unfinished(chunk, identity)
                continue
            if kept.fingerprint != fingerprint:
                self.causes.add_changed(chunk, identity)
                # A field may be in a file's name, so the chunk need not write over what it wrote before.
                if not self.has_records and (old_chunk := self.causes.old_chunks.get(identity)) is not None:
                    self.has_unknown_old_files |= bool(self.causes.changed_field(chunk, old_chunk))
            elif chunk in redone:
                self.causes.add("redo", chunk, "it was to be redone")
            elif cause := self._file_fault(chunk, identity, kept):
                self.causes.add("file", chunk, cause)
            else:
                node.results[chunk], node.reused[chunk] = kept.attempt, kept.origin
                if kept.record:
                    records[chunk] = kept.record
                if kept.id_run:
                    node.remade[chunk] = kept.id_run
                continue
            if kept.record and identity not in self.old.state.spare.get(self.old_position, ()):
                reuse.to_remove.append(kept.record)

    def _file_fault(self, chunk: int, identity: str, kept: EarlierResult) -> str | None:
        """Say why a result's files keep it from being reused."""
        record, reuse = kept.record, self.reuse
        if record and record.flaw:
            return "an input changed while it ran"
        if kept.is_deleted or reuse.shared_is_deleted:
            reuse.deleted[chunk] = kept
            return None
        is_unchecked = (
            self.old.state.header.format < 2 and self.old_records.shared is None and self.manifest.program.outputs
        )
        if record is None and (self.has_records or self.outputs_differ or self.has_folders or is_unchecked):
            return self._unrecorded_fault(chunk, identity, kept)
        if record is None:
            return self._lost_record_fault(identity) if self.old.state.header.format < 2 else None
        if (change := self.checker.of_task(record, self.out, self.cwd)) and not self._restores(identity, record):
            if not self.may_be_deleted:
                return self._describe(change)
            reuse.deleted[chunk] = kept
            return None
        if record.holds_path and (cause := self._old_path_fault(record)):
            return cause
        return self._unrecorded_fault(chunk, identity, kept) if self.outputs_differ else None

    def _restores(self, identity: str, record: TaskFiles) -> bool:
        """Plan to move a result's files back from the spare folder, if they are there."""
        if not record.own or self.checker.of_task(record, spare_folder(self.out), self.cwd):
            return False
        self.reuse.to_restore += _own_paths(identity, record)
        return True

    def _lost_record_fault(self, identity: str) -> str | None:
        """Only a result of format 1, in a folder that no later run has written to, is trusted without a record."""
        if self.old.state.header.format < 2:
            is_trusted = not self.is_superseded or (self.old_records.shared is not None and not self.has_records)
        else:
            is_trusted = not self.has_records or identity in self.old.state.spare.get(self.old_position, ())
        return None if is_trusted else "the record of its files is lost"

    def _unrecorded_fault(self, chunk: int, identity: str, kept: EarlierResult) -> str | None:
        """Check a result whose record does not cover its files, by whether its folder and `outputs` exist."""
        if kept.record is None and (cause := self._lost_record_fault(identity)):
            return cause
        values = self.manifest.result_values(chunk, kept.attempt)
        for output in (o for o in self.manifest.program.outputs if kept.record is None and not is_in_own_folder(o)):
            if (name := shown(render(output, values), self.cwd)) in self._written_since:
                return f"a run with other settings has since written {name}"
        is_spare = self.has_folders and not os.path.isdir(values["chunk.out"])
        if is_spare and not os.path.isdir(spare := f"{spare_folder(self.out)}/{identity}"):
            return self._describe(Change(values["chunk.out"], "is missing"))
        if path := missing_output(
            self.manifest.program, {**values, "chunk.out": spare} if is_spare else values, self.cwd
        ):
            return self._describe(Change(path, "is missing"))
        self.reuse.to_restore += [identity] if is_spare and kept.record is None else []
        self.reuse.unrecorded.append(chunk)
        return None

    def _old_path_fault(self, record: TaskFiles) -> str | None:
        """Note a file that has the project's former path in it. An item list with that is made again."""
        plan = self.state.plan
        root, name = record.holds_path or (plan.cwd, "")
        if any(root == here or files.is_same_file(root, here) for here in (plan.cwd, self.state.folder.work)):
            return None
        path = name if any(file[0] == name for file in record.outputs) else shown(f"{self.out}/{name}", self.cwd)
        if any(plan.nodes[other].source for other in plan.dependents[self.position]):
            return f"{path} has the project's former path, {root}, in it"
        self.reuse.holds_old_path = f"{path} has the project's former path, {root}, in it"
        return None

    def _added_input_fault(self) -> str | None:
        """A file that was in an input folder only for part of the earlier run may have gone into its results."""
        owner = self.old.state
        if not self.node.planned.has_inputs or not (added := files.read_json(owner.folder.added_inputs)):
            return None
        written = {
            path for p in range(len(owner.nodes)) for paths in owner.records[p].written.values() for path in paths
        }
        entries = (e for c in (None, *range(self.node.total)) for e in input_entries(self.state, self.position, c))
        names = [path for entry in entries for path in added.get(entry, ()) if shown(path, self.cwd) not in written]
        gone = [name for name in names if not os.path.lexists(os.path.join(self.cwd, name))]
        return f"its input had {some_of(gone, 3)} in it during run {owner.header.number}" if gone else None

    @cached_property
    def _written_since(self) -> set[str]:
        """The outputs of later runs without this key. With no record, nothing else shows that they replaced a file."""
        found: set[str] = set()
        for folder, header in self.earlier:
            if header.number <= self.old.state.header.number:
                break
            if self.node.planned.key not in header.keys and (later := self.earlier.load(folder)):
                found.update(shown(path, later.plan.cwd) for path in written_outputs(later, successes_only=False))
        return found

    def _plan_for_chunks_that_are_gone(self, gone: dict[str, EarlierResult], shared: TaskFiles | None) -> None:
        """Take the files of chunks that this run does not have out of the folder, where a dependent would find them."""
        reuse, spare_before = self.reuse, self.old.state.spare.get(self.old_position, {})
        failed, records = self._remove_half_written(), self.state.records[self.position].tasks
        in_use = {file[0] for record in records.values() for file in record.own} if gone else set()
        for identity, result in gone.items():
            paths = _own_paths(identity, result.record) if result.record else [identity] * self.has_folders
            paths = [path for path in paths if path not in in_use and os.path.lexists(f"{self.out}/{path}")]
            # A run that was killed before it recorded its decision may have restored a spare result.
            if identity in spare_before and identity not in self.causes.old_chunks:
                paths = [path for path in paths if not os.path.lexists(f"{spare_folder(self.out)}/{path}")]
            reuse.to_set_aside += paths
        left = {file[0] for result in gone.values() if result.record for file in result.record.outputs}
        left.difference_update(file[0] for record in (records.values() if left else ()) for file in record.outputs)
        reuse.outputs_left = sorted(name for name in left if os.path.lexists(os.path.join(self.cwd, name)))
        may_have_files = shared.own if shared else not self.has_folders and "out" in self.manifest.program.uses
        has_left = gone or failed or self.has_unknown_old_files
        reuse.has_leftovers = bool(has_left and may_have_files) and not reuse.shared_is_deleted

    def _remove_half_written(self) -> bool:
        """Plan to remove what unfinished chunks wrote, if they are gone or are in a batch, which never goes on from it.

        Returns whether the last run had started a chunk that is gone.
        """
        old, program = self.old_node, self.manifest.program
        starts_over = bool(program.batch) and not (program.kept_outputs or program.checkpoint)
        is_same_list = old.chunks == self.node.chunks
        if len(old.results) == old.total or (is_same_list and not starts_over):
            return False
        manifest, started = self.old.state.node_manifest(self.old_position), old.running_or_failed.keys()
        current = set(map(self.manifest.chunks.identity, range(self.node.total)))
        # A run before the last may have started any chunk that has no result.
        unfinished = (c for c in (range(old.total) if self.has_records else started) if c not in old.results)
        gone = set() if is_same_list else {c for c in unfinished if manifest.chunks.identity(c) not in current}
        for chunk in gone.union(started - old.results.keys() if starts_over else ()):
            values = manifest.result_values(chunk, old.latest(chunk) or Attempt(0))
            if (left := record_task(manifest.program, values, 0, (), self.cwd, Hasher(max_bytes=0))).own:
                self.reuse.to_remove.append(left)
        return not gone.isdisjoint(started)

    def _describe(self, change: Change) -> str:
        return f"{shown(change.path, self.cwd)} {change.what}"


def _waiting_needs_temporary_files(plan: Plan, position: int) -> bool:
    """Whether deferring the nodes that gather this one would have temporary files made again, just in case."""
    deferred: set[int] = set()
    for other in range(position + 1, len(plan.nodes)) if any(node.temporary for node in plan.nodes) else ():
        node = plan.nodes[other]
        prerequisites = {*node.needs, *node.needs_each}
        if position in node.gathered or prerequisites & deferred:
            if any(plan.nodes[one].temporary for one in prerequisites - deferred):
                return True
            deferred.add(other)
    return False


def _own_paths(identity: str, record: TaskFiles) -> list[str]:
    """A chunk's folder, and its files elsewhere in the node's folder."""
    return list({identity if name.partition("/")[0] == identity else name: None for name, *_ in record.own})

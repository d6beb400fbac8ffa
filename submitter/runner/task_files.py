"""What a runner does with a task's files: it checks and prepares them before the command, and records them after."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..planning.program import NodeManifest, is_in_own_folder, is_per_chunk
from ..store import files, recording
from ..store.expected import TaskChecks
from ..store.layout import RunFolder, read_history
from ..store.outputs import Outputs, Written, drop_rewritten, put_back
from ..store.records import FileRecord, Flaw, TaskFiles, shown
from .inputs import InputWatcher
from .supervisor import Outcome

if TYPE_CHECKING:
    from ..store.placements import Publisher


class FileKeeper:
    """What one runner remembers of files from task to task."""

    def __init__(self, folder: RunFolder, run_id: str, cwd: str) -> None:
        self.folder, self.run_id, self.cwd = folder, run_id, cwd
        self.inputs = InputWatcher(folder, cwd)
        self.prepared_nodes: set[int] = set()
        self.real_folders: set[str] = set()
        """Folders of outputs that exist, with no link on the way to them."""
        self._open_out: tuple[str, int, int] | None = None

    @cached_property
    def written_before(self) -> Mapping[str, Sequence[Any]]:
        """The outputs that tasks of earlier runs wrote, as rows of `Written`."""
        return read_history(self.folder.work, self.cwd, "written")

    @cached_property
    def publisher(self) -> Publisher:
        from ..store.placements import Publisher

        return Publisher(self.folder, self.run_id, self.cwd)

    def is_same_folder(self, out: str) -> bool:
        """Whether a node's folder is there, and is the one that this runner first saw."""
        try:
            if self._open_out is None or self._open_out[0] != out:
                # While it is open, a new folder cannot get its inode number.
                descriptor = os.open(out, os.O_PATH | os.O_CLOEXEC)
                if self._open_out:
                    os.close(self._open_out[1])
                self._open_out = out, descriptor, os.fstat(descriptor).st_ino
            return os.stat(out).st_ino == self._open_out[2]
        except FileNotFoundError:
            return False


class AttemptFiles:
    def __init__(
        self, keeper: FileKeeper, node: NodeManifest, chunk: int, values: Mapping[str, str], checks: TaskChecks
    ) -> None:
        self._keeper, self._node, self._values, self._checks = keeper, node, values, checks
        self._cwd, self._work, self._out = keeper.cwd, keeper.folder.work, values["out"]
        self._is_only_chunk = values["chunk.count"] == "1"
        # No record says which chunk wrote what there, so the loss of the folder must be seen when it happens.
        self._shares_folder = not self._is_only_chunk and "out" in node.program.uses
        self._aside, self._outputs = keeper.folder.aside(node.number, chunk), None
        self._marker = keeper.folder.begun_marker(node.number, node.name, chunk) if node.program.checkpoint else None
        self.continues = self._marker is not None and files.read_bytes(self._marker, fresh=True) is not None
        """Whether the task goes on from the files of its earlier attempts in this run."""
        if node.program.outputs and (indices := recording.own_outputs(node.program, self._is_only_chunk)):
            program = node.program._replace(kept_outputs=indices) if self.continues else node.program
            self._outputs = Outputs(program, indices, values, self._cwd, self._work, self._aside)
            self._outputs.real_folders = keeper.real_folders
        self._hashed: list[FileRecord] = []
        self._flaw: Flaw | None = None
        self._is_prepared = False

    def prepare(self) -> Outcome | None:
        """Make ready for the command, or return why it must not start."""
        inputs, number = self._keeper.inputs, self._node.number
        if change := inputs.first_change(number, self._checks):
            return Outcome(None, "changed_input", change.of_input(self._cwd))
        if self._shares_folder and not self._keeper.is_same_folder(self._out):
            return self._folder_removed(Outcome(None))
        if self._checks.inputs or self._checks.hashes_shared_inputs:
            self._hashed += inputs.hash_new(number, self._checks)
        self._is_prepared = True
        try:
            self._prepare_folders()
            if self._outputs:
                self._outputs.prepare(self._history, self._checks.writer)
            if self._marker and not self.continues:
                os.makedirs(os.path.dirname(self._marker), exist_ok=True)
                files.replace(self._marker, "")
        except OSError as error:
            return Outcome(
                127 if isinstance(error, FileNotFoundError) else 126,
                "cannot_start",
                f"it could not be started: {error}",
            )
        return None

    def _prepare_folders(self) -> None:
        if self._node.number not in self._keeper.prepared_nodes:
            if not os.path.isdir(self._out):
                os.makedirs(self._out, exist_ok=True)
            self._keeper.prepared_nodes.add(self._node.number)
        if own := self._values.get("chunk.out"):
            try:
                os.mkdir(own)
            except (FileExistsError, FileNotFoundError):
                if not self.continues:
                    files.remove_tree(own)
                os.makedirs(own, exist_ok=True)
        program = self._node.program
        # A renderer may pass over a frame whose file is there, though an earlier attempt only began it.
        for index in self._of_this_chunk() if program.batch else ():
            if is_in_own_folder(program.outputs[index]) and index not in program.kept_outputs:
                for name, *_ in self._list_output(index):
                    files.remove_tree(os.path.join(self._cwd, name))

    def _of_this_chunk(self) -> list[int]:
        return [index for index, output in enumerate(self._node.program.outputs) if is_per_chunk(output)]

    def _list_output(self, index: int) -> list[FileRecord]:
        return recording.list_outputs(self._node.program, [index], self._values, self._cwd, self._work)

    def list_own_outputs(self) -> list[list[FileRecord]]:
        """The files of each output that is this chunk's alone."""
        return list(map(self._list_output, self._of_this_chunk()))

    def has_written(self, before: Sequence[Sequence[FileRecord]]) -> bool:
        """Whether each of the chunk's own outputs has a file that is new since `list_own_outputs` gave these.

        An empty one does not count, because renderers make those to claim a frame.
        """
        pairs = zip(self.list_own_outputs(), before, strict=True)
        return bool(before) and all(any(file not in was and file[1] > 0 for file in now) for now, was in pairs)

    def _history(self, path: str) -> Written | None:
        """What is known of an output that is there already. One that the task also reads is left alone."""
        if path in self._input_paths:
            return None
        known = Written(*row) if (row := self._keeper.written_before.get(path)) else None
        if (was_new := (self._checks.written or {}).get(path)) is None:
            return known
        return Written(was_new or bool(known and known.was_created), self._checks.writer, known and known.left_as)

    @cached_property
    def _input_paths(self) -> set[str]:
        records = (*self._keeper.inputs.shared.get(self._node.number, ()), *self._checks.inputs)
        return {shown(record[0], self._cwd) for record in records}

    def _folder_removed(self, outcome: Outcome) -> Outcome:
        self._flaw = "folder_removed"
        detail = f"its folder {shown(self._out, self._cwd)}, which the node's chunks share, has been removed"
        return outcome._replace(reason="changed_input", detail=detail)

    def at_start(self) -> TaskFiles | None:
        """What must be on record even if the runner is killed."""
        written = self._outputs.written if self._outputs else None
        return TaskFiles(written=written, inputs=self._hashed) if written or self._hashed else None

    def conclude(self, outcome: Outcome) -> tuple[Outcome, TaskFiles | None]:
        """Check the outputs, and return the attempt's final outcome with its record."""
        if not self._is_prepared:
            return outcome, TaskFiles(flaw=self._flaw) if self._flaw else None
        try:
            outputs, unwritten = self._outputs.collect() if self._outputs else ([], None)
            if self._shares_folder and not self._keeper.is_same_folder(self._out):
                outcome = self._folder_removed(outcome)
            elif outcome.reason is None:
                outcome = self._judge_success(outcome, unwritten)
            if self._outputs and (self._outputs.has_earlier_files or self._checks.written):
                if outcome.reason and not self._marker:
                    put_back(self._aside)
                elif not outcome.reason:
                    self._outputs.keep_edited(self._keeper.folder.edited(self._keeper.run_id))
                    drop_rewritten(self._aside)
            record = TaskFiles() if outcome.reason else self._record(outputs)
        except OSError as error:
            record, detail = TaskFiles(), f"its files could not be recorded: {error}"
            outcome = outcome if outcome.reason else outcome._replace(reason="missing_output", detail=detail)
        if self._flaw or (self._outputs and self._outputs.written):
            record = record._replace(written=self._outputs.written if self._outputs else None, flaw=self._flaw)
        return outcome, record if any(record) else None

    def _judge_success(self, outcome: Outcome, unwritten: str | None) -> Outcome:
        program = self._node.program
        all_found = len(program.outputs) == (self._outputs.new_files_found if self._outputs else 0)
        if not all_found and (path := unwritten or recording.missing_output(program, self._values, self._cwd)):
            earlier = " (an earlier task's file does not count, unless the node has `keep_outputs: true`)"
            return outcome._replace(
                reason="missing_output", detail=f"it did not write {path}{earlier * bool(unwritten)}"
            )
        if change := self._keeper.inputs.first_change(self._node.number, self._checks):
            # It has most likely read the file before the edit, so its work stands for this run.
            self._flaw = "inputs_changed"
            return outcome._replace(detail=f"its input {shown(change.path, self._cwd)} changed while it ran")
        return outcome

    def _record(self, outputs: list[FileRecord]) -> TaskFiles:
        program, values = self._node.program, self._values
        if not (outputs or self._is_only_chunk or self._flaw or recording.has_own_files(program, is_only_chunk=False)):
            return TaskFiles()
        hasher = recording.hasher_for(self._cwd, self._work)
        record = recording.record_task(program, values, int(values["attempt"]), outputs, self._cwd, hasher)
        if not self._is_only_chunk:
            return record
        taken = [values.get("chunk.out", "")[len(self._out) + 1 :], *(file[0] for file in record.own)]
        shared = recording.record_shared(self._node, values, taken, self._cwd, self._work, hasher)
        return record._replace(shared=shared.row())

    def publish(self, record: TaskFiles) -> None:
        """Publish the task's files. What cannot be published now is tried again, and reported, when the run ends."""
        own = [*record.own, *TaskFiles(*record.shared or ()).own]
        self._keeper.publisher.try_now(self._node.program, self._values, own)

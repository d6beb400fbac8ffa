"""What a runner does with a task's files: it checks and prepares them before the command, and records them after."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from ..planning.program import NodeManifest, is_per_chunk
from ..store import files, recording
from ..store.expected import TaskChecks
from ..store.layout import RunFolder, history_file
from ..store.records import FileRecord, Flaw, TaskFiles, shown
from .inputs import InputWatcher
from .outputs import TaskOutputs
from .supervisor import Outcome


class FileKeeper:
    """What one runner remembers of files from task to task."""

    def __init__(self, folder: RunFolder, cwd: str) -> None:
        self.folder, self.cwd = folder, cwd
        self.inputs = InputWatcher(folder, cwd)
        self.prepared_nodes: set[int] = set()
        self._open_out: tuple[str, int, int] | None = None

    @cached_property
    def written_before(self) -> Mapping[str, bool]:
        """The outputs that tasks of earlier runs wrote, as in `TaskFiles`."""
        with suppress(ValueError, TypeError, LookupError):
            return dict(files.read_json(history_file(self.folder.work, self.cwd))["written"])
        return {}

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
        aside = f"{keeper.folder.replaced}/{node.number}.{chunk}"
        self._outputs = (
            TaskOutputs(node.program, values, self._cwd, self._work, aside) if node.program.outputs else None
        )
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
        self._hashed += inputs.hash_new(number, self._checks)
        self._is_prepared = True
        try:
            self._prepare_folders()
            if self._outputs:
                self._outputs.prepare(self._history)
        except OSError as error:
            return Outcome(
                127 if isinstance(error, FileNotFoundError) else 126,
                "cannot_start",
                f"it could not be started: {error}",
            )
        return None

    def _prepare_folders(self) -> None:
        if self._node.number not in self._keeper.prepared_nodes:
            os.chdir(self._cwd)
            if not os.path.isdir(self._out):
                os.makedirs(self._out, exist_ok=True)
            self._keeper.prepared_nodes.add(self._node.number)
        if own := self._values.get("chunk.out"):
            try:
                os.mkdir(own)
            except (FileExistsError, FileNotFoundError):
                files.remove_tree(own)
                os.makedirs(own)

    def _history(self, path: str) -> bool | None:
        """Whether a task created this output, or None if no task has written it."""
        of_attempts, of_runs = (self._checks.written or {}).get(path), self._keeper.written_before.get(path)
        return of_runs if of_attempts is None else of_attempts or bool(of_runs)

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
            if self._outputs:
                self._outputs.conclude(succeeded=outcome.reason is None, is_retry=bool(self._checks.written))
            record = TaskFiles() if outcome.reason else self._record(outputs)
        except OSError as error:
            record, detail = TaskFiles(), f"its files could not be recorded: {error}"
            outcome = outcome if outcome.reason else outcome._replace(reason="missing_output", detail=detail)
        if self._flaw or (self._outputs and self._outputs.written):
            record = record._replace(written=self._outputs.written if self._outputs else None, flaw=self._flaw)
        return outcome, record if any(record) else None

    def _judge_success(self, outcome: Outcome, unwritten: str | None) -> Outcome:
        if self._outputs and (
            path := unwritten or recording.missing_output(self._node.program, self._values, self._cwd)
        ):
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
        if not (self._is_only_chunk or self._flaw or recording.has_own_files(program, is_only_chunk=False)):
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
        from ..store.placements import CannotPublish, match, place

        program = self._node.program
        own = sorted([*record.own, *TaskFiles(*record.shared or ()).own])
        for entry in program.publish:
            with suppress(CannotPublish):
                if self._is_only_chunk or is_per_chunk(recording.source_in_folder(program, entry[1])):
                    for destination, file in match(program, entry, self._values, self._cwd, own):
                        place(destination, file, self._out, self._cwd)

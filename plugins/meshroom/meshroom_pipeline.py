"""Submits Meshroom's graph, and keeps Meshroom's cache in step."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from submitter import InputError, Run, SubmitError
from submitter.hosts import HostGraph, HostNode, HostPipeline, module_command, read_graph, report_lease

from . import status_files
from .node_types import STOCK_TYPES, memory_level
from .repair import update_live_runs
from .snapshot import Snapshot, recorded_variables, remove_snapshots, snapshot_folder
from .status_files import lists_chunks, status_file, status_of


class MeshroomPipeline(HostPipeline):
    """Skips the chunks that Meshroom's cache has as done, and computes the others from a snapshot of the project."""

    def __init__(self, graph: HostGraph, notes: Sequence[str] = (), variables: dict[str, str] | None = None) -> None:
        self._snapshot_name, self._variables = os.urandom(6).hex(), variables or {}
        nodes = [self._completed(node) for node in graph.nodes]
        types = sorted(STOCK_TYPES.union(graph.types))
        super().__init__(graph.model_copy(update={"nodes": nodes, "types": types, "adapt_requests": True}), notes)
        try:
            self._project_bytes = Path(graph.project).read_bytes()
        except OSError as error:
            raise InputError(
                error.strerror or str(error), "Save the project, and submit again.", file=graph.project
            ) from None

    @classmethod
    def from_description(cls, described: Any, name: str, notes: Sequence[str] = ()) -> MeshroomPipeline:
        """Read a graph whose `env` is Meshroom's whole environment. Part of that is kept, for Meshroom alone."""
        env = described.pop("env", {}) if isinstance(described, dict) else {}
        return cls(read_graph(described, name), notes, recorded_variables(env))

    def _completed(self, node: HostNode) -> HostNode:
        record = {"nodeName": node.data.get("node", node.name), "nodeType": node.type}
        data = {**node.data, "record": record, "snapshot": self._snapshot_name}
        sizing = {"memory_level": memory_level(node.type, node.ram), "is_partial": bool(data.get("computed"))}
        return node.model_copy(update={"data": data, **sizing})

    def is_done(self, node: HostNode, chunk: str) -> bool:
        return status_of(status_file(node.data, chunk)) == "SUCCESS"

    def final_command(self, python: str) -> list[str]:
        return module_command(python, f"{__package__}.repair")

    change_command = final_command

    def task_command(self, node: HostNode, start: Callable[[str], list[str]]) -> list[str]:
        return [*start(f"{__package__}.task"), str(snapshot_folder(self.work, self._snapshot_name)), *node.command]

    def before_submitting(self) -> None:
        """Restore the marks of live runs, which the artist may have cleared."""
        update_live_runs(self.work)

    def _save_snapshot(self) -> None:
        """Freeze the project, and remove the snapshots of runs that have been cleaned away."""
        nodes = (node for run in Run.all(work=self.work) for node in run.metadata.get("host_nodes", {}).values())
        remove_snapshots(self.work, keep={node["data"].get("snapshot") for node in nodes})
        described = {node.name: {"data": node.data, "needs": node.needs} for node in self.graph.nodes}
        snapshot = Snapshot(self.graph.project, self.work, report_lease(self.work), self._variables, described)
        snapshot.save(snapshot_folder(self.work, self._snapshot_name), self._project_bytes)

    @contextmanager
    def handing_over(self, nodes: Sequence[HostNode]) -> Iterator[None]:
        """Freeze the project and mark the chunks SUBMITTED, which is undone if submission fails.

        They are marked before any task can start, so that a mark never overwrites a result.
        """
        before: dict[Path, bytes | None] = {}
        for node in nodes:
            for path in (status_file(node.data, chunk) for chunk in node.chunks):
                if status_files.is_computed_locally(status_files.read(path)):
                    raise InputError(*status_files.local_compute_error(path), place=node.name)
        self._save_snapshot()
        try:
            for node in nodes:
                for chunk in () if node.chunks_from or lists_chunks(node.data) else node.chunks:
                    path = status_file(node.data, chunk)
                    before[path] = path.read_bytes() if path.exists() else None
                    status_files.mark(path, "SUBMITTED", node.data["record"])
                    status_files.clear_notes(path)
            yield
        except BaseException:
            for path, content in before.items():
                _restore(path, content)
            raise

    @contextmanager
    def unmarking_on_refusal(self, already_marked: bool) -> Iterator[None]:
        """Reset chunks to NONE after a refusal. Newer Meshroom marks them before it submits, and never undoes that."""
        try:
            yield
        except SubmitError:
            for node in self.graph.nodes if already_marked else ():
                if node.uid not in self.flights and node.has_work:
                    paths = [status_file(node.data, chunk) for chunk in node.chunks]
                    for path in (*paths, Path(node.data["folder"]) / "nodeStatus"):
                        status_files.set_if_unfinished(path, "NONE")
            raise


def _restore(path: Path, content: bytes | None) -> None:
    """Put a status file back as it was, unless its chunk has succeeded meanwhile."""
    with suppress(OSError):
        if status_of(path) == "SUCCESS":
            return
        status_files.clear_notes(path)
        if content is not None:
            status_files.replace(path, content)
            return
        path.unlink()
        for folder in path.parents[:3]:
            folder.rmdir()

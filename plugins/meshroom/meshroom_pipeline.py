"""Submits Meshroom's graph, and keeps Meshroom's cache in step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from submitter import SubmitError
from submitter.hosts import HostNode, HostPipeline, module_command

from . import status_files
from .status_files import status_file, status_of


class MeshroomPipeline(HostPipeline):
    """Skips the chunks that Meshroom's cache has as done, and marks the others as submitted."""

    def is_done(self, node: HostNode, chunk: str) -> bool:
        return status_of(status_file(node.data, chunk)) == "SUCCESS"

    def final_command(self, python: str) -> list[str]:
        return module_command(python, f"{__package__}.repair")

    @contextmanager
    def handing_over(self, nodes: Sequence[HostNode]) -> Iterator[None]:
        """Mark the chunks SUBMITTED, and undo that if submission fails.

        They are marked before any task can start, so that a mark never overwrites a result.
        """
        before: dict[Path, bytes | None] = {}
        try:
            for node in nodes:
                for chunk in () if node.chunks_from else node.chunks:
                    path = status_file(node.data, chunk)
                    before[path] = path.read_bytes() if path.exists() else None
                    mark = {"status": "SUBMITTED", "execMode": "EXTERN", "nodeName": node.name, "nodeType": node.type}
                    status_files.write(path, mark)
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
        if content is not None:
            status_files.replace(path, content)
            return
        path.unlink()
        for folder in path.parents[:3]:
            folder.rmdir()

"""Finds the declared outputs that two runs have in common. Each would record the other's file as its own."""

from __future__ import annotations

import os
from collections.abc import Collection

from ..planning.program import Template, is_in_own_folder, is_per_chunk, render
from .readiness import is_done
from .records import shown
from .run_state import RunState


class DeclaredOutputs:
    """The paths that a run's nodes declare outside their own folders."""

    def __init__(self, state: RunState, *, only_unfinished: bool, without: Collection[str] = ()) -> None:
        self._cwd = state.plan.cwd
        self.paths: set[str] = set()
        self._templates: set[str] = set()
        self._of_fan_outs: set[str] = set()
        """The templates of nodes whose chunks are not known yet."""
        for position, node in enumerate(state.nodes):
            program = node.planned.program
            outputs = [
                o
                for i, o in enumerate(program.outputs)
                if not is_in_own_folder(o) and i not in program.unrecorded_outputs
            ]
            if not outputs or node.planned.key in without or (only_unfinished and is_done(node)):
                continue
            manifest = state.node_manifest(position)
            chunks = [chunk for chunk in range(node.total) if not only_unfinished or chunk not in node.results]
            for output in outputs:
                self._templates.add(template := self._render(output, dict(manifest.paths)))
                if not is_per_chunk(output):
                    self.paths.add(template)
                elif node.chunks is None:
                    self._of_fan_outs.add(template)
                else:
                    self.paths.update(self._render(output, manifest.chunk_values(chunk)) for chunk in chunks)

    def _render(self, template: Template, values: dict[str, str]) -> str:
        parts = (part if isinstance(part, str) else values.get(part[0], f"{{{{ {part[0]} }}}}") for part in template)
        return os.path.normpath(os.path.join(self._cwd, "".join(parts)))

    def first_in_common(self, other: DeclaredOutputs) -> str | None:
        common = self.paths & other.paths | self._of_fan_outs & other._templates | self._templates & other._of_fan_outs
        return shown(min(common), self._cwd) if common else None


def written_outputs(state: RunState, *, successes_only: bool) -> set[str]:
    """The paths outside their folders that a run's tasks have declared, for those that have started or succeeded."""
    found: set[str] = set()
    for position, node in enumerate(state.nodes):
        outputs = [output for output in node.planned.program.outputs if not is_in_own_folder(output)]
        manifest = state.node_manifest(position)
        for chunk, attempt in (node.results if successes_only else node.latest_attempts()).items() if outputs else ():
            values = manifest.result_values(chunk, attempt)
            found.update(os.path.normpath(os.path.join(state.plan.cwd, render(path, values))) for path in outputs)
    return found

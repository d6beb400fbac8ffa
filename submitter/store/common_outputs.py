"""Sets aside the earlier files of outputs that all of a node's chunks write, such as a folder of frames.

No single task can do that, so it happens when the run is submitted or resumed, and is concluded when the run ends.
"""

from __future__ import annotations

from collections.abc import Container
from functools import partial

from . import files
from .node_state import NodeState
from .outputs import Outputs, Written, WrittenLookup, behind_new_links, drop_rewritten, put_back
from .readiness import is_done
from .recording import common_outputs
from .run_state import RunState
from .task_checks import input_files, writer_name


def set_aside_common_outputs(state: RunState, history: WrittenLookup, only: Container[int] | None = None) -> None:
    """Set aside what earlier versions wrote, for each node that has no result yet, and note the files that stay."""
    folder, cwd = state.folder, state.plan.cwd
    found = files.read_json(folder.outputs_found) or {}
    for position, node in enumerate(state.nodes):
        is_chosen = node.deferred is None and (only is None or position in only)
        if not node.planned.program.outputs or node.total == 1 or is_done(node) or not is_chosen:
            continue
        manifest = state.node_manifest(position)
        if indices := common_outputs(manifest.program, manifest.paths):
            outputs = Outputs(manifest.program, indices, manifest.paths, cwd, folder.work, folder.aside(position, None))
            lookup = partial(_earlier_file, history, node, {file.path for file in input_files(state, position, None)})
            outputs.prepare(lookup, writer_name(state, position, None), backdate=False)
            outputs.keep_edited(folder.edited(state.header.id))
            found.setdefault(str(position), [list(outputs.before), list(outputs.links), list(outputs.written)])
    if found:
        files.replace(folder.outputs_found, files.encode(found))


def _earlier_file(history: WrittenLookup, node: NodeState, inputs: set[str], path: str) -> Written | None:
    """Look up a file that may be set aside. An input of the node may not, nor any file once a chunk has succeeded."""
    return None if node.results or path in inputs else history(path)


def created_common_outputs(state: RunState) -> dict[int, list[str]]:
    """By node: the paths in its common outputs that were not there when the run began."""
    created = {}
    for position, (before, links, absent) in (files.read_json(state.folder.outputs_found) or {}).items():
        if shared := state.records.current_shared(int(position)):
            names = {file[0] for file in shared.outputs}.union(absent).difference(before)
            created[int(position)] = sorted(names.difference(behind_new_links(names, links, state.plan.cwd)))
    return created


def conclude_outputs(state: RunState, *, is_latest: bool) -> None:
    """Put back what was set aside for tasks that were killed, and for nodes of which no chunk has succeeded."""
    for name in files.list_names(state.folder.replaced):
        position, _, chunk = name.partition(".")
        if not position.isdecimal():
            continue
        node, aside = state.nodes[int(position)], f"{state.folder.replaced}/{name}"
        if int(chunk) in node.results if chunk.isdecimal() else node.results:
            drop_rewritten(aside)
        # A task with `checkpoint` goes on from its own files if the run is resumed.
        elif not node.planned.program.checkpoint:
            # A later run may have written the file since.
            put_back(aside, overwrite=is_latest)

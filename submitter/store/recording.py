"""Makes the record of a task's files, or of a node's shared ones, from what is on disk. The runner imports this."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache

from ..planning import paths
from ..planning.program import NodeManifest, Program, Template, is_in_own_folder, is_per_chunk
from . import files
from .layout import RunFolder
from .records import FileRecord, Hasher, TaskFiles, list_files, shown


def own_outputs(program: Program, is_only_chunk: bool) -> list[int]:
    """The positions of the outputs that one chunk alone writes outside the node's folder."""
    return [
        index
        for index, output in enumerate(program.outputs)
        if (is_only_chunk or is_per_chunk(output))
        and not is_in_own_folder(output)
        and index not in program.unrecorded_outputs
    ]


def common_outputs(program: Program, values: Mapping[str, str]) -> list[int]:
    """The positions of the outputs outside the node's folder that are the same for all of its chunks."""
    return [
        index
        for index, output in enumerate(program.outputs)
        if not (is_per_chunk(output) or is_in_own_folder(output) or index in program.unrecorded_outputs)
        and all(isinstance(part, str) or part[0] in values for part in output)
    ]


def has_own_files(program: Program, is_only_chunk: bool) -> bool:
    """Whether any file can be known to be one chunk's."""
    return "chunk.out" in program.uses or bool(own_in_out(program) or own_outputs(program, is_only_chunk))


def own_in_out(program: Program) -> list[Template]:
    """The paths in the shared `out` that the node's text gives to one chunk."""
    sources = [source_in_folder(program, source) for _, source in program.publish]
    return [path for path in (*program.outputs, *sources) if path[:1] == [["out"]] and is_per_chunk(path)]


def source_in_folder(program: Program, source: Template) -> Template:
    """A source in `publish`, as a path that starts with the task's folder."""
    return (
        source if is_in_own_folder(source) else [["chunk.out" if "chunk.out" in program.uses else "out"], "/", *source]
    )


def missing_output(program: Program, values: Mapping[str, str], cwd: str) -> str | None:
    """Return the first of a task's `outputs` that does not exist."""
    found = (entry for output in program.outputs for entry in paths.find(output, values, cwd).items())
    return next((name for name, matches in found if not matches), None)


def list_outputs(
    program: Program,
    indices: Iterable[int],
    values: Mapping[str, str],
    cwd: str,
    work: str,
    links: Collection[str] | None = None,
) -> list[FileRecord]:
    """List the files of some outputs. One that is a link to a folder is followed, if it is among `links` or any is."""
    names = _matches([program.outputs[index] for index in indices], values, cwd, cwd)
    records = list_files(cwd, names, skip={shown(work, cwd)}, follow=names if links is None else links)
    if program.foreign_outputs:
        foreign = paths.matcher(program.foreign_outputs, cwd)
        return [record for record in records if not foreign.match(os.path.join(cwd, record[0]))]
    return records


def _matches(templates: Iterable[Template], values: Mapping[str, str], cwd: str, base: str) -> list[str]:
    found = (matches for template in templates for matches in paths.find(template, values, cwd).values())
    names = (shown(os.path.join(cwd, match), base) for matches in found for match in matches)
    return list(dict.fromkeys("" if name == base else name for name in names))


def hasher_for(cwd: str, work: str) -> Hasher:
    return Hasher(_roots(cwd, work))


@cache
def _roots(cwd: str, work: str) -> dict[bytes, str]:
    roots = [cwd] if work.startswith(f"{cwd}/") else [cwd, work]
    return {os.fsencode(spelling): root for root in roots for spelling in (root, os.path.realpath(root))}


def record_task(
    program: Program, values: Mapping[str, str], attempt: int, outputs: Sequence[FileRecord], cwd: str, hasher: Hasher
) -> TaskFiles:
    """Record the files that are one chunk's. `outputs` are those outside the node's folder."""
    out = values["out"]
    names = [values["chunk.out"][len(out) + 1 :]] if "chunk.out" in values else []
    if (program.outputs or program.publish) and (declared := own_in_out(program)):
        names += _matches(declared, values, cwd, out)
    hasher.holds_path = None
    own = hasher.add_digests(out, list_files(out, names)) if names else ()
    return TaskFiles(attempt, own, outputs and hasher.add_digests(cwd, outputs), holds_path=hasher.holds_path)


def record_shared(
    node: NodeManifest, values: Mapping[str, str], taken: Iterable[str], cwd: str, work: str, hasher: Hasher
) -> TaskFiles:
    """Record a node's files that belong to no single chunk. `taken` are the paths in its folder that do."""
    program, out = node.program, values["out"]
    common = [] if values["chunk.count"] == "1" else common_outputs(program, values)
    hasher.holds_path = None
    own = hasher.add_digests(out, list_files(out, [""], set(taken)))
    outputs = hasher.add_digests(cwd, list_outputs(program, common, values, cwd, work)) if common else ()
    return TaskFiles(0, own, outputs, holds_path=hasher.holds_path)


def record_node(node: NodeManifest, tasks: Iterable[TaskFiles], cwd: str, work: str, hasher: Hasher) -> TaskFiles:
    """Record the shared files of a node whose finished chunks have these records."""
    taken = [file[0] for task in tasks for file in task.own]
    taken += map(node.chunks.identity, range(node.chunks.total)) if "chunk.out" in node.program.uses else ()
    return record_shared(node, {**node.paths, "chunk.count": str(node.chunks.total)}, taken, cwd, work, hasher)


def record_complete_node(folder: RunFolder, node: NodeManifest, tasks: Iterable[TaskFiles], cwd: str) -> TaskFiles:
    """Return the shared record of a node whose chunks are all done. The first process to ask makes it."""
    path = folder.shared_record(node.number, is_complete=True)
    if (row := files.read_json(path)) is None:
        row = record_node(node, tasks, cwd, folder.work, hasher_for(cwd, folder.work)).row()
        if not files.create(path, files.encode(row)):
            row = files.read_json(path) or row
    return TaskFiles(*row)

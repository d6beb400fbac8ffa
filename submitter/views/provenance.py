"""Finds the task that made a file, from the records of a work folder's runs."""

from __future__ import annotations

import os
import re
import shlex
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import InputError
from ..names import some_of
from ..planning.chunks import field_json
from ..planning.plan import ancestors
from ..planning.program import Program, command_line, is_in_own_folder, render
from ..ranges import format_ranges
from ..spec.placeholders import param_text
from ..store.earlier_runs import EarlierRuns
from ..store.layout import RunFolder
from ..store.lookup import PathLike, work_folder
from ..store.publishing import published_files
from ..store.records import Checker, FileRecord, shown
from ..store.run_state import RunState
from ..store.task_checks import input_files
from ..store.task_values import command_values

_QUOTING = re.compile(r"""['"`\\#]|<<|\$$""")
"""Shell text after which quotes around a value might mean something else."""


class Maker(NamedTuple):
    state: RunState
    position: int
    chunk: int | None
    """None if the file is in a folder that several chunks share."""
    record: FileRecord | None
    """None for a result of format 1 that no submission has checked yet."""


def why(file: PathLike, work: PathLike | None = None) -> dict[str, Any]:
    """Return what `submit why --json` prints."""
    path = os.path.realpath(os.path.dirname(os.path.abspath(file)))
    path = os.path.join(path, os.path.basename(os.path.abspath(file)))
    if os.path.isdir(path):
        raise InputError("this is a folder", "Name one of the files in it.", file=file)
    looked_in = [work_folder(work)] if work else _work_folders_near(path)
    last: tuple[Maker, EarlierRuns] | None = None
    for folder in looked_in:
        earlier = EarlierRuns(folder)
        for maker in (
            maker for name in dict.fromkeys([path, os.path.realpath(path)]) for maker in _makers(earlier, name)
        ):
            if maker.record is None or not Checker().first_change("", [[path, *maker.record[1:]]]):
                return _describe(maker, earlier, path, is_intact=os.path.exists(path))
            last = last or (maker, earlier)
    if last:
        return _describe(*last, path, is_intact=False)
    if not os.path.lexists(path):
        raise InputError("no such file", "Check the path.", file=file)
    remedy = "Only files in a node's folder, `outputs` or `publish` have one. --work DIR looks elsewhere."
    raise InputError(
        f"no finished task in {(looked_in or [work_folder(None)])[0]} has a record of it", remedy, file=file
    )


def _work_folders_near(path: str) -> list[str]:
    """The work folders that hold the file, or are beside it or one of its parents, and then the one here."""
    candidates = []
    while path != (path := os.path.dirname(path)):
        candidates += [os.path.dirname(path)] if os.path.basename(path) == "results" else []
        candidates.append(os.path.join(path, ".submit"))
    candidates.append(os.path.realpath(work_folder(None)))
    return [folder for folder in dict.fromkeys(candidates) if os.path.isdir(f"{folder}/runs")]


def _makers(earlier: EarlierRuns, path: str) -> Iterator[Maker]:
    """Yield the tasks whose records name the file, the latest first."""
    for folder, header in earlier:
        inside = path.removeprefix(f"{os.path.realpath(folder.work)}/results/")
        key = inside.partition("/")[0].rpartition("-")[2] if inside != path else None
        may_have_it = header.keys.get(key or "") or header.names_files or header.format < 2
        if header.repeats or not may_have_it or not (state := earlier.load(folder)):
            continue
        for position, node in enumerate(state.plan.nodes):
            if node.key == key:
                yield from _in_folder(state, position, inside.partition("/out/")[2])
            if node.program.publish or not all(map(is_in_own_folder, node.program.outputs)):
                yield from _elsewhere(state, position, path)


def _in_folder(state: RunState, position: int, name: str) -> Iterator[Maker]:
    node, tasks, shared = state.nodes[position], state.records[position].tasks, state.records.last_shared(position)
    for chunk, record in tasks.items():
        yield from (
            Maker(state, position, chunk, file) for file in record.own if file[0] == name and chunk in node.results
        )
    only = 0 if node.total == 1 else None
    if node.results and shared:
        yield from (Maker(state, position, only, file) for file in shared.own if file[0] == name)
    elif node.chunks and node.results and os.path.exists(f"{state.out(position)}/{name}"):
        owners = (chunk for chunk in node.results if node.chunks.identity(chunk) == name.partition("/")[0])
        yield Maker(state, position, next(owners, only) if "/" in name else only, None)


def _elsewhere(state: RunState, position: int, path: str) -> Iterator[Maker]:
    node, records = state.nodes[position], state.records[position]
    cwd = os.path.normpath(f"{state.folder.work}/{state.header.cwd}") if state.header.cwd else state.plan.cwd
    only = 0 if node.total == 1 else None

    def is_it(name: str) -> bool:
        folder, base = os.path.split(os.path.join(cwd, name))
        return base == os.path.basename(path) and os.path.realpath(folder) == os.path.dirname(path)

    for placement in published_files(state, position):
        if is_it(placement.destination):
            yield Maker(state, position, only if placement.chunk is None else placement.chunk, placement.file)
    shared = state.records.last_shared(position) if node.results else None
    for chunk, record in (*((c, r) for c, r in records.tasks.items() if c in node.results), (only, shared)):
        yield from (
            Maker(state, position, chunk, file) for file in (record.outputs if record else ()) if is_it(file[0])
        )
    manifest = state.node_manifest(position)
    for chunk in node.results.keys() - records.tasks.keys() if state.header.format < 2 else ():
        values = manifest.result_values(chunk, node.results[chunk])
        yield from (Maker(state, position, chunk, None) for o in manifest.program.outputs if is_it(render(o, values)))


def _describe(maker: Maker, earlier: EarlierRuns, path: str, *, is_intact: bool) -> dict[str, Any]:
    state, position, chunk, _ = maker
    node = state.nodes[position]
    candidates = sorted(node.results) if chunk is None else [chunk]
    # Of a shared folder's chunks, the one from the latest run stands for all.
    sample = max(
        candidates, key=lambda one: (node.reused[one].run if one in node.reused else state.header.number, -one)
    )
    attempt, run = node.results[sample], state.header.id
    if origin := node.reused.get(sample):
        made_in = earlier.load(RunFolder.numbered(state.folder.work, origin.run))
        run = made_in.header.id if made_in else str(origin.run)
        if made_in:
            state, position, sample = made_in, origin.node, origin.chunk
    manifest, plan = state.node_manifest(position), state.plan
    record = state.records[position].tasks.get(sample)
    is_in_batch = record and record.batch and sample not in state.nodes[position].reused
    batch = range(record.batch[0], record.batch[1] + 1) if record and is_in_batch else [sample]
    values = command_values(state, position, batch, attempt.number) | manifest.result_values(sample, attempt)
    programs = {role[0]: Program(*role[3]) for role in manifest.program.roles} or {"": manifest.program}
    used = {name for other in ancestors(plan.nodes, [position]) for name in plan.nodes[other].params}
    params = {name: plan.params[name] for name in sorted(used)}
    commands = {name: _command(program, values, params) for name, program in programs.items()}
    inputs = [file for one in (None, sample) for file in input_files(state, position, one)]
    return {
        "file": path,
        "intact": is_intact,
        "node": manifest.name,
        "item": values.get("chunk.item") if chunk is not None else None,
        "fields": {n: field_json(v) for n, v in manifest.chunks.fields_of(sample).items()} if chunk is not None else {},
        "chunk": sample if chunk is not None else None,
        "chunks": format_ranges(candidates),
        "run": run,
        "host": attempt.host,
        "job": attempt.job,
        "attempt": attempt.number,
        "ended": attempt.ended,
        "cwd": os.path.normpath(os.path.join(plan.cwd, manifest.program.folder)),
        "command": "\n".join(f"{role}: {line}" if role else line for role, line in commands.items()),
        "argv": command_line(manifest.program, values) or None,
        "env": {name: render(template, values) for name, template in manifest.program.env.items()},
        "params": params,
        "inputs": [shown(file.path, plan.cwd) for file in inputs],
        "needs": [plan.nodes[other].name for other in (*plan.nodes[position].needs, *plan.nodes[position].needs_each)],
    }


def _command(program: Program, values: dict[str, str], params: dict[str, Any]) -> str:
    """A line that runs the same command. It is the user's own text, wherever values can safely be put into that."""
    if program.call:
        function = program.call["function"]
        return f"the Python function {function}" if isinstance(function, str) else "a Python function"
    names = (part[0] for part in program.text if not isinstance(part, str))
    plain = {n: values[n] if n in values else param_text(n.removeprefix("params."), params) for n in names}
    quoted = {name: shlex.quote(value) for name, value in plain.items()}
    has_quoting = any(isinstance(part, str) and _QUOTING.search(part) for part in program.text)
    if program.text and (not has_quoting or quoted == plain):
        return render(program.text, quoted)
    argv = command_line(program, values)
    return argv[5] if argv[:5] == ["bash", "-e", "-o", "pipefail", "-c"] and len(argv) == 7 else shlex.join(argv)


def format_answer(answer: dict[str, Any]) -> str:
    """Lay out the answer of `why` for people."""
    is_shared = answer["chunk"] is None
    rows = {
        "node": answer["node"],
        "item": answer["item"],
        "chunk": f"one of {answer['chunks']}, which share a folder; the rest is of one of them"
        if is_shared
        else answer["chunk"],
        "run": answer["run"],
        "host": answer["host"],
        "job": answer["job"],
        "ended": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(answer["ended"])) + f", attempt {answer['attempt']}",
        "folder": answer["cwd"],
        "command": answer["command"],
        "env": "\n".join(f"{name}={value}" for name, value in answer["env"].items()),
        "params": "\n".join(f"{name}={value}" for name, value in answer["params"].items()),
        "inputs": some_of(answer["inputs"], 20),
        "needs": some_of(answer["needs"], 20),
        "note": None if answer["intact"] else "The file has been changed or removed since this task made it.",
    }
    lines = (
        f"{name:9}" + str(value).replace("\n", "\n" + " " * 9)
        for name, value in rows.items()
        if value not in (None, "")
    )
    return "\n".join(lines)

"""Drafts a run in memory, and writes it to the work folder."""

from __future__ import annotations

import errno
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from ..collector import collector_paused
from ..names import some_of
from ..planning.plan import Plan, digest
from ..planning.program import is_in_own_folder
from . import environment, files, notices
from .adoption import inputs_with_digests, keep_records
from .chunk_reuse import NodeReuse
from .earlier_runs import EarlierRuns
from .layout import RunFolder, reserve_file, spare_folder, superseded_marker
from .ledger import RunClosed
from .lookup import Header, run_numbers
from .readiness import is_done
from .repeats import find_repeated_run
from .reuse import Redo, Turns, decide_reuse, inherited_json, is_read_as_a_whole
from .run_state import Conflict, RunState
from .temporary import remove_empty_parents, remove_own_files

_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz23456789"
RESERVE_BYTES = 128 << 10


@dataclass
class Draft:
    """A run that is not on disk yet."""

    state: RunState
    reuses: list[NodeReuse]
    earlier: EarlierRuns
    moved_nodes: list[str]
    """The nodes that got a new folder, because the last one holds files of chunks that are gone."""

    @property
    def has_work(self) -> bool:
        return not self.state.header.repeats and not all(map(is_done, self.state.nodes))

    def overlapping_runs(self) -> dict[str, tuple[RunFolder, list[int]]]:
        """Earlier runs that use a folder which this one changes, each with the positions of those nodes here."""
        overlapping: dict[str, tuple[RunFolder, list[int]]] = {}
        for position, (node, reuse) in enumerate(zip(self.state.plan.nodes, self.reuses, strict=True)):
            for folder in (self.earlier.holders if reuse.changes_folder else self.earlier.undecided).get(node.key, []):
                overlapping.setdefault(folder.path, (folder, []))[1].append(position)
        return overlapping

    def warnings(self) -> Iterator[str]:
        """What the user should know about the results that are reused, and those that are not."""
        if not self.earlier.owners and not self.moved_nodes:
            return
        state, mixed_runs = self.state, set[int]()
        for position, (node, reuse) in enumerate(zip(state.nodes, self.reuses, strict=True)):
            name = node.planned.name
            if reuse.has_leftovers and state.plan.dependents[position]:
                yield (
                    f"the folder of {name} may still hold files of chunks that are gone or have changed. "
                    f"`--redo {name}` empties it."
                )
            if reuse.outputs_left and not all(is_done(state.nodes[other]) for other in state.plan.dependents[position]):
                yield (
                    f"{name} no longer has the chunks that wrote {some_of(reuse.outputs_left, 3)}. If its dependents "
                    "must not find those files, remove them and redo the dependents, or use `publish`."
                )
            if name in self.moved_nodes and not node.reused:
                yield (
                    f"{name} starts in an empty folder, as with `--redo {name}`, because its last one has files of "
                    "chunks that are gone or have changed. That one is kept. Write to {{ chunk.out }}, or declare "
                    "each chunk's `outputs`, to reuse the other chunks."
                )
            if reuse.holds_old_path:
                yield f"{reuse.holds_old_path}. If that matters, `--redo {name}` makes it again."
            for other in () if is_done(node) else (position, *node.planned.needs, *node.planned.needs_each):
                mixed_runs.update(origin.run for origin in state.nodes[other].reused.values())
        yield from filter(None, [environment.difference_warning(state, mixed_runs)])
        for owner in {id(owner): owner for owner in self.earlier.owners.values()}.values():
            yield from owner.damage_notes()


def _new_header(plan: Plan, work: str, label: str) -> Header:
    number = max(run_numbers(work), default=0) + 1
    return Header(
        id=f"{number}-{''.join(random.SystemRandom().choices(_ID_LETTERS, k=6))}",
        number=number,
        label=label,
        name=plan.name,
        file=plan.file and os.path.relpath(plan.file, work),
        engine=plan.engine,
        created=time.time(),
        keys={},
        work=work,
        cwd=os.path.relpath(plan.cwd, work),
        names_files=any(
            node.has_inputs or node.program.publish or not all(map(is_in_own_folder, node.program.outputs))
            for node in plan.nodes
        ),
    )


def draft_repeat(plan: Plan, work: str, label: str, redo: Redo) -> Draft | None:
    """Draft a run that only repeats an earlier one, if there is nothing at all to do."""
    header = _new_header(plan, work, label)
    if redo or not (repeated := find_repeated_run(plan, work)):
        return None
    header = replace(header, keys=dict.fromkeys((node.key for node in plan.nodes), False), repeats=repeated)
    state = RunState(RunFolder.numbered(work, header.number), header, plan)
    return Draft(state, [NodeReuse(start_empty=False, changes_folder=False) for _ in plan.nodes], EarlierRuns(work), [])


@collector_paused()
def draft_run(
    plan: Plan, work: str, label: str, redo: Redo, *, strict: bool = True, turns: Turns | None = None
) -> Draft:
    """Decide what a new run would reuse. Without `strict`, an item list that cannot be read yet is no error."""
    header, earlier, moved_nodes = _new_header(plan, work, label), EarlierRuns(work), []
    # Two things show only in the outcome, and each changes what is decided for other nodes.
    while True:
        state = RunState(RunFolder.numbered(work, header.number), header, plan)
        reuses = decide_reuse(state, earlier, redo, turns or {}, strict=strict)
        if (position := _first_with_leftovers_in_use(plan, reuses)) is not None:
            plan = _with_next_key(plan, position)
            moved_nodes.append(plan.nodes[position].name)
        elif rewritten := _rewritten_and_needed(state):
            redo = {**redo, **dict.fromkeys(rewritten)}
        else:
            break
    keys = {node.key: reuse.changes_folder for node, reuse in zip(plan.nodes, reuses, strict=True)}
    state.header = replace(header, keys=keys)
    return Draft(state, reuses, earlier, moved_nodes)


def _first_with_leftovers_in_use(plan: Plan, reuses: list[NodeReuse]) -> int | None:
    """Find a node in whose folder a dependent would read the files of chunks that are gone."""
    return next((p for p, reuse in enumerate(reuses) if reuse.has_leftovers and is_read_as_a_whole(plan, p)), None)


def _with_next_key(plan: Plan, position: int) -> Plan:
    """Give a node another key, and so another folder. The same one comes up again in each later submission."""
    nodes = list(plan.nodes)
    nodes[position] = replace(nodes[position], key=digest(nodes[position].key))
    return replace(plan, nodes=nodes)


def _rewritten_and_needed(state: RunState) -> list[int]:
    """The reused nodes with an output that a later node has changed in place, and that is needed as it first was."""
    plan = state.plan

    def is_needed(position: int) -> bool:
        users = [*(plan.positions[name] for name in plan.nodes[position].rewritten_by), *plan.dependents[position]]
        return not all(is_done(state.nodes[other]) for other in (position, *users))

    return [p for p, node in enumerate(state.nodes) if node.planned.rewritten_by and node.reused and is_needed(p)]


def prepare_work_folder(work: str) -> None:
    os.makedirs(f"{work}/runs", exist_ok=True)
    if os.path.basename(work) == ".submit" and not os.path.exists(f"{work}/.gitignore"):
        files.replace(f"{work}/.gitignore", "*\n")
    if not os.path.exists(reserve := reserve_file(work)):
        # Random, because some file systems compress.
        with suppress(OSError), open(reserve, "w") as file:
            file.write(os.urandom(RESERVE_BYTES // 2).hex())


@collector_paused()
def write_run(draft: Draft) -> RunState:
    """Write the run's folder, and then prepare its nodes' folders. Raises Conflict if another run came first."""
    state = draft.state
    _claim_number(draft)
    following = RunFolder.numbered(state.folder.work, state.header.number + 1)
    try:
        # If this process was suspended until its lease ran out, a later run may be using the folders by now.
        prepare_folders(state, dict(enumerate(draft.reuses)), draft.earlier, lambda: os.path.exists(following.path))
        keep_records(state, draft.reuses, draft.earlier)
        if state.header.repeats:
            state.commit(RunClosed("succeeded", None, [None] * len(state.nodes)))
        os.rmdir(state.folder.unprepared)
    except Conflict:
        files.remove_tree(state.folder.path)
        raise
    link_latest(state)
    notices.send_due(state)
    return state


def _claim_number(draft: Draft) -> None:
    """Write the run's folder, which appears whole or not at all."""
    state = draft.state
    staging = RunFolder(files.temporary_name(state.folder.path))
    try:
        for folder in (staging.ledger, staging.journals, staging.jobs):
            os.makedirs(folder)
        contents = {
            staging.header: vars(state.header),
            staging.plan: state.plan.to_json(),
            staging.inherited: inherited_json(state, draft.reuses),
            staging.inputs: inputs_with_digests(state),
            staging.environment: draft.has_work and environment.fingerprint(state.plan.secret_variables),
        }
        for name, data in state.plan.pickles.items():
            os.makedirs(staging.pickles, exist_ok=True)
            files.replace(f"{staging.pickles}/{name}", data)
        for path, content in contents.items():
            if content:
                files.replace(path, files.encode(content))
        notices.save_addresses(staging, state.plan.notify)
        os.mkdir(staging.unprepared)
        os.rename(staging.path, state.folder.path)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            raise Conflict from None
        raise
    finally:
        files.remove_tree(staging.path)


def prepare_folders(
    state: RunState, reuses: Mapping[int, NodeReuse], earlier: EarlierRuns, is_overtaken: Callable[[], bool]
) -> None:
    """Make the nodes' folders hold what is reused and no more. Raises Conflict once `is_overtaken` is true."""
    trash = files.temporary_name(f"{state.folder.work}/trash")
    try:
        for position, reuse in reuses.items():
            _prepare_out(out := state.out(position), reuse, f"{trash}/{position}", is_overtaken)
            os.makedirs(out, exist_ok=True)
            node = state.nodes[position]
            takes_over = reuse.changes_folder and node.deferred is None and not node.is_only_reused
            if takes_over and (owner := earlier.owners.get(node.planned.key)) and owner.header.format < 2:
                files.replace(superseded_marker(out), "")
    finally:
        with suppress(OSError):
            files.remove_tree(trash)


def _prepare_out(out: str, reuse: NodeReuse, trash: str, is_overtaken: Callable[[], bool]) -> None:
    starts_anew = reuse.start_empty and os.path.exists(os.path.dirname(out))
    if not (starts_anew or reuse.to_remove or reuse.to_set_aside or reuse.to_restore):
        return None
    if is_overtaken():
        raise Conflict
    if reuse.start_empty:
        return files.move(os.path.dirname(out), trash) if starts_anew else None
    for record in reuse.to_remove:
        remove_own_files(out, record)
    # What a chunk half wrote while its temporary files were being made again has just been removed.
    for name in (name for name in reuse.to_set_aside if os.path.lexists(f"{out}/{name}")):
        files.move(f"{out}/{name}", f"{spare_folder(out)}/{name}")
        remove_empty_parents(out, name)
    for name in reuse.to_restore:
        files.move(f"{spare_folder(out)}/{name}", f"{out}/{name}")
    return None


def link_latest(state: RunState) -> None:
    """Point the links in `latest/` at this run's output folders."""
    work = state.folder.work
    os.makedirs(f"{work}/latest", exist_ok=True)
    for position, node in enumerate(state.plan.nodes):
        name = os.fsdecode(files.to_bytes(node.name)).replace("/", "%2F")
        name = "%2E" + name[1:] if name.startswith(".") else name
        link, target = f"{work}/latest/{name}", f"..{state.out(position)[len(work) :]}"
        # The links are only a convenience. Some file systems have no links, and some names are too long for one.
        with suppress(OSError):
            try:
                os.symlink(target, link)
            except FileExistsError:
                if not os.path.islink(link):
                    # A copy that followed the links has left a folder here.
                    files.move(link, f"{state.folder.replaced}/latest/{name}")
                    os.symlink(target, link)
                elif os.readlink(link) != target:
                    os.symlink(target, temporary := files.temporary_name(f"{work}/latest/link"))
                    os.replace(temporary, link)

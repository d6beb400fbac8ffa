"""Reads what a user has asked `retry`, `skip` or `update` to do, and orders the user's runs by priority."""

from __future__ import annotations

import getpass
import operator
import os
import re
import reprlib
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import InputError, SubmitError
from ..store import files, lookup
from ..store.layout import RunFolder
from ..store.ledger import Action, ActionName, ActionNoted, RunPriorityChanged, has_ended
from ..store.run_state import RunState

if TYPE_CHECKING:
    from ..planning.plan import PlannedNode
    from ..store.controls import Decision, Selection

Tasks = str | Mapping[str, Iterable[int] | None]
"""`NODE` or `NODE@ITEMS`, or chunk numbers by node. None is the whole node."""


class Effect(NamedTuple):
    """What a retry, skip or update does."""

    summary: str
    tasks: dict[str, list[int]]
    """By node: the chunks that it acts on. It is empty if that had been done already."""


def noted(action: ActionName, text: str) -> ActionNoted:
    """The event that puts an action into the run's history."""
    user = str(os.getuid())
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    return ActionNoted(Action(time=time.time(), user=user, host=os.uname().nodename, action=action, text=text))


def effect_of(state: RunState, decision: Decision, *remarks: str) -> Effect:
    tasks = {state.plan.nodes[position].name: chunks for position, chunks in decision.tasks.items()}
    return Effect("\n".join([decision.text, *decision.remarks, *remarks]), tasks)


def select(state: RunState, tasks: Tasks) -> Selection:
    """Find the tasks that a user has named. The name of an `include` stands for its nodes."""
    plan = state.plan
    if isinstance(tasks, str):
        if tasks in plan.includes and tasks not in plan.positions:
            return {plan.positions[name]: None for name in plan.includes[tasks] if name in plan.positions}
        return dict([state.select(tasks)])
    try:
        named = {str(name): None if c is None else sorted({*map(operator.index, c)}) for name, c in tasks.items()}
    except (AttributeError, TypeError):
        named = {}
    if not named or [] in named.values():
        remedy = """Give "NODE", "NODE@ITEMS", or chunk numbers by node, as in {"render": [3, 7], "comp": None}."""
        raise InputError(f"{reprlib.repr(tasks)} names no tasks", remedy, place="tasks")
    for name, chunks in named.items():
        for chunk in (chunks[0], chunks[-1]) if chunks else ():
            state.locate(name, chunk)
    return {state.locate(name, None): chunks for name, chunks in named.items()}


def parse_update(typed: Mapping[str, Any]) -> dict[str, Any]:
    """Check the values of an update as a pipeline's are checked, and return them as the plan has them."""
    from ..planning.resources import plan_fields
    from ..spec.documents import Document
    from ..spec.fields import Count, Priority, ResourceRequest
    from ..spec.validation import validate

    class Update(ResourceRequest):
        retries: Count | None = None
        priority: Priority | None = None

    if not (given := {key: value for key, value in typed.items() if value is not None}):
        raise InputError("nothing is to be changed", f"Give at least one of: {', '.join(typed)}.")
    if isinstance(given.get("slots"), str):
        ends = re.fullmatch(r"[\[\s]*([0-9]{1,6})(?:\s*[-,]\s*([0-9]{1,6}))?[\s\]]*", given["slots"])
        if not ends or int(ends[1]) > int(ends[2] or ends[1]):
            remedy = "Give a number, or the least and the most, as in 2-8."
            raise InputError(f"{given['slots']!r} is not a count or a range", remedy, place="slots")
        given["slots"] = [ends[1], ends[2] or ends[1]]
    update = validate(Update, given, Document(given, ""))
    return plan_fields({key: getattr(update, key) for key in given})


def as_updated(state: RunState, decision: Decision, values: Mapping[str, Any]) -> list[PlannedNode]:
    """The nodes of an update, each once for each distinct set of resources that its tasks would ask for."""
    from dataclasses import replace

    resources = {key: value for key, value in values.items() if key not in ("retries", "priority")}
    variants = {
        id(planned): planned
        for position, chunks in decision.tasks.items()
        for planned in (map(state.nodes[position].planned_for, chunks) if chunks else [state.plan.nodes[position]])
    }
    updated = (one.with_item_resources(resources) for one in variants.values() if resources)
    return [replace(one, chunks=one.chunks and one.chunks._replace(resources=None)) for one in updated]


def _raised_folder() -> str:
    """Holds a file for each run that the user has given a priority above 0, so that a new run need not open all."""
    return f"{lookup.state_folder()}/raised"


def note_priority(state: RunState) -> None:
    with suppress(OSError):
        if state.priority > 0:
            os.makedirs(_raised_folder(), exist_ok=True)
            files.replace(f"{_raised_folder()}/{state.header.id}", state.folder.work)


def other_live_runs(state: RunState, *, only_raised: bool = False) -> Iterator[RunState]:
    """The user's other runs on the same engine that have not ended, in any work folder."""
    if not only_raised:
        folders = lookup.remembered_runs()
    else:
        paths = {run_id: f"{_raised_folder()}/{run_id}" for run_id in files.list_names(_raised_folder())}
        folders = {run_id: os.fsdecode(files.read_bytes(path) or b"") for run_id, path in paths.items()}
    for run_id, work in folders.items():
        # A folder that has gone, or is out of reach, holds no run to wait for.
        with suppress(SubmitError, OSError, ValueError):
            folder = RunFolder.of_run(work, run_id)
            if run_id != state.header.id and not has_ended(folder):
                other = RunState.load(folder, journals=False)
                is_alike = other.header.id == run_id and other.header.engine == state.header.engine
                if is_alike and not other.closed and not other.original:
                    yield other


def queue_behind_raised_runs(state: RunState) -> None:
    """Put a new run behind those of the user's live runs that have been given a higher priority."""
    if top := max((other.priority for other in other_live_runs(state, only_raised=True)), default=0):
        state.commit_regardless(RunPriorityChanged(0, max(0, top)))

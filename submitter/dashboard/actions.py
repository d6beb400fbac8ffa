"""The routes that act on a run. Each can first say what it would do, and then do just that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from flask import Blueprint, request

from ..api.controls import Effect
from ..api.launch import plan_again, start_again
from ..api.run import Run
from ..errors import InputError, storage_errors
from ..names import some_of, suggest
from ..planning.plan import digest
from ..planning.selection import name_tasks
from ..ranges import format_ranges, parse_spans
from ..store.layout import RunFolder
from ..store.lookup import edit_warning
from ..store.resuming import check_resumable
from ..store.run_state import RunState
from ..store.status import Status
from ..views.state_styles import TASK_STATES
from .run_cache import RunCache

Selection = dict[str, list[int] | None]
"""Chunk numbers by node. None is the whole node."""
CONTROLS = ("retry", "skip", "update")
SETTINGS = ("memory", "time", "slots", "queue", "retries", "priority")
MAX_NODES_LISTED = 12


class Preview(NamedTuple):
    summary: str
    tasks: Mapping[str, Sequence[int]]
    """What the action would run, end or change."""
    warnings: Sequence[str] = ()
    basis: Any = None
    """The facts that the user's consent rests on. If they change, the user is asked again."""


def _tasks(count: int, kind: str = "") -> str:
    return " ".join(filter(None, [f"{count:,}" if count else "no", kind, "task" if count == 1 else "tasks"]))


def _count(tasks: Mapping[str, Sequence[int]]) -> int:
    return sum(map(len, tasks.values()))


def _in_states(status: Status, *states: str) -> dict[str, list[int]]:
    nodes = (node for node in status.nodes.values() if any(state in node.counts for state in states))
    return {node.name: [chunk for chunk, state in enumerate(node.states) if state in states] for node in nodes}


def _as_ranges(tasks: Mapping[str, Sequence[int] | None]) -> dict[str, str | None]:
    return {name: None if chunks is None else format_ranges(chunks) for name, chunks in tasks.items()}


def _name_tasks(state: RunState, tasks: Mapping[str, Sequence[int]]) -> list[str]:
    """A line for each of the first nodes, such as `render@1010-1012`."""
    lines = []
    for name, chunks in list(tasks.items())[:MAX_NODES_LISTED]:
        node = state.nodes[state.plan.positions[name]]
        # A redo can find chunks that this run never came to know.
        if len(chunks) == node.total or max(chunks) >= node.total:
            lines.append(f"{name} ({_tasks(len(chunks))})" if chunks[1:] else name)
        else:
            lines.append(name_tasks(name, node.chunks, chunks))
    return lines + [f"and {len(tasks) - len(lines):,} more nodes"] * (len(tasks) > len(lines))


class Action:
    """One request to act. It opens the run anew, so that viewers do not wait for it."""

    def __init__(self, folder: RunFolder, name: str, arguments: Mapping[str, Any]) -> None:
        self.name, self._arguments = name, arguments
        with storage_errors():
            self._state = RunState.load(folder, journals=False)
        self.run = Run(self._state)
        self.warnings: list[str] = []
        self.settings = {key: text for key in SETTINGS if (text := self._text(key))} if name == "update" else {}
        self.selection = None if name in ("pause", "resume", "cancel") else self._select()
        if self.selection is None and name in ("retry", "skip", "redo"):
            raise InputError("no task is named", 'Give `node`, or `tasks` such as {"render": "0-3,7"}.')

    def _text(self, key: str) -> str:
        if isinstance(value := self._arguments.get(key), list | dict | bool):
            raise InputError("this must be text or a number", place=key)
        return "" if value is None else str(value).strip()

    def _select(self) -> Selection | None:
        """Read `tasks`, or `node` and `chunk`, and keep those in the given `state`."""
        tasks, state = self._arguments.get("tasks"), self._text("state")
        tasks = self._arguments.get("node") if tasks is None else tasks
        if isinstance(tasks, str):
            name, chunks = self.run.select(tasks)
            tasks = {name: chunks or self._text("chunk") or None}
        elif self._text("chunk"):
            raise InputError("this needs a node", "Give `node` too, or name the chunk in `tasks`.", place="chunk")
        if tasks is not None and not (isinstance(tasks, dict) and tasks):
            raise InputError(
                "this names no tasks", 'Write it like "render@1010" or {"render": "0-3,7"}.', place="tasks"
            )
        selection = tasks and {name: self._chunks(name, chunks) for name, chunks in tasks.items()}
        if not state:
            return selection
        if state not in TASK_STATES:
            raise InputError(f"{state!r} is not a state of a task", suggest(state, TASK_STATES), place="state")
        found: Selection = {}
        for name, chunks in _in_states(self.run.status(), state).items():
            if selection is None or name in selection:
                chosen = selection[name] if selection else None
                found |= {name: kept} if (kept := sorted(set(chunks).intersection(chosen or chunks))) else {}
        if not found:
            raise InputError(f"none of these tasks is {state} now")
        return found

    def _chunks(self, node: str, chunks: Any) -> list[int] | None:
        self._state.locate(node, None)
        if chunks is None:
            return None
        try:
            spans = parse_spans(",".join(map(str, chunks)) if isinstance(chunks, list) else str(chunks))
        except ValueError:
            spans = []
        if not spans:
            raise InputError(f"the chunks of {node!r} are no list of numbers", "Write them like 0-3,7.", place="tasks")
        self._state.locate(node, max(span[-1] for span in spans))  # before a huge range is spelt out
        return sorted(set().union(*spans))

    def _control(self, *, dry_run: bool) -> Effect:
        control: Callable[..., Effect] = getattr(self.run, self.name)
        return control(self.selection, dry_run=dry_run, warn=self.warnings.append, **self.settings)

    def _preview_control(self) -> Preview:
        effect, status = self._control(dry_run=True), self.run.status()
        warnings, self.warnings = self.warnings, []
        if self.name == "update":
            return Preview(effect.summary, effect.tasks, warnings)
        # If someone else has retried a task meanwhile, its new attempt must not be ended unseen.
        attempts = [
            (name, chunk, status.nodes[name].task(chunk).attempts)
            for name, chunks in effect.tasks.items()
            for chunk in chunks
            if self.name == "retry" or status.nodes[name].states[chunk] == "failed"
        ]
        return Preview(effect.summary, effect.tasks, warnings + self._edits() * (self.name == "retry"), attempts)

    def _edits(self) -> list[str]:
        return [*filter(None, [edit_warning(self._state.folder, self._state.header)])]

    def _preview_stop(self) -> Preview:
        if (status := self.run.status()).is_final:
            raise InputError(f"run {status.run} has already ended: {status.state}")
        running, left = _in_states(status, "running"), _count(_in_states(status, "queued", "waiting", "paused"))
        busy = _tasks(_count(running), "running")
        if self.name == "pause":
            return Preview(f"Holds back {_tasks(left)}, and ends none." + f" {busy} can finish." * bool(running), {})
        summary = f"Ends {busy}" + f", and drops {left:,} that had yet to start" * bool(left)
        return Preview(f"{summary}. Finished tasks are kept, and the run can be resumed.", running)

    def _preview_resume(self) -> Preview:
        state, status = self._state, self.run.status()
        if status.state == "succeeded":
            raise InputError(f"run {status.run} has succeeded, so there is nothing to resume")
        with storage_errors():
            check_resumable(state, is_live=status.is_live)
        if status.state == "paused":
            summary = f"Releases {_tasks(status.counts['paused'], 'paused')}. Nothing is run again."
            return Preview(summary, {}, self._edits(), ["paused", self._edits()])
        tasks = {
            name: left
            for name, chunks in _in_states(status, "failed", "cancelled", "blocked", "waiting", "paused").items()
            if (left := [c for c in chunks if c not in state.nodes[state.plan.positions[name]].left_out])
        }
        again = sum(status.nodes[name].task(chunk).attempts > 0 for name, chunks in tasks.items() for chunk in chunks)
        unknown = [node.name for node in status.nodes.values() if node.total is None]
        summary = f"Runs {_tasks(again)} again, and {_count(tasks) - again:,} for the first time."
        summary += f" The tasks of {some_of(unknown)} come on top." * bool(unknown)
        return Preview(f"{summary} Finished tasks are kept.", tasks, self._edits(), [tasks, self._edits()])

    def _preview_redo(self) -> Preview:
        again = plan_again(self._state.folder, self.selection or {})
        chosen, others = _count(again.chosen), _count(again.unrelated)
        summary = f"Starts a new run, which redoes {_tasks(chosen)}"
        summary += f" and {_tasks(_count(again.dependents), 'dependent')}" * bool(again.dependents)
        summary += f". It also runs what it finds to do in {some_of(again.undecided)}" * bool(again.undecided)
        warnings = [
            f"It also runs {_tasks(others, 'unrelated')} that failed, did not finish or lost files: "
            f"{'; '.join(_name_tasks(self._state, again.unrelated))}."
        ] * bool(others) + self._edits()
        parts = (again.chosen, again.dependents, again.unrelated)
        tasks = {
            n: chunks for n in self.run.node_names if (chunks := sorted(c for part in parts for c in part.get(n, ())))
        }
        return Preview(f"{summary}. The rest is reused.", tasks, warnings, [tasks, warnings])

    def describe(self) -> dict[str, Any]:
        """Answer a dry run. Sending the answer's `request` does what it describes, or else nothing."""
        others = {"resume": self._preview_resume, "redo": self._preview_redo}
        preview = self._preview_control() if self.name in CONTROLS else others.get(self.name, self._preview_stop)()
        # A retry of a whole node would otherwise also take the tasks that start or fail while the user reads.
        tasks = preview.tasks if self.name == "retry" and preview.tasks else self.selection
        return {
            "summary": preview.summary,
            "warnings": preview.warnings,
            "tasks": _as_ranges(preview.tasks),
            # A control's summary names its tasks itself.
            "names": [] if self.name in CONTROLS else _name_tasks(self._state, preview.tasks),
            "request": {"tasks": tasks and _as_ranges(tasks), **self.settings, "expect": digest(preview.basis)},
        }

    def perform(self) -> dict[str, Any]:
        """Act, and summarise the run that carries the work on."""
        run, done = self.run, {}
        if self.name in CONTROLS:
            effect = self._control(dry_run=False)
            done = {"summary": effect.summary, "tasks": _as_ranges(effect.tasks)}
        elif self.name == "redo":
            run = start_again(self._state.folder, self.selection or {}, self.warnings.append)
        elif self.name == "resume":
            run.resume(warn=self.warnings.append)
        else:
            getattr(run, self.name)()
        return {**run.status().summary(), **done, "warnings": self.warnings}


def action_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("actions", __name__, url_prefix="/api/runs")

    @routes.post("/<run_id>/<any(pause, resume, cancel, redo, retry, skip, update):action>")
    def act(run_id: str, action: str) -> tuple[dict[str, Any], int]:
        body = request.get_json(force=True, silent=True) if request.get_data() else {}
        if not isinstance(body, dict):
            raise InputError("the request's body is not a JSON object")
        arguments = {**request.args, **body}
        known = ("token", "dry_run", "expect", "tasks", "node", "chunk", "state", *SETTINGS)
        # A misspelt `dry_run` or `tasks` would do more than was meant. The older actions allow any query.
        for key in (arguments if action in CONTROLS else body).keys() - set(known):
            raise InputError(f"unknown argument {key!r}", suggest(key, known))
        with cache.acting_on(run_id) as folder:
            asked = Action(folder, action, arguments)
            if arguments.get("dry_run") not in (None, False, "", "0", "false"):
                return asked.describe(), 200
            if "expect" in arguments and (now := asked.describe())["request"]["expect"] != arguments["expect"]:
                return {"error": "The run has changed meanwhile, so nothing was done.", "preview": now}, 409
            return asked.perform(), 200

    return routes

"""Groups a run's failed tasks by cause: the same reason, exit code and last error line, once what varies is masked."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..planning.chunks import field_text
from ..planning.plan import digest
from ..planning.selection import name_tasks
from ..ranges import format_ranges
from ..store import files
from ..store.journal import Attempt, Reason
from ..store.run_state import RunState
from ..store.status import NodeStatus, Status, TaskStatus
from .explain import describe_failure, remedy_for
from .images import is_within
from .log_file import log_tail
from .terminal_text import ESCAPE

PAGE_READING_S, REPORT_READING_S = 0.2, 20.0
"""How long logs are read for one view of a page, and for a report. A page's next refresh reads on."""
MIN_LOGS_READ = 200
SEARCHED_BYTES, SEARCHED_LINES, MAX_LINE_LENGTH = 4096, 20, 300
LINES_SHOWN = 8
LOG_DELAY_S = 60  # On NFS, a log can show this much later than its attempt's end.

_SUFFICIENT_REASONS: tuple[Reason, ...] = ("timeout", "out_of_memory", "lost")
"""Such a task was stopped wherever it had got to, so neither its log nor its exit code says more."""
_ERROR = re.compile(
    r"error|exception|fatal|fail|abort|panic|denied|refused|cannot|can't|could not|couldn't|unable to|not found|"
    r"no such|no space|invalid|segmentation fault|core dumped|killed|timed out"
)
_NO_CAUSE = re.compile(
    r"^(?:g?make(?:\[\d+\])?: \*\*\*|srun: error: .*(?:exited with|terminat))|"
    r"\b(?:0|no) (?:errors?|fail)|errors?[:=] ?0\b"
)
"""Lines that look like errors, but only pass an exit code on or count none."""
_WORD = re.compile(r"\w+")
_TOKEN = re.compile(r"[\w./~+@%*-]+")
_VARIES = re.compile(r"[\d/*]|\w\.[a-z]{1,5}\.?$")  # a number, an id, a path or a file's name
_MASKS = re.compile(r"\*(?:[\s,:]*\*)+")


class Cause(NamedTuple):
    reason: Reason | None
    exit_code: int | None
    pattern: str | None
    """The masked error line. None while the log has not been read."""


def error_line(text: str, *, or_last: bool = True) -> str:
    """Find the last line near the end of some output that looks like an error, or else its last line."""
    shown = (line.rstrip().rpartition("\r")[2].strip() for line in text.rstrip().split("\n")[-SEARCHED_LINES:])
    lines = [line[:MAX_LINE_LENGTH] for line in shown if line]
    for line in reversed(lines):
        if _ERROR.search(lower := line.lower()) and not _NO_CAUSE.search(lower):
            return line
    telling = (line for line in reversed(lines) if not _NO_CAUSE.search(line.lower()))
    return next(telling, lines[-1]) if lines and or_last else ""


def masked(line: str, own_values: Collection[str] = (), item_words: Collection[str] = ()) -> str:
    """Put `*` for numbers, paths, a task's own values, and the words in its node's items."""
    for value in own_values:
        if value in line:
            line = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", "*", line)
    line = _TOKEN.sub(lambda token: "*" if _VARIES.search(token[0]) else token[0], line)
    if item_words:
        line = _WORD.sub(lambda word: "*" if word[0] in item_words else word[0], line)
    return " ".join(_MASKS.sub("*", line).split())


def _logged_error(path: str, attempt: Attempt) -> str:
    try:
        data = files.read_bytes(path, -SEARCHED_BYTES) or b""
    except OSError:
        return ""
    # What a task printed last before a signal ended it is seldom the cause.
    return error_line(ESCAPE.sub(b"", data).decode(errors="replace"), or_last=attempt.reason == "exit")


def _is_told_by_log(attempt: Attempt) -> bool:
    return attempt.reason in ("exit", "signal") and not (attempt.detail or "").startswith("it raised ")


class _CauseFinder:
    """Works out the causes of one run's failed attempts, and remembers them, so that each log is read once."""

    def __init__(self, work: str) -> None:
        self._work = work
        self.known: dict[tuple[int, int, int, Reason | None], Cause] = {}
        """By node, chunk, attempt and reason, which a later verdict can change."""
        self._item_words: dict[int, set[str]] = {}
        self._is_ours: dict[str, bool] = {}

    def may_read(self, log: str) -> bool:
        """Whether a log is in the work folder. A task can leave a link to anywhere in its place."""
        if (folder := os.path.dirname(log)) not in self._is_ours:
            self._is_ours[folder] = is_within(Path(folder), self._work)
        return is_within(Path(log), self._work) if os.path.islink(log) else self._is_ours[folder]

    def line_of(self, state: RunState, position: int, chunk: int, attempt: Attempt) -> str:
        log = state.log_path(position, chunk, attempt.number)
        return _logged_error(log, attempt) if _is_told_by_log(attempt) and self.may_read(log) else ""

    def find(self, state: RunState, position: int, chunk: int, attempt: Attempt) -> Cause:
        line, chunks = self.line_of(state, position, chunk, attempt), state.nodes[position].chunks
        if position not in self._item_words:
            # The words of all items, so that an item called `a` does not set its own "not a file" apart.
            words = set(_WORD.findall(" ".join((chunks and chunks.items) or ())))
            self._item_words[position] = {word for word in words if not _VARIES.search(word)}
        values = [attempt.host or "", *map(field_text, chunks.fields_of(chunk).values() if chunks else ())]
        own = [value for value in values if len(value) > 2 and (" " in value or not _VARIES.search(value))]
        text = f"{(attempt.detail or '').partition(chr(10))[0]} {line}"
        cause = Cause(attempt.reason, attempt.exit_code, masked(text, own, self._item_words[position]))
        if line or not _is_told_by_log(attempt) or state.closed or time.time() - (attempt.ended or 0) > LOG_DELAY_S:
            self.known[position, chunk, attempt.number, attempt.reason] = cause
        return cause


_finders: WeakKeyDictionary[RunState, _CauseFinder] = WeakKeyDictionary()


class FailureGroup:
    """The failed tasks that have one cause. The first of them serves as the example."""

    def __init__(self, status: Status, cause: Cause, chunks: dict[str, list[int]]) -> None:
        self._status, self._state, self.cause = status, status.run_state, cause
        self.chunks = chunks
        """By node."""
        self.count = sum(map(len, chunks.values()))

    @property
    def id(self) -> str:
        return digest(self.cause)

    def tasks(self, skip: int = 0, limit: int | None = None) -> list[TaskStatus]:
        found: list[TaskStatus] = []
        for name, chunks in self.chunks.items():
            found += map(self._status.nodes[name].task, chunks[skip:][: None if limit is None else limit - len(found)])
            skip = max(0, skip - len(chunks))
        return found

    @cached_property
    def example(self) -> TaskStatus:
        return self.tasks(limit=1)[0]

    @property
    def summary(self) -> str:
        """What happened to the example, as the first line of `submit explain` has it."""
        task = self.example
        return describe_failure(task.reason, task.exit_code, task.detail).partition("\n")[0]

    @property
    def remedy(self) -> str:
        return remedy_for(self.cause.reason, self._status.plan)

    @property
    def error_line(self) -> str:
        task, position = self.example, self._status.plan.positions[self.example.node]
        attempt = self._status.nodes[task.node].latest_attempts[task.chunk]
        is_read = self.cause.pattern is not None
        return _finders[self._state].line_of(self._state, position, task.chunk, attempt) if is_read else ""

    @property
    def log_end(self) -> str:
        """The end of the example's log, and what the scheduler printed about it."""
        task = self.example
        log = self._state.log_path(self._status.plan.positions[task.node], task.chunk, task.attempts)
        own = log_tail(log, LINES_SHOWN) if _finders[self._state].may_read(log) else ""
        return "\n".join(filter(None, [own, (task.detail or "").partition("\n")[2]]))

    @property
    def names(self) -> list[str]:
        """For each node, its tasks in brief, such as `render@1001-1010,1015`."""
        nodes, positions = self._state.nodes, self._status.plan.positions
        return [name_tasks(name, nodes[positions[name]].chunks, chunks) for name, chunks in self.chunks.items()]

    @property
    def ranges(self) -> dict[str, str]:
        return {name: format_ranges(chunks) for name, chunks in self.chunks.items()}

    @property
    def hosts(self) -> list[tuple[str, int]]:
        """Each host with its number of these failures, the most first."""
        hosts: Counter[str | None] = Counter()
        for name, chunks in self.chunks.items():
            attempts = self._status.nodes[name].latest_attempts
            hosts.update(attempts[chunk].host for chunk in chunks)
        return [(host, count) for host, count in hosts.most_common() if host]


def _failed_attempts(node: NodeStatus) -> Iterator[tuple[int, Attempt]]:
    for chunk, state in enumerate(node.states if node.counts["failed"] else ()):
        if state == "failed":
            yield chunk, node.latest_attempts[chunk]


def failure_groups(status: Status, reading_s: float | None = None) -> list[FailureGroup]:
    """Group the failed tasks, the largest group first.

    Those whose logs there was no time to read are grouped by reason and exit code alone, and come last.
    """
    state = status.run_state
    finder = _finders.setdefault(state, _CauseFinder(status.work))
    found: dict[Cause, dict[str, list[int]]] = {}
    read, left_s = 0, PAGE_READING_S if reading_s is None else reading_s
    for position, node in enumerate(status.nodes.values()):
        of_node: dict[Any, list[int]] = {}
        for chunk, attempt in _failed_attempts(node):
            cause: tuple[Any, ...] | None = finder.known.get((position, chunk, attempt.number, attempt.reason))
            if attempt.reason in _SUFFICIENT_REASONS:
                cause = (attempt.reason, None, "")
            elif cause is None and (read < MIN_LOGS_READ or left_s > 0):
                began, cause = time.monotonic(), finder.find(state, position, chunk, attempt)
                read, left_s = read + 1, left_s - (time.monotonic() - began)
            of_node.setdefault(cause or (attempt.reason, attempt.exit_code, None), []).append(chunk)
        for key, chunks in of_node.items():
            found.setdefault(Cause(*key), {})[node.name] = chunks
    groups = [FailureGroup(status, cause, chunks) for cause, chunks in found.items()]
    return sorted(groups, key=lambda group: (group.cause.pattern is None, -group.count))


class RunFailure(NamedTuple):
    """Something that failed and is no task: making a node's chunks, publishing, or the `finally` command."""

    title: str
    text: str
    log_end: str = ""
    node: str | None = None


def run_failures(status: Status) -> list[RunFailure]:
    state = status.run_state
    found = [
        RunFailure(f"{node.name} could not be divided into tasks", node.error, node=node.name)
        for node in status.nodes.values()
        if node.error
    ]
    if state.publish_error:
        cause = state.publish_error.removeprefix("Publishing failed. ").removesuffix(".")
        found.append(
            RunFailure("Publishing failed", f"{cause}.\nFix that and submit again. Finished tasks are reused.")
        )
    if code := state.final_exit_code:
        log = state.folder.finally_log
        ending = f"It exited with code {code}" if code > 0 else f"It was ended by signal {-code}"
        tail = log_tail(log) if is_within(Path(log), status.work) else ""
        found.append(RunFailure("The `finally` command failed", f"{ending}. Its log is {log}", tail))
    return found


def other_notes(status: Status) -> list[str]:
    """The run's notes, without those that `run_failures` has in full."""
    told = [text for text in (status.run_state.publish_error, status.run_state.folder.finally_log) if text]
    return [note for note in status.notes if not any(text in note for text in told)]


def failures_json(status: Status) -> list[dict[str, Any]]:
    """The groups, as `submit report --json` has them."""
    return [
        {
            "reason": group.cause.reason,
            "exit_code": group.cause.exit_code,
            "pattern": group.cause.pattern,
            "count": group.count,
            "chunks": group.ranges,
            "tasks": group.names,
            "hosts": dict(group.hosts),
            "example": group.example.name,
            "summary": group.summary,
            "error_line": group.error_line,
        }
        for group in failure_groups(status, REPORT_READING_S)
    ]


_OUTCOMES: dict[Reason | None, str] = {
    "timeout": "out of time",
    "cannot_start": "could not start",
    "parked": "set aside by the scheduler",
    "refused": "refused by the scheduler",
    "bundle_ended": "its bundle ended",
}


def outcome(one: TaskStatus | Attempt) -> str:
    """Say in a few words how an attempt ended. For a task, only what its state does not say already."""
    if one.reason is None:
        return "" if isinstance(one, TaskStatus) else "succeeded" if one.ended else "started"
    if (
        isinstance(one, TaskStatus)
        and one.state in ("cancelled", "skipped")
        and one.reason in (one.state, "interrupted")
    ):
        return ""
    if one.reason == "exit":
        return f"exit code {one.exit_code}"
    if one.reason == "signal" and (one.exit_code or 0) > 128:
        return f"signal {(one.exit_code or 0) - 128}"
    return _OUTCOMES.get(one.reason, one.reason.replace("_", " "))

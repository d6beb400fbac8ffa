"""Knows which notices a run owes, and starts the process that sends them: `cluster.notices`.

`notify.json` has the addresses, for the run's owner alone. `notices/` has a folder for each event, with a file for each
channel that a sender has claimed, and one for each error.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ..planning.notify import Channel, NoticeEvent, Notify
from . import files
from .layout import RunFolder
from .readiness import Readiness, Task
from .retries import has_failed_for_good
from .run_state import RunState

if TYPE_CHECKING:
    from subprocess import Popen

MAX_WAIT_S = 30.0
"""How long a job that is about to end waits for its senders, which would be killed with it."""


class Notice(NamedTuple):
    event: NoticeEvent
    channel: Channel
    folder: str

    @property
    def claim(self) -> str:
        return f"{self.folder}/{self.channel}"

    @property
    def error(self) -> str:
        return f"{self.claim}.error"


def _addresses_file(folder: RunFolder) -> str:
    return f"{folder.path}/notify.json"


def save_addresses(folder: RunFolder, notify: Notify) -> None:
    if notify.addresses:
        files.replace(_addresses_file(folder), files.encode(notify.addresses), mode=0o600)


def with_addresses(folder: RunFolder, notify: Notify) -> Notify:
    """Add a stored run's addresses to its settings. Someone else's run has none."""
    with suppress(OSError, ValueError):
        return replace(notify, addresses=files.read_json(_addresses_file(folder)) or {})
    return notify


def failed_tasks(state: RunState) -> list[Task]:
    """The tasks that have no retry left, and that the run cannot go on without."""
    if not any(has_failed_for_good(node, chunk) for node in state.nodes for chunk in node.running_or_failed):
        return []
    return [
        (position, chunk)
        for position, failures in enumerate(Readiness(state).failures)
        for chunk in sorted(failures.failed)
        if (attempt := state.nodes[position].latest(chunk)) and attempt.reason != "cancelled"
    ]


def _has_failed(state: RunState) -> bool:
    return state.closed == "failed" or any(node.error for node in state.nodes) or bool(failed_tasks(state))


def _notices(state: RunState, event: NoticeEvent) -> list[Notice]:
    """An event's notices. A run that is taken up again ends again, but has only one first failure."""
    if event not in state.plan.notify.events or (event == "end" and not state.closed):
        return []
    folder = f"{state.folder.notices}/{event}" + (f".{state.closed_at}" if event == "end" else "")
    return [Notice(event, channel, folder) for channel in state.plan.notify.channels]


def due(state: RunState) -> list[Notice]:
    """The notices that nobody has claimed yet."""
    if not state.plan.notify.events or state.original:
        return []
    failure, end = ([n for n in _notices(state, event) if not os.path.exists(n.claim)] for event in ("failure", "end"))
    return [*(failure if failure and _has_failed(state) else ()), *end]


def error_notes(state: RunState) -> list[str]:
    notes = []
    for notice in (*_notices(state, "failure"), *_notices(state, "end")):
        if error := files.last_lines(notice.error, 5):
            notes.append(f"The {notice.channel} notice of the run's {notice.event} may not have arrived: {error}")
    return notes


_SENDERS: list[tuple[Popen[bytes], list[Notice]]] = []


def send_due(state: RunState, *, on_worker: bool = False) -> bool:
    """Start a process that sends the notices which are due, and return whether there were any. It never raises."""
    _SENDERS[:] = [entry for entry in _SENDERS if entry[0].poll() is None]
    with suppress(OSError):
        if notices := [notice for notice in due(state) if not any(notice in taken for _, taken in _SENDERS)]:
            from subprocess import DEVNULL, Popen

            command = [*state.plan.command_for("submitter.cluster.notices"), state.folder.path]
            command += ["worker"] * on_worker
            process = Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
            _SENDERS.append((process, notices))
            return True
    return False


def sender_pids() -> list[int]:
    return [process.pid for process, _ in _SENDERS]


def wait_for_senders(seconds: float = MAX_WAIT_S) -> None:
    deadline = time.monotonic() + seconds
    while any(process.poll() is None for process, _ in _SENDERS) and time.monotonic() < deadline:
        time.sleep(0.02)


class FailureWatch:
    """Sends the notice of the first failure from a loop that runs tasks. `check` is cheap enough for every step."""

    def __init__(self, state: RunState) -> None:
        self._state, self._is_watching, self._next_check = state, "failure" in state.plan.notify.events, 0.0

    def check(self) -> None:
        if self._is_watching and (began := time.monotonic()) >= self._next_check:
            self._is_watching = not send_due(self._state, on_worker=True)
            self._next_check = began + max(1.0, 100 * (time.monotonic() - began))

"""Lists and searches the runs of one or many work folders, for `submit runs` and the dashboard."""

from __future__ import annotations

import heapq
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from typing import Any, get_args

from ..errors import InputError, StorageError, SubmitError
from ..names import suggest
from ..spec.units import parse_time
from ..store import lookup
from ..store.layout import RunFolder
from ..store.ledger import FinalState
from ..store.lookup import Header
from ..store.status import SummaryJson
from .run import open_folder

logger = logging.getLogger(__name__)

RUN_STATES = ("running", "queued", "paused", "stalled", "cancelling", *get_args(FinalState))
OnError = Callable[[RunFolder | str, OSError | SubmitError], None]
"""Is told of a run, or a work folder, that is passed over."""


def _log_error(place: RunFolder | str, error: OSError | SubmitError) -> None:
    logger.info("passing over %s: %s", place if isinstance(place, str) else place.path, error)


@dataclass(frozen=True)
class WorkFolders:
    """The work folders that were named and, with `everywhere`, all others in which this user has runs."""

    named: Sequence[str]
    everywhere: bool = False

    @property
    def is_single(self) -> bool:
        return len(self.named) == 1 and not self.everywhere

    def paths(self) -> list[str]:
        """The folders, each once however many paths lead to it. They are looked up anew each time."""
        return self._distinct(self._remembered())

    def _remembered(self) -> Mapping[str, str]:
        return lookup.remembered_runs() if self.everywhere else {}

    def _distinct(self, remembered: Mapping[str, str]) -> list[str]:
        here = [lookup.work_folder(None)] * self.everywhere
        found: dict[str, str] = {}
        for path in dict.fromkeys([*self.named, *sorted(remembered.values()), *here]):
            found.setdefault(os.path.realpath(path), path)
        return list(found.values())

    def newest_first(self, on_error: OnError = _log_error) -> Iterator[tuple[RunFolder, Header]]:
        """Merge the folders' runs by their time of creation. A header is read only when its turn is near."""
        remembered = self._remembered()

        def runs_in(work: str) -> Iterator[tuple[RunFolder, Header]]:
            try:
                numbers = lookup.run_numbers(work)
            except OSError as error:
                return on_error(work, error)
            for folder in (RunFolder.numbered(work, number) for number in numbers):
                try:
                    header = lookup.read_header(folder)
                    # Colleagues may share a work folder. Some file servers give all files to one owner.
                    if work in self.named or header.id in remembered or os.stat(folder.header).st_uid == os.getuid():
                        yield folder, header
                except (OSError, SubmitError) as error:
                    on_error(folder, error)

        return heapq.merge(*map(runs_in, self._distinct(remembered)), key=lambda run: -run[1].created)


@dataclass(frozen=True)
class Search:
    """What a run must match. The header's part is tested first, because a status costs far more to read."""

    label: str = ""
    states: Sequence[str] = ()
    params: Sequence[str] = ()
    since: float = -math.inf
    until: float = math.inf
    typed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The conditions that were given, as they were typed."""

    @classmethod
    def parse(cls, typed: Mapping[str, Sequence[str]], prefix: str = "") -> Search:
        """Read the values of `label`, `state`, `param`, `since` and `until`. Errors put `prefix` before these names."""
        names = ("label", "state", "param", "since", "until")
        given = {name: texts for name in names if (texts := [t.strip() for t in typed.get(name, ()) if t.strip()])}
        states = [state.strip().lower() for text in given.get("state", ()) for state in text.split(",")]
        for state in (state for state in states if state not in RUN_STATES):
            raise InputError(f"{state!r} is not a state of a run", suggest(state, RUN_STATES), place=f"{prefix}state")
        since = _period(given["since"][-1], f"{prefix}since")[0] if "since" in given else -math.inf
        until = _period(given["until"][-1], f"{prefix}until")[1] if "until" in given else math.inf
        if since > until:
            raise InputError(f"it is later than {prefix}until", "Swap the two.", place=f"{prefix}since")
        return cls(given.get("label", [""])[-1].casefold(), states, given.get("param", ()), since, until, given)

    @property
    def needs_status(self) -> bool:
        return bool(self.states or self.params)

    def fits_header(self, header: Header) -> bool:
        has_label = self.label == header.id or any(self.label in t.casefold() for t in (header.label, header.name))
        return has_label and self.since <= header.created < self.until

    def fits(self, run: SummaryJson) -> bool:
        is_in_state = not self.states or run["shown_state"] in self.states
        return is_in_state and all(_has(run["params"], entry) for entry in self.params)


def find_runs(folders: WorkFolders, search: Search, pipeline: str | None, on_error: OnError) -> Iterator[SummaryJson]:
    """Summarise each run that matches, newest first. A `pipeline` that is a file must have made it."""
    file = os.path.realpath(pipeline) if pipeline and not os.path.isdir(pipeline) else None
    for folder, header in folders.newest_first(on_error):
        if search.fits_header(header) and (not file or lookup.is_of_file(folder, header, file)):
            try:
                summary = open_folder(folder).status().summary()
            except (StorageError, InputError) as error:
                on_error(folder, error)
                continue
            if search.fits(summary):
                yield summary


def _has(params: Mapping[str, Any], entry: str) -> bool:
    """Test `NAME=VALUE`, or that there is a parameter `NAME`. Numbers are compared as such, so 1e-3 finds 0.001."""
    name, has_value, text = map(str.strip, entry.partition("="))
    if name not in params or not has_value:
        return name in params
    return bool(params[name] == text or _parsed(params[name]) == _parsed(text))


def _parsed(value: Any) -> tuple[bool, Any]:
    """The value as JSON reads it, marked so that `true` differs from 1."""
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(value)
    return isinstance(value, bool), value


def _period(text: str, place: str) -> tuple[float, float]:
    """The start and end of what a date, a date with a time, or an age such as `2d` stands for."""
    with suppress(ValueError, OverflowError):
        start = datetime.combine(date.fromisoformat(text), datetime.min.time())
        return start.timestamp(), (start + timedelta(days=1)).timestamp()
    with suppress(ValueError, OverflowError):
        return (moment := datetime.fromisoformat(text).timestamp()), moment
    if ":" not in text:  # as an age, a time of day would be misread
        with suppress(ValueError):
            return (moment := time.time() - parse_time(text)), moment
    remedy = "Write it like 2026-03-31, 2026-03-31T14:00, or 2d for two days ago."
    raise InputError(f"{text!r} is neither a date nor an age", remedy, place=place)

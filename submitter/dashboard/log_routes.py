"""A task's page, and the routes that serve its log. The run's lock is held only to find the log, never to read it."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from flask import Blueprint, Response, request, send_file
from werkzeug.utils import secure_filename

from ..errors import InputError, SubmitError
from ..store.readiness import UNFINISHED_STATES
from ..store.status import TaskStatus
from ..views.images import is_within
from ..views.log_file import LogFile, Row, open_log
from ..views.terminal_text import PLAIN
from .log_lines import line_index
from .log_search import MAX_TEXT_CHARACTERS, find_error, search, text_finder
from .requests import html_page, query_number, query_task
from .run_cache import CachedRun, RunCache

MAX_LOG_BYTES = 256 << 10
MAX_SCAN_S = 0.25


class TaskLog(NamedTuple):
    task: TaskStatus
    attempt: int
    """0 if the task has not started."""
    role: str
    roles: list[str]
    path: Path | None
    """None if there is no file that may be served."""

    def facts(self, log: LogFile) -> dict[str, Any]:
        may_grow = self.task.state in UNFINISHED_STATES if not self.attempt else self.task.state == "running"
        attempts = {"attempt": self.attempt, "attempts": self.task.attempts}
        return {"size": log.size, "may_grow": may_grow and self.attempt >= self.task.attempts, **attempts}


def _query_log(cached: CachedRun) -> TaskLog:
    """Find the log that `node`, `chunk`, `attempt` and `role` name."""
    (node, chunk), role = query_task(cached), request.args.get("role", "")
    task, asked = node.task(chunk), query_number("attempt")
    attempt = task.attempts if asked is None else asked
    where = node.name, chunk, asked if asked is not None else attempt or None
    paths = {"": cached.run.log_path(*where), **cached.run.role_logs(*where)}
    if role not in paths:
        roles = ", ".join(list(paths)[1:13])
        raise InputError(f"{node.name!r} has no role {role!r}", f"It has {roles}." if roles else "Leave `role` out.")
    is_served = attempt and paths[role].is_file() and is_within(paths[role], cached.status.work)
    # Resolved, so that the chunks of a batch share the line count of their one log.
    return TaskLog(task, attempt, role, list(paths)[1:], paths[role].resolve() if is_served else None)


def _row_json(row: Row) -> dict[str, Any]:
    spans = [{"text": span.text, **(span.look._asdict() if span.look != PLAIN else {})} for span in row.spans]
    return {**row._asdict(), "spans": spans}


def _one_of(*names: str) -> tuple[str, int] | tuple[None, None]:
    """Return the name and value of the one number among these that the request has, if any."""
    given = [(name, number) for name in names if (number := query_number(name)) is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(names)} cannot be used together", "Give one of them.")
    return given[0] if given else (None, None)


def log_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("logs", __name__)

    @contextmanager
    def requested_log(run_id: str) -> Iterator[tuple[TaskLog, LogFile]]:
        with cache.open(run_id) as cached:
            found = _query_log(cached)
        try:
            with open_log(found.path) as log:
                yield found, log
        except OSError as error:
            raise SubmitError(f"The log {found.path} cannot be read: {error.strerror}.") from None

    @routes.get("/runs/<run_id>/task")
    def task(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            log = _query_log(cached)
            node, chunk = cached.status.nodes[log.task.node], log.task.chunk
            explanation = cached.run.explain(node.name, chunk).partition("\n  attempt ")[0]
            return html_page("task", status=cached.status, node=node, task=log.task, log=log, explanation=explanation)

    @routes.get("/api/runs/<run_id>/log")
    def raw_text(run_id: str) -> dict[str, Any]:
        offset = query_number("offset")
        with requested_log(run_id) as (_, log):
            start = max(0, log.size - MAX_LOG_BYTES) if offset is None else min(offset, log.size)
            data = log.read(start, start + MAX_LOG_BYTES)
            return {"text": data.decode(errors="replace"), "start": start, "end": start + len(data)}

    @routes.get("/api/runs/<run_id>/log/size")
    def size(run_id: str) -> dict[str, Any]:
        with requested_log(run_id) as (found, log):
            return found.facts(log)

    @routes.get("/api/runs/<run_id>/log/rows")
    def rows(run_id: str) -> dict[str, Any]:
        side, offset = _one_of("from", "before")
        with requested_log(run_id) as (found, log):
            offset = log.size if offset is None else offset
            window = log.window_from(offset) if side == "from" else log.window_before(offset)
            return {
                **found.facts(log),
                "start": window.start,
                "end": window.end,
                "next": log.piece_start(window.end),
                "line": line_index(found.path).line_at(log, window.start, seconds=0),
                "rows": [_row_json(row) for row in window.rows],
            }

    @routes.get("/api/runs/<run_id>/log/line")
    def line(run_id: str) -> dict[str, Any]:
        known, number = _one_of("line", "offset")
        if number is None or (known, number) == ("line", 0):
            raise InputError("no place in the log is named", "Give `line`, from 1, or `offset`, from 0.")
        with requested_log(run_id) as (found, log):
            index = line_index(found.path)
            if known == "line":
                return {**found.facts(log), "line": number, "offset": index.start_of(log, number, MAX_SCAN_S)}
            return {**found.facts(log), "line": index.line_at(log, number, MAX_SCAN_S), "offset": number}

    @routes.get("/api/runs/<run_id>/log/search")
    def find(run_id: str) -> dict[str, Any]:
        (side, offset), text = _one_of("from", "before"), request.args.get("text", "")
        if bool(text) == bool(query_number("errors")):
            raise InputError("a search is for text or for errors", "Give either `text` or `errors=1`.")
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InputError("the text is too long to search for", f"Give at most {MAX_TEXT_CHARACTERS} characters.")
        with requested_log(run_id) as (found, log):
            finder = text_finder(text) if text else find_error
            result = search(log, finder, offset or 0, backward=side == "before", seconds=MAX_SCAN_S)
            return {**found.facts(log), **result._asdict()}

    @routes.get("/api/runs/<run_id>/log/download")
    def download(run_id: str) -> Response:
        with requested_log(run_id) as (found, _):
            words = found.task.node, found.task.item or str(found.task.chunk), found.role, f"attempt {found.attempt}"
            name = secure_filename(" ".join(word[:60] for word in words) + ".log")
            # Neither this type nor an attachment is ever run by a browser, whatever the task has printed.
            return send_file(
                found.path or io.BytesIO(), "application/octet-stream", as_attachment=True, download_name=name
            )

    return routes

"""The dashboard's routes: the HTML pages, and the JSON API under /api/runs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from importlib.resources import files
from itertools import chain, islice
from pathlib import Path
from typing import Any

from flask import Blueprint, Response, request

from ..api.listing import RUN_STATES, Search
from ..errors import InputError
from ..names import suggest
from ..store.status import NodeStatus, Status, TaskStatus
from ..views.images import is_within
from ..views.log_file import log_tail
from ..views.rendering import render
from .requests import html_page, query_node, query_number, query_task
from .run_cache import RunCache

RUNS_PER_PAGE, TASKS_PER_PAGE = 50, 100
MAX_TASKS_IN_FIRST_PAINT = 5000
MAX_LINE_LENGTH = 200


def _time_s(node: NodeStatus, chunk: int, now: float) -> float | None:
    """How long the task's latest attempt has taken."""
    attempt = node.latest_attempts.get(chunk)
    end = now if node.states[chunk] == "running" else attempt and attempt.ended
    return end - attempt.started if attempt and attempt.started and end else None


def _sorted(node: NodeStatus, chunks: list[int], order: str, now: float) -> list[int]:
    """Sort by host or, highest first, by a figure. Tasks that have not started come last."""
    attempts = node.latest_attempts
    keys: dict[str, Callable[[int], Any]] = {
        "time": lambda chunk: -(_time_s(node, chunk, now) or 0),
        "attempts": lambda chunk: -attempts[chunk].number,
        "host": lambda chunk: attempts[chunk].host or "",
        "memory": lambda chunk: -(attempts[chunk].peak_mb or 0),
    }
    if order not in keys:
        raise InputError(f"tasks cannot be sorted by {order!r}", suggest(order, keys))
    return sorted(filter(attempts.__contains__, chunks), key=keys[order]) + [c for c in chunks if c not in attempts]


def _last_line(status: Status, task: TaskStatus) -> str:
    """What a running or failed task last printed."""
    if task.state not in ("running", "failed"):
        return ""
    log = status.run_state.log_path(status.plan.positions[task.node], task.chunk, task.attempts)
    return log_tail(log, 1, MAX_LINE_LENGTH) if is_within(Path(log), status.work) else ""


def page_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("pages", __name__)

    @routes.get("/")
    def runs() -> Response:
        typed, page, found, problem = request.args.to_dict(flat=False), query_number("page") or 1, [], None
        try:
            search = Search.parse(typed)
        except InputError as error:
            search, problem = Search(typed=typed), error
        else:
            found = list(islice(cache.search(search, skip=(page - 1) * RUNS_PER_PAGE), RUNS_PER_PAGE + 1))
        # A page past the end shows the last one.
        if not found and page > 1 and not problem:
            found = list(cache.search(search))
            page = max(1, math.ceil(len(found) / RUNS_PER_PAGE))
            found = found[(page - 1) * RUNS_PER_PAGE :]
        listing = {"runs": found[:RUNS_PER_PAGE], "older": len(found) > RUNS_PER_PAGE, "page": page}
        return html_page("runs", folders=cache.folders, search=search, problem=problem, states=RUN_STATES, **listing)

    @routes.get("/runs/<run_id>")
    def run(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            status = cached.status
            in_full = status.counts.total() <= MAX_TASKS_IN_FIRST_PAINT or "X-Refresh" in request.headers
            timeline, usages = cached.analysis() if in_full else (None, None)
            return html_page("run", status=status, timeline=timeline, usages=usages, history=cached.run.history())

    @routes.get("/runs/<run_id>/node")
    def node(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            node, only, now = query_node(cached.status, "name"), request.args.get("state", ""), time.time()
            chunks = [chunk for chunk, state in enumerate(node.states) if only in ("", state)]
            if order := request.args.get("sort", ""):
                chunks = _sorted(node, chunks, order, now)
            pages = max(1, math.ceil(len(chunks) / TASKS_PER_PAGE))
            page = min(query_number("page") or 1, pages)
            tasks = list(map(node.task, chunks[(page - 1) * TASKS_PER_PAGE :][:TASKS_PER_PAGE]))
            return html_page(
                "node",
                status=cached.status,
                node=node,
                explanation=cached.run.explain(node.name),
                tasks=[(task, _time_s(node, task.chunk, now), _last_line(cached.status, task)) for task in tasks],
                only=only,
                order=order,
                page=page,
                pages=pages,
            )

    @routes.get("/assets/style.css")
    def style() -> Response:
        return Response(render("views/style.css.j2"), mimetype="text/css")

    @routes.get("/assets/<any(live, actions, log, graph):name>.js")
    def script(name: str) -> Response:
        path = files("submitter_templates") / ("views" if name == "graph" else "dashboard") / f"{name}.js"
        return Response(path.read_bytes(), mimetype="text/javascript")

    return routes


def api_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("api", __name__, url_prefix="/api/runs")

    @routes.get("")
    def runs() -> dict[str, Any]:
        found = islice(cache.search(Search.parse(request.args.to_dict(flat=False))), query_number("limit"))
        return {"runs": [run.summary if cache.folders.is_single else {**run.summary, "ref": run.ref} for run in found]}

    @routes.get("/<run_id>")
    def status(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            return Response(chain(cached.status.json_pieces(compact=True), ["\n"]), mimetype="application/json")

    @routes.get("/<run_id>/nodes")
    def nodes(run_id: str) -> dict[str, Any]:
        with cache.open(run_id) as cached:
            timeline, usages = cached.analysis()
            rows = zip(cached.status.plan.summary()["nodes"], cached.status.nodes.values(), usages, strict=True)
            return {
                **cached.status.summary(),
                "nodes": [
                    {**plan, "state": n.state, "counts": n.counts, "usage": used._asdict()} for plan, n, used in rows
                ],
                "critical_path": [step._asdict() for step in timeline.critical_path],
            }

    @routes.get("/<run_id>/task")
    def task(run_id: str) -> dict[str, Any]:
        with cache.open(run_id) as cached:
            node, chunk = query_task(cached)
            history = [attempt._asdict() for attempt in node.attempts(chunk)]
            return {**node.task(chunk)._asdict(), "history": history, "explain": cached.run.explain(node.name, chunk)}

    @routes.get("/<run_id>/history")
    def history(run_id: str) -> dict[str, Any]:
        with cache.open(run_id) as cached:
            return {"history": cached.run.history()}

    return routes

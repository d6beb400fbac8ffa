"""The dashboard's routes: the HTML pages, and the JSON API under /api/runs."""

from __future__ import annotations

import math
from importlib.resources import files
from itertools import chain
from typing import Any

import click
from flask import Blueprint, Response, request

from ..api.launch import start_again
from ..api.run import open_folder
from ..errors import InputError
from ..store.status import NodeStatus, Status, SummaryJson
from ..views.explain import describe_failure
from ..views.rendering import render
from .run_cache import CachedRun, RunCache

RUNS_PER_PAGE, TASKS_PER_PAGE = 50, 100
MAX_TASKS_IN_FIRST_PAINT = 5000


def _query_number(name: str) -> int | None:
    text = request.args.get(name)
    if text and not (text.isascii() and text.isdigit() and len(text) < 16):
        raise InputError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None


def _query_task(cached: CachedRun) -> tuple[NodeStatus, int]:
    """Find the task that `node` and `chunk` name, or `node` alone as `NODE@ITEM`."""
    if "@" in (text := request.args.get("node", "")) and text not in cached.status.nodes:
        name, chunks = cached.run.select(text)
        node, chunk = cached.status.nodes[name], min(chunks or [0])
    else:
        node, chunk = _query_node(cached.status, "node"), _query_number("chunk") or 0
    if chunk >= len(node.states):
        raise InputError(f"{node.name!r} has no chunk {chunk}")
    return node, chunk


def _query_node(status: Status, argument: str) -> NodeStatus:
    if (name := request.args.get(argument, "")) not in status.nodes:
        raise InputError(f"run {status.run} has no node {name!r}")
    return status.nodes[name]


def html_page(name: str, **values: Any) -> Response:
    return Response(render(f"dashboard/{name}.html.j2", **values).encode(errors="replace"), mimetype="text/html")


def page_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("pages", __name__)

    @routes.get("/")
    def runs() -> Response:
        page = _query_number("page") or 1
        found = cache.summaries((page - 1) * RUNS_PER_PAGE, RUNS_PER_PAGE + 1)
        has_older = len(found) > RUNS_PER_PAGE
        return html_page("runs", runs=found[:RUNS_PER_PAGE], older=has_older, page=page, work=cache.work)

    @routes.get("/runs/<run_id>")
    def run(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            status = cached.status
            in_full = status.counts.total() <= MAX_TASKS_IN_FIRST_PAINT or "X-Refresh" in request.headers
            timeline, usages = cached.analysis() if in_full else (None, None)
            return html_page("run", status=status, timeline=timeline, usages=usages, describe_failure=describe_failure)

    @routes.get("/runs/<run_id>/node")
    def node(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            node, only = _query_node(cached.status, "name"), request.args.get("state", "")
            chunks = [chunk for chunk, state in enumerate(node.states) if only in ("", state)]
            pages = max(1, math.ceil(len(chunks) / TASKS_PER_PAGE))
            page = min(_query_number("page") or 1, pages)
            tasks = map(node.task, chunks[(page - 1) * TASKS_PER_PAGE :][:TASKS_PER_PAGE])
            listing = {"tasks": tasks, "only": only, "page": page, "pages": pages}
            explanation = cached.run.explain(node.name)
            return html_page("node", status=cached.status, node=node, explanation=explanation, **listing)

    @routes.get("/runs/<run_id>/task")
    def task(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            status, role = cached.status, request.args.get("role", "")
            node, chunk = _query_task(cached)
            attempt = _query_number("attempt") or node.task(chunk).attempts
            log = cached.log(node.name, chunk, attempt or None, role)
            return html_page(
                "task",
                status=status,
                node=node,
                task=node.task(chunk),
                requested=node.requested(chunk),
                explanation=cached.run.explain(node.name, chunk).partition("\n  attempt ")[0],
                attempt=attempt,
                role=role,
                roles=list(cached.run.role_logs(node.name, chunk)),
                log=log._replace(text=click.unstyle(log.text)),
            )

    @routes.get("/assets/style.css")
    def style() -> Response:
        return Response(render("views/style.css.j2"), mimetype="text/css")

    @routes.get("/assets/live.js")
    def script() -> Response:
        return Response((files("submitter_templates") / "dashboard/live.js").read_bytes(), mimetype="text/javascript")

    return routes


def api_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("api", __name__, url_prefix="/api/runs")

    @routes.get("")
    def runs() -> dict[str, Any]:
        return {"runs": cache.summaries(limit=_query_number("limit"))}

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
            node, chunk = _query_task(cached)
            history = [attempt._asdict() for attempt in node.attempts(chunk)]
            return {**node.task(chunk)._asdict(), "history": history, "explain": cached.run.explain(node.name, chunk)}

    @routes.get("/<run_id>/log")
    def log(run_id: str) -> dict[str, Any]:
        with cache.open(run_id) as cached:
            node, chunk = _query_task(cached)
            role = request.args.get("role", "")
            return cached.log(node.name, chunk, _query_number("attempt"), role, _query_number("offset"))._asdict()

    @routes.post("/<run_id>/<any(pause, resume, cancel, redo):action>")
    def act(run_id: str, action: str) -> SummaryJson:
        with cache.open(run_id) as cached:
            node = request.args.get("node", "")
        if action == "redo":
            run = start_again(cached.folder, node, _query_number("chunk"))
        else:
            # Opened outside the cache, so that viewers do not wait for the cached run's lock.
            getattr(run := open_folder(cached.folder), action)()
        return run.status().summary()

    return routes

"""The dashboard's routes: the HTML pages, and the JSON API under /api/runs."""

from __future__ import annotations

import math
from importlib.resources import files
from itertools import chain
from typing import Any

from flask import Blueprint, Response, request

from ..api.launch import start_again
from ..api.run import open_folder
from ..store.status import SummaryJson
from ..views.explain import describe_failure
from ..views.rendering import render
from .requests import html_page, query_node, query_number, query_task
from .run_cache import RunCache

RUNS_PER_PAGE, TASKS_PER_PAGE = 50, 100
MAX_TASKS_IN_FIRST_PAINT = 5000


def page_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("pages", __name__)

    @routes.get("/")
    def runs() -> Response:
        page = query_number("page") or 1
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
            node, only = query_node(cached.status, "name"), request.args.get("state", "")
            chunks = [chunk for chunk, state in enumerate(node.states) if only in ("", state)]
            pages = max(1, math.ceil(len(chunks) / TASKS_PER_PAGE))
            page = min(query_number("page") or 1, pages)
            tasks = map(node.task, chunks[(page - 1) * TASKS_PER_PAGE :][:TASKS_PER_PAGE])
            listing = {"tasks": tasks, "only": only, "page": page, "pages": pages}
            explanation = cached.run.explain(node.name)
            return html_page("node", status=cached.status, node=node, explanation=explanation, **listing)

    @routes.get("/assets/style.css")
    def style() -> Response:
        return Response(render("views/style.css.j2"), mimetype="text/css")

    @routes.get("/assets/<any(live, log, graph):name>.js")
    def script(name: str) -> Response:
        path = files("submitter_templates") / ("views" if name == "graph" else "dashboard") / f"{name}.js"
        return Response(path.read_bytes(), mimetype="text/javascript")

    return routes


def api_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("api", __name__, url_prefix="/api/runs")

    @routes.get("")
    def runs() -> dict[str, Any]:
        return {"runs": cache.summaries(limit=query_number("limit"))}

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

    @routes.post("/<run_id>/<any(pause, resume, cancel, redo):action>")
    def act(run_id: str, action: str) -> SummaryJson:
        with cache.open(run_id) as cached:
            node = request.args.get("node", "")
        if action == "redo":
            run = start_again(cached.folder, node, query_number("chunk"))
        else:
            # Opened outside the cache, so that viewers do not wait for the cached run's lock.
            getattr(run := open_folder(cached.folder), action)()
        return run.status().summary()

    return routes

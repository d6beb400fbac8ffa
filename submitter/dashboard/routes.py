"""The dashboard's routes: the HTML pages, and the JSON API under /api/runs."""

from __future__ import annotations

import math
import time
from importlib.resources import files
from itertools import chain, islice
from typing import Any

from flask import Blueprint, Response, request

from ..api.listing import RUN_STATES, Search
from ..errors import InputError
from ..views.rendering import render
from .requests import html_page, query_node, query_number, query_task
from .run_cache import RunCache

RUNS_PER_PAGE, TASKS_PER_PAGE = 50, 100
MAX_TASKS_IN_FIRST_PAINT = 5000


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
            node, only = query_node(cached.status, "name"), request.args.get("state", "")
            chunks = [chunk for chunk, state in enumerate(node.states) if only in ("", state)]
            pages = max(1, math.ceil(len(chunks) / TASKS_PER_PAGE))
            page = min(query_number("page") or 1, pages)
            tasks = list(map(node.task, chunks[(page - 1) * TASKS_PER_PAGE :][:TASKS_PER_PAGE]))
            listing = {"tasks": tasks, "only": only, "page": page, "pages": pages, "now": time.time()}
            explanation = cached.run.explain(node.name)
            return html_page("node", status=cached.status, node=node, explanation=explanation, **listing)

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

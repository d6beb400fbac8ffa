"""The pages, and the files that they load."""

from __future__ import annotations

from typing import Any

import click
from flask import Blueprint, Response, request

from ..store.explain import describe_failure
from ..views.pages import asset, render
from .arguments import chosen_node, chosen_task, number_argument
from .shelf import Shelf

RUNS_PER_PAGE, TASKS_PER_PAGE = 50, 100
MAX_TASKS_IN_FIRST_PAINT = 5000
_ASSETS = {"style.css": ("views/style.css", "text/css"), "live.js": ("dashboard/live.js", "text/javascript")}


def html_page(name: str, **values: Any) -> Response:
    return Response(render(f"dashboard/{name}.html.j2", **values).encode(errors="replace"), mimetype="text/html")


def pages(shelf: Shelf) -> Blueprint:
    routes = Blueprint("pages", __name__)

    @routes.get("/")
    def runs() -> Response:
        page = number_argument("page") or 1
        found = shelf.summaries((page - 1) * RUNS_PER_PAGE, RUNS_PER_PAGE + 1)
        return html_page(
            "runs", runs=found[:RUNS_PER_PAGE], older=len(found) > RUNS_PER_PAGE, page=page, work=shelf.work
        )

    @routes.get("/runs/<run_id>")
    def run(run_id: str) -> Response:
        with shelf.look_at(run_id) as opened:
            status = opened.status
            in_full = status.counts.total() <= MAX_TASKS_IN_FIRST_PAINT or "X-Refresh" in request.headers
            timeline, usages = opened.analysis() if in_full else (None, None)
            failures = status.failures()
            return html_page(
                "run",
                status=status,
                timeline=timeline,
                usages=usages,
                failures=failures,
                describe_failure=describe_failure,
            )

    @routes.get("/runs/<run_id>/node")
    def node(run_id: str) -> Response:
        with shelf.look_at(run_id) as opened:
            node, only = chosen_node(opened.status, "name"), request.args.get("state", "")
            chunks = [chunk for chunk, state in enumerate(node.states) if only in ("", state)]
            count = max(1, -(-len(chunks) // TASKS_PER_PAGE))
            page = min(number_argument("page") or 1, count)
            tasks = map(node.task, chunks[(page - 1) * TASKS_PER_PAGE :][:TASKS_PER_PAGE])
            paging = {"only": only, "page": page, "pages": count}
            return html_page(
                "node",
                status=opened.status,
                node=node,
                tasks=tasks,
                explanation=opened.run.explain(node.name),
                **paging,
            )

    @routes.get("/runs/<run_id>/task")
    def task(run_id: str) -> Response:
        with shelf.look_at(run_id) as opened:
            status, role = opened.status, request.args.get("role", "")
            node, chunk = chosen_task(status)
            attempt = number_argument("attempt") or node.task(chunk).attempts
            log = opened.log(node.name, chunk, attempt or None, role)
            return html_page(
                "task",
                status=status,
                node=node,
                task=node.task(chunk),
                asked=status.plan.nodes[status.plan.positions[node.name]].resources,
                explanation=opened.run.explain(node.name, chunk).partition("\n  attempt ")[0],
                attempt=attempt,
                role=role,
                roles=list(opened.run.role_logs(node.name, chunk)),
                log=log._replace(text=click.unstyle(log.text)),
            )

    @routes.get("/assets/<any('style.css', 'live.js'):name>")
    def assets(name: str) -> Response:
        return Response(asset(_ASSETS[name][0]), mimetype=_ASSETS[name][1])

    return routes

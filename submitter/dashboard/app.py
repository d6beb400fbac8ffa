"""The pages, and the application that holds them, the API and the metrics."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from typing import Any

import click
from flask import Blueprint, Flask, Response, request
from prometheus_client import CONTENT_TYPE_LATEST
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from ..errors import InputError, SchedulerError, SubmitError
from ..runs.explain import describe_failure
from ..views.pages import asset, render
from .api import api, chosen_node, chosen_task, number_argument
from .guards import guard
from .metrics import exposition
from .shelf import Shelf

RUNS_PER_PAGE, TASKS_PER_PAGE = 50, 100
MOST_TASKS_IN_FIRST_PAINT = 5000
_ASSETS = {"style.css": ("views/style.css", "text/css"), "live.js": ("dashboard/live.js", "text/javascript")}


def _page(name: str, **values: Any) -> Response:
    return Response(render(f"dashboard/{name}.html.j2", **values).encode(errors="replace"), mimetype="text/html")


def pages(shelf: Shelf) -> Blueprint:
    routes = Blueprint("pages", __name__)

    @routes.get("/")
    def runs() -> Response:
        page = number_argument("page") or 1
        found = shelf.summaries((page - 1) * RUNS_PER_PAGE, RUNS_PER_PAGE + 1)
        return _page("runs", runs=found[:RUNS_PER_PAGE], older=len(found) > RUNS_PER_PAGE, page=page, work=shelf.work)

    @routes.get("/runs/<run_id>")
    def run(run_id: str) -> Response:
        with shelf.look_at(run_id) as opened:
            status = opened.status
            in_full = status.counts.total() <= MOST_TASKS_IN_FIRST_PAINT or "X-Refresh" in request.headers
            timeline, usages = opened.analysis() if in_full else (None, None)
            failures = status.failures()
            return _page(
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
            return _page(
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
            return _page(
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

    @routes.get("/metrics")
    def metrics() -> Response:
        return Response(exposition(shelf), content_type=CONTENT_TYPE_LATEST)

    return routes


def make_app(work: str, token: str, host_names: Collection[str] = ()) -> Flask:
    app, shelf = Flask(__name__, static_folder=None), Shelf(work)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    guard(app, token, host_names)
    app.register_blueprint(pages(shelf))
    app.register_blueprint(api(shelf))

    @app.errorhandler(SubmitError)
    @app.errorhandler(HTTPException)
    def complain(error: SubmitError | HTTPException) -> tuple[Any, int]:
        if isinstance(error, HTTPException):
            message, code = error.description or "", error.code or 500
        elif isinstance(error, InputError):
            message, code = str(error), 409 if request.method == "POST" else 404
        else:
            message, code = str(error), 502 if isinstance(error, SchedulerError) else 500
        if request.path.startswith("/api/"):
            return {"error": message}, code
        # Without the token a page could not load its style.
        return Response(f"{message}\n", mimetype="text/plain") if code in (401, 403) else _page(
            "error", message=message
        ), code

    return app


def serve(app: Flask, host: str, port: int, announce: Callable[[int], None]) -> None:
    """Raises OSError if it cannot listen."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server: Any = create_server(app, host=host, port=port, threads=8, max_request_body_size=1 << 16)
    announce(int(server.effective_listen[0][1] if hasattr(server, "effective_listen") else server.effective_port))
    server.run()

"""Builds the Flask application, and serves it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from typing import Any

from flask import Flask, Response, request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from ..api.listing import WorkFolders
from ..errors import InputError, SchedulerError, SubmitError
from ..views.rendering import render
from .access import restrict_access
from .actions import action_routes
from .graph_routes import graph_routes
from .log_routes import log_routes
from .metrics import RunCollector
from .requests import html_page
from .result_routes import result_routes
from .routes import api_routes, page_routes
from .run_cache import RunCache

MAX_REQUEST_BYTES = 4 << 20  # an action names its tasks, and they can be many


def make_app(work: str | WorkFolders, token: str, host_names: Collection[str] = ()) -> Flask:
    app, cache = Flask(__name__, static_folder=None), RunCache(WorkFolders([work]) if isinstance(work, str) else work)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    restrict_access(app, token, host_names)
    for routes in (page_routes, api_routes, action_routes, log_routes, result_routes, graph_routes):
        app.register_blueprint(routes(cache))

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(RunCollector(cache)), content_type=CONTENT_TYPE_LATEST)

    @app.errorhandler(SubmitError)
    @app.errorhandler(HTTPException)
    def error_response(error: SubmitError | HTTPException) -> tuple[Any, int]:
        if isinstance(error, HTTPException):
            message, code = error.description or "", error.code or 500
        elif isinstance(error, InputError):
            message, code = str(error), 409 if request.method == "POST" else 404
        else:
            message, code = str(error), 502 if isinstance(error, SchedulerError) else 500
        if request.path.startswith("/api/") or "X-Refresh" in request.headers:
            return {"error": message}, code
        # Plain text, because a page could not load its style sheet without the token.
        if code in (401, 403):
            return Response(f"{message}\n", mimetype="text/plain"), code
        return html_page("error", heading="Not found" if code == 404 else "This cannot be shown", message=message), code

    return app


def serve(app: Flask, host: str, port: int, announce: Callable[[int], None]) -> None:
    """Listen, call `announce` with the port, and serve until interrupted. Raises OSError if it cannot listen."""
    # This compiles the templates that all pages share, so that the first page does not wait for that.
    render("dashboard/error.html.j2", heading="", message="")
    render("views/style.css.j2")
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server: Any = create_server(app, host=host, port=port, threads=8, max_request_body_size=MAX_REQUEST_BYTES)
    announce(int(server.effective_listen[0][1] if hasattr(server, "effective_listen") else server.effective_port))
    server.run()

"""Joins the pages, the API and the metrics into an application, and serves it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from typing import Any

from flask import Flask, Response, request
from prometheus_client import CONTENT_TYPE_LATEST
from waitress.server import create_server
from werkzeug.exceptions import HTTPException

from ..errors import InputError, SchedulerError, SubmitError
from .api import api
from .guards import guard
from .metrics import exposition
from .pages import html_page, pages
from .shelf import Shelf


def make_app(work: str, token: str, host_names: Collection[str] = ()) -> Flask:
    app, shelf = Flask(__name__, static_folder=None), Shelf(work)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    guard(app, token, host_names)
    app.register_blueprint(pages(shelf))
    app.register_blueprint(api(shelf))

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(exposition(shelf), content_type=CONTENT_TYPE_LATEST)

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
        if code in (401, 403):
            return Response(f"{message}\n", mimetype="text/plain"), code
        return html_page("error", message=message), code

    return app


def serve(app: Flask, host: str, port: int, announce: Callable[[int], None]) -> None:
    """Raises OSError if it cannot listen."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    server: Any = create_server(app, host=host, port=port, threads=8, max_request_body_size=1 << 16)
    announce(int(server.effective_listen[0][1] if hasattr(server, "effective_listen") else server.effective_port))
    server.run()

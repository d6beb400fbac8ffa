"""The pages of a run's failures and items, and the route that serves its images."""

from __future__ import annotations

import math
import os
from contextlib import suppress

from flask import Blueprint, Response, request, send_file

from ..errors import InputError
from ..views.failures import failure_groups
from ..views.grid import Grid, sheets_of
from ..views.images import Changed, Image, recorded_images
from ..views.rendering import render
from ..views.state_styles import TASK_STATES
from ..views.thumbnails import LONGEST_SIDES, thumbnail
from .requests import html_page, query_node, query_number, query_task
from .run_cache import RunCache

GROUPS_PER_PAGE, TASKS_PER_PAGE, ROWS_PER_PAGE = 20, 100, 100
_INERT = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; sandbox"
# An image's address stands for its content, so the browser need not ask twice.
_KEPT = "private, max-age=86400, immutable"


def _page_of(count: int, per_page: int) -> tuple[int, int]:
    """Return the page that is asked for, or the nearest, and the number of pages."""
    pages = max(1, math.ceil(count / per_page))
    return min(query_number("page") or 1, pages), pages


def result_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("results", __name__)

    @routes.get("/runs/<run_id>/failures")
    def failures(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            groups, cause = failure_groups(cached.status), request.args.get("cause", "")
            if cause:
                groups = [group for group in groups if group.id == cause]
                page, pages = _page_of(sum(group.count for group in groups), TASKS_PER_PAGE)
                tasks = [task for group in groups for task in group.tasks((page - 1) * TASKS_PER_PAGE, TASKS_PER_PAGE)]
            else:
                page, pages = _page_of(len(groups), GROUPS_PER_PAGE)
                groups, tasks = groups[(page - 1) * GROUPS_PER_PAGE :][:GROUPS_PER_PAGE], []
            listing = {"groups": groups, "tasks": tasks, "page": page, "pages": pages}
            return html_page("failures", status=cached.status, cause=cause, **listing)

    @routes.get("/runs/<run_id>/grid")
    def grid(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            status, text, state = cached.status, request.args.get("q", "").strip(), request.args.get("state", "")
            if state and state not in TASK_STATES:
                raise InputError(f"there is no state {state!r}", f"Choose from: {', '.join(TASK_STATES)}.")
            sheets, name = sheets_of(status), request.args.get("of") and query_node(status, "of").name
            sheet = next((sheet for sheet in sheets if not name or name in sheet.columns), None)
            folded, page = {"1": True, "0": False}.get(request.args.get("fold", "")), query_number("page") or 1
            shown = sheet and Grid(status, sheet, ROWS_PER_PAGE, text=text, state=state, folded=folded, page=page)
            return html_page("grid", status=status, sheets=sheets, grid=shown)

    @routes.get("/runs/<run_id>/image")
    def image(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            node, chunk = query_task(cached)
            # Without a chunk, it is one of the files that the node's chunks share.
            recorded = recorded_images(cached.status, node, chunk if "chunk" in request.args else None)
            found = next((image for image in recorded if image.id == request.args.get("id")), None)
        if found is None:
            raise InputError(f"no such image is among the results of {node.name!r}", "Load the page again.")
        # Decoding a large frame must not hold the run's lock.
        response = _image_response(found, request.args.get("size", "small"))
        response.headers["Content-Security-Policy"] = _INERT
        return response

    return routes


def _image_response(image: Image, size: str) -> Response:
    if size in LONGEST_SIDES:
        words = "no preview"
        try:
            picture = thumbnail(image, size)
        except Changed:
            picture, words = None, "changed"
        if picture is None:
            return Response(render("views/no_image.svg.j2", words=words), mimetype="image/svg+xml")
        response = Response(picture.data, mimetype=picture.media_type, headers={"Cache-Control": _KEPT})
        if image.suffix == ".svg":  # An <img> still shows it, but it never opens as a document.
            response.headers.set("Content-Disposition", "attachment", filename="image.svg")
        return response
    if size != "original":
        raise InputError(f"there is no size {size!r}", f"Choose from: {', '.join(LONGEST_SIDES)}, original.")
    with suppress(Changed), image.open() as file:
        name = "".join(character if character.isprintable() else "_" for character in image.name)
        copy = os.fdopen(os.dup(file.fileno()), "rb")
        response = send_file(copy, "application/octet-stream", as_attachment=True, download_name=name)
        response.content_length = image.size
        return response
    raise InputError(f"{image.path} has changed or gone since this run made it")

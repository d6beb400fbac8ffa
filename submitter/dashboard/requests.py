"""What all routes share: reading a request's arguments, and answering with a page."""

from __future__ import annotations

from typing import Any

from flask import Response, request

from ..errors import InputError
from ..store.status import NodeStatus, Status
from ..views.rendering import render
from .run_cache import CachedRun


def query_number(name: str) -> int | None:
    text = request.args.get(name)
    if text and not (text.isascii() and text.isdigit() and len(text) < 16):
        raise InputError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None


def query_task(cached: CachedRun) -> tuple[NodeStatus, int]:
    """Find the task that `node` and `chunk` name, or `node` alone as `NODE@ITEM`."""
    if "@" in (text := request.args.get("node", "")) and text not in cached.status.nodes:
        name, chunks = cached.run.select(text)
        node, chunk = cached.status.nodes[name], min(chunks or [0])
    else:
        node, chunk = query_node(cached.status, "node"), query_number("chunk") or 0
    if chunk >= len(node.states):
        raise InputError(f"{node.name!r} has no chunk {chunk}")
    return node, chunk


def query_node(status: Status, argument: str) -> NodeStatus:
    if (name := request.args.get(argument, "")) not in status.nodes:
        raise InputError(f"run {status.run} has no node {name!r}")
    return status.nodes[name]


def run_link(status: Status) -> str:
    """The address of the run that this request is about. With `/api` before it, it is that of its JSON."""
    _, mark, folder = (request.view_args or {}).get("run_id", "").partition("~")
    return f"/runs/{status.run}{mark}{folder}"


def html_page(name: str, **values: Any) -> Response:
    """Render a page. One that is given a `status` also gets its run's address as `link`, and the rest as `tab`."""
    if "status" in values:
        values.setdefault("link", run_link(values["status"]))
        values["tab"] = "".join(request.path.removeprefix("/runs/").partition("/")[1:])
    return Response(render(f"dashboard/{name}.html.j2", **values).encode(errors="replace"), mimetype="text/html")

"""A task's page, and the routes that serve its log."""

from __future__ import annotations

from typing import Any, NamedTuple

import click
from flask import Blueprint, Response, request

from ..errors import InputError
from ..views.rendering import is_within
from .requests import html_page, query_number, query_task
from .run_cache import CachedRun, RunCache

MAX_LOG_BYTES = 256 << 10


class Log(NamedTuple):
    text: str
    start: int  # byte offsets in the file
    end: int


def read_log(
    cached: CachedRun, node: str, chunk: int, attempt: int | None, role: str, offset: int | None = None
) -> Log:
    """Read part of a task's log: from `offset`, or else its last part."""
    paths = {"": cached.run.log_path(node, chunk, attempt), **cached.run.role_logs(node, chunk, attempt)}
    if role not in paths:
        raise InputError(f"{node!r} has no role {role!r}")
    if not paths[role].is_file() or not is_within(paths[role], cached.status.work):
        return Log("", 0, 0)
    with paths[role].open("rb") as file:
        size = file.seek(0, 2)
        start = file.seek(max(0, size - MAX_LOG_BYTES) if offset is None else min(max(0, offset), size))
        return Log(file.read(MAX_LOG_BYTES).decode(errors="replace"), start, file.tell())


def log_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("logs", __name__)

    @routes.get("/runs/<run_id>/task")
    def task(run_id: str) -> Response:
        with cache.open(run_id) as cached:
            status, role = cached.status, request.args.get("role", "")
            node, chunk = query_task(cached)
            attempt = query_number("attempt") or node.task(chunk).attempts
            log = read_log(cached, node.name, chunk, attempt or None, role)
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

    @routes.get("/api/runs/<run_id>/log")
    def log(run_id: str) -> dict[str, Any]:
        with cache.open(run_id) as cached:
            node, chunk = query_task(cached)
            role = request.args.get("role", "")
            return read_log(cached, node.name, chunk, query_number("attempt"), role, query_number("offset"))._asdict()

    return routes

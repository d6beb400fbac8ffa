"""The JSON API, under /api/runs."""

from __future__ import annotations

from typing import Any

from flask import Blueprint, request

from ..api.launch import start_again
from ..api.run import open_folder
from .arguments import chosen_node, chosen_task, number_argument
from .shelf import Shelf


def api(shelf: Shelf) -> Blueprint:
    routes = Blueprint("api", __name__, url_prefix="/api/runs")

    @routes.get("")
    def runs() -> dict[str, Any]:
        return {"runs": shelf.summaries(limit=number_argument("limit"))}

    @routes.get("/<run_id>")
    def status(run_id: str) -> dict[str, Any]:
        with shelf.look_at(run_id) as opened:
            return opened.status.to_json()

    @routes.get("/<run_id>/nodes")
    def nodes(run_id: str) -> dict[str, Any]:
        with shelf.look_at(run_id) as opened:
            timeline, usages = opened.analysis()
            rows = zip(opened.status.plan.summary()["nodes"], opened.status.nodes.values(), usages, strict=True)
            return {
                **opened.status.summary(),
                "nodes": [
                    {**plan, "state": n.state, "counts": n.counts, "usage": used._asdict()} for plan, n, used in rows
                ],
                "critical_path": [step._asdict() for step in timeline.critical_path],
            }

    @routes.get("/<run_id>/task")
    def task(run_id: str) -> dict[str, Any]:
        with shelf.look_at(run_id) as opened:
            node, chunk = chosen_task(opened.status)
            history = [attempt._asdict() for attempt in node.attempts(chunk)]
            return {**node.task(chunk)._asdict(), "history": history, "explain": opened.run.explain(node.name, chunk)}

    @routes.get("/<run_id>/log")
    def log(run_id: str) -> dict[str, Any]:
        with shelf.look_at(run_id) as opened:
            node, chunk = chosen_task(opened.status)
            role = request.args.get("role", "")
            return opened.log(node.name, chunk, number_argument("attempt"), role, number_argument("offset"))._asdict()

    @routes.post("/<run_id>/<any(pause, resume, cancel, redo):action>")
    def act(run_id: str, action: str) -> dict[str, Any]:
        with shelf.look_at(run_id) as opened:
            node = chosen_node(opened.status, "node").name if action == "redo" else ""
        if action == "redo":
            run = start_again(opened.folder, node, number_argument("chunk"))
        else:
            # A handle of its own, so that viewers are not kept waiting.
            getattr(run := open_folder(opened.folder), action)()
        return run.status().summary()

    return routes

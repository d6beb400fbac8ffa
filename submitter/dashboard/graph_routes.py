"""The routes that graph.js uses: a run's graph, and a drawing of it with some includes folded."""

from __future__ import annotations

from typing import Any

from flask import Blueprint, request

from ..errors import InputError
from ..views import graph
from ..views.graph_outline import includes_of
from ..views.graphviz_process import LayoutError
from ..views.rendering import render
from .requests import query_number, run_link
from .run_cache import RunCache


def graph_routes(cache: RunCache) -> Blueprint:
    routes = Blueprint("graphs", __name__, url_prefix="/runs/<run_id>/graph")

    @routes.get("/structure")
    def structure(run_id: str) -> dict[str, Any]:
        with cache.open(run_id) as cached:
            plan = cached.status.plan
        return graph.structure(plan)

    @routes.get("/drawing")
    def drawing(run_id: str) -> dict[str, str]:
        """`folded` has a 1 or a 0 for each include. `only` is the number of a box, to draw just its lineage."""
        with cache.open(run_id) as cached:
            plan, link = cached.status.plan, run_link(cached.status)
        names, only = list(graph.box_numbers(plan)), query_number("only")
        if only is not None and only >= len(names):
            raise InputError(f"the graph has no box {only}")
        flags = zip(includes_of(plan), request.args.get("folded", ""), strict=False)
        folded = [include for include, flag in flags if flag == "1"]
        # The run is not locked meanwhile, so that a slow layout holds up no other request.
        try:
            laid_out = graph.page_drawing(plan, folded, None if only is None else names[only])
        except LayoutError as error:
            return {"problem": str(error)}
        return {"svg": render("views/graph.svg.j2", plan=plan, status=None, graph=laid_out, link=link)}

    return routes

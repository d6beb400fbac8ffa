"""The routes that draw a part of a run's graph."""

from __future__ import annotations

from flask import Blueprint

from .run_cache import RunCache


def graph_routes(cache: RunCache) -> Blueprint:
    return Blueprint("graphs", __name__)

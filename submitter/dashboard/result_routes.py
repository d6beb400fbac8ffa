"""The pages of a run's failures and items, and the routes that serve its images."""

from __future__ import annotations

from flask import Blueprint

from .run_cache import RunCache


def result_routes(cache: RunCache) -> Blueprint:
    return Blueprint("results", __name__)

"""Reads a request's query, for the pages and the API alike."""

from __future__ import annotations

from flask import request

from ..errors import InputError
from ..store.status import NodeStatus, Status


def number_argument(name: str) -> int | None:
    text = request.args.get(name)
    if text and not (text.isascii() and text.isdigit() and len(text) < 16):
        raise InputError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None


def chosen_task(status: Status) -> tuple[NodeStatus, int]:
    node, chunk = chosen_node(status, "node"), number_argument("chunk") or 0
    if chunk >= len(node.states):
        raise InputError(f"{node.name!r} has no chunk {chunk}")
    return node, chunk


def chosen_node(status: Status, argument: str) -> NodeStatus:
    if (name := request.args.get(argument, "")) not in status.nodes:
        raise InputError(f"run {status.run} has no node {name!r}")
    return status.nodes[name]

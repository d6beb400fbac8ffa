"""Tells Grid Engine clusters apart by their masters, since a cluster's paths can differ from host to host."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from pathlib import Path

DEBIAN_ROOT = "/var/lib/gridengine"
DEFAULT_PORT = 6444


def masters() -> list[str]:
    """List, as `host:port`, the master that this host's commands talk to, and then those that may take over from it."""
    common = Path(os.environ.get("SGE_ROOT") or DEBIAN_ROOT, os.environ.get("SGE_CELL") or "default", "common")
    hosts: list[str] = []
    with suppress(OSError):
        for name in ("act_qmaster", "shadow_masters"):
            hosts += (common / name).read_text(errors="replace").lower().split()
    return [f"{host}:{os.environ.get('SGE_QMASTER_PORT') or _registered_port()}" for host in hosts]


def _registered_port() -> int:
    with suppress(OSError):
        return socket.getservbyname("sge_qmaster", "tcp")
    return DEFAULT_PORT


def is_same_master(first: str, second: str) -> bool:
    """Compare two of `masters`, either of which may lack its domain."""
    (host, _, port), (other_host, _, other_port) = sorted((first.rpartition(":"), second.rpartition(":")))
    return port == other_port and f"{other_host}.".startswith(f"{host}.")

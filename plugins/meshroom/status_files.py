"""Reads and writes Meshroom's status file for each chunk, which its user interface polls."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

UNFINISHED = ("SUBMITTED", "RUNNING")


def status_file(data: Mapping[str, Any], chunk: str) -> Path:
    """Return a chunk's status file. An expanding node's chunks are unknown at submission, so their paths are built."""
    return Path(data["status_files"].get(chunk) or f"{data['folder']}/{chunk}.status")


def read(path: Path) -> dict[str, Any]:
    """Read a status file. As in Meshroom, a missing or broken one means that nothing has happened."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def status_of(path: Path) -> str:
    return str(read(path).get("status", "NONE"))


def replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    temporary.write_bytes(content)
    temporary.replace(path)


def write(path: Path, record: Mapping[str, Any]) -> None:
    replace(path, json.dumps(record, indent=4).encode())


def set_if_unfinished(path: Path, status: str) -> bool:
    """Set the status if it is still SUBMITTED or RUNNING, and return whether it was changed."""
    record = read(path)
    if record.get("status") not in UNFINISHED:
        return False
    write(path, {**record, "status": status, **({"execMode": "NONE"} if status == "NONE" else {})})
    return True

"""Meshroom's own record of each chunk, which its interface polls."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

UNSETTLED = ("SUBMITTED", "RUNNING")


def status_file(data: Mapping[str, Any], chunk: str) -> Path:
    """The chunks of an expanding node are not known at submission."""
    return Path(data["status_files"].get(chunk) or f"{data['folder']}/{chunk}.status")


def read(path: Path) -> dict[str, Any]:
    """As for Meshroom, a missing or broken file means that nothing has happened."""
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


def settle(path: Path, status: str) -> bool:
    """Only what Meshroom has not settled itself. Returns whether it was changed."""
    record = read(path)
    if record.get("status") not in UNSETTLED:
        return False
    write(path, {**record, "status": status, **({"execMode": "NONE"} if status == "NONE" else {})})
    return True

"""Reads and writes each chunk's files in Meshroom's cache: the status that colours its node, and its Log tab's text.

Only Meshroom's own compute makes a chunk SUCCESS, and nothing here changes a chunk that is.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

UNFINISHED = ("SUBMITTED", "RUNNING")
AUTHOR = "DagSubmitter"
"""Our status records have this under `markedBy`, and our lines in a log start with it."""
LOG_TAIL_BYTES = 1 << 16


def status_file(data: Mapping[str, Any], chunk: str) -> Path:
    """Return a chunk's status file. An expanding node's chunks are unknown at submission, so their paths are built."""
    return Path(data["status_files"].get(chunk) or f"{data['folder']}/{chunk}.status")


def lists_chunks(data: Mapping[str, Any]) -> bool:
    """Whether this is the step that lists an expanding node's chunks. It has no status of its own."""
    return bool(data.get("lists_chunks"))


def read(path: Path) -> dict[str, Any]:
    """Read a status file. As in Meshroom, a missing or broken one means that nothing has happened."""
    with suppress(OSError):
        # Another host may have replaced the file. NFS asks its server when a folder is opened.
        os.close(os.open(path.parent, os.O_RDONLY))
        os.link(path.parent, path)  # This always fails, but FUSE looks the name up first.
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def status_of(path: Path) -> str:
    return str(read(path).get("status", "NONE"))


def is_computed_locally(record: Mapping[str, Any]) -> bool:
    """Whether the artist's own Meshroom is computing the chunk, or is about to."""
    return record.get("status") in UNFINISHED and record.get("execMode") == "LOCAL"


def local_compute_error(path: Path) -> tuple[str, str]:
    """Return the cause and the remedy for a chunk that is not started because of that."""
    remedy = f"Let that end, and submit again. If it has died, use Clear Pending Status, or remove {path}."
    return "Meshroom is computing it outside the farm", remedy


def replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    temporary.write_bytes(content)
    temporary.replace(path)


def mark(path: Path, status: str, record: Mapping[str, Any]) -> None:
    """Write a status, with the other keys of `record`."""
    own = {"status": status, "execMode": "NONE" if status == "NONE" else "EXTERN", "markedBy": AUTHOR}
    replace(path, json.dumps({**record, **own}, indent=4).encode())


def set_if_unfinished(path: Path, status: str) -> None:
    """Set the status if it is still SUBMITTED or RUNNING."""
    if (record := read(path)).get("status") in UNFINISHED:
        mark(path, status, record)


def _log_file(path: Path) -> Path:
    return path.with_name(f"{path.name.removesuffix('status')}log")


def _log_tail(path: Path) -> str:
    with suppress(OSError), _log_file(path).open("rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - LOG_TAIL_BYTES))
        return log.read().decode(errors="replace")
    return ""


def has_own_output(path: Path) -> bool:
    """Whether the chunk's log has more than our notes."""
    return any(line and f"] {AUTHOR}: " not in line for line in _log_tail(path).splitlines())


def clear_notes(path: Path) -> None:
    """Remove a log that has only our notes, which are out of date once the chunk is submitted or started anew."""
    if not has_own_output(path):
        _log_file(path).unlink(missing_ok=True)


def add_note(path: Path, level: str, text: str) -> None:
    """Append to a chunk's log, unless that is its last note. Meshroom colours the levels `warning` and `error`."""
    note = "".join(f"[{level}] {AUTHOR}: {line}\n" for line in text.splitlines()).encode(errors="replace")
    if not (tail := _log_tail(path)).endswith(note.decode()):
        line_end = "\n" if tail and not tail.endswith("\n") else ""
        path.parent.mkdir(parents=True, exist_ok=True)
        # Appending never takes a line from a compute that has just opened the log.
        with _log_file(path).open("ab") as log:
            log.write(f"{line_end}[{time.strftime('%H:%M:%S')}]".encode() + note)


def stop_file(path: Path) -> Path:
    """The file by which Meshroom's Stop button ends one attempt of a chunk."""
    return path.with_name(f".{path.name}.stop")


def request_stop(path: Path, run_id: str, attempt: int) -> None:
    replace(stop_file(path), json.dumps({"run": run_id, "attempt": attempt}).encode())


def is_stop_requested(path: Path, run_id: str, attempt: int) -> bool:
    return read(stop_file(path)) == {"run": run_id, "attempt": attempt}

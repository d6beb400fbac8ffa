"""Which of the files that tasks leave may be shown."""

from __future__ import annotations

import base64
from pathlib import Path

_IMAGES = {".svg": "image/svg+xml", ".png": "image/png"}
MAX_PLOTS, MAX_PLOT_BYTES, MAX_ENTRIES_SEARCHED = 6, 1 << 20, 200


def is_within(path: Path, folder: str) -> bool:
    """A task can leave a link to anywhere."""
    return path.resolve().is_relative_to(Path(folder).resolve())


def plots(out: str, work: str) -> list[tuple[str, str]]:
    """Images at the top of a node's folder, as data addresses. Shown as images, their scripts never run."""
    found: list[tuple[str, str]] = []
    try:
        for _, path in zip(range(MAX_ENTRIES_SEARCHED), Path(out).iterdir(), strict=False):
            kind = _IMAGES.get(path.suffix.lower())
            if (
                kind
                and len(found) < MAX_PLOTS
                and path.is_file()
                and is_within(path, work)
                and path.stat().st_size <= MAX_PLOT_BYTES
            ):
                found.append((path.name, f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"))
    except OSError:
        pass
    return sorted(found)

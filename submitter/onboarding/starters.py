"""`submit init`: writes a first pipeline, or a profile for this site."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from ..errors import InputError
from ..names import suggest
from ..planning.job_templates import BUILT_IN
from ..registry import engine_class, installed
from ..spec.profile import Profile
from ..spec.schema import pipeline_schema
from .site_profile import draft_profile

SCHEMA_FILE = "pipeline.schema.json"


def _write_new(folder: Path, texts: Mapping[str, str]) -> Path:
    """Write the files, overwriting none but the schema, and return the first one's path."""
    paths = {folder / name: text for name, text in texts.items()}
    for path in paths:
        if path.name != SCHEMA_FILE and (path.exists() or path.is_symlink()):
            raise InputError("it exists already, and was not overwritten", "Name another folder.", file=path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in paths.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", "Name another folder.", file=error.filename) from None
    return next(iter(paths))


def write_pipeline(folder: Path, example: str) -> Path:
    entries = (files(BUILT_IN) / "starters").iterdir()
    starters = {entry.name.removesuffix(".json"): entry for entry in entries if entry.name.endswith(".json")}
    if example not in starters:
        raise InputError(f"unknown example {example!r}", suggest(example, sorted(starters)), place="--example")
    text = starters[example].read_text().replace("{\n", f'{{\n  "$schema": "./{SCHEMA_FILE}",\n', 1)
    return _write_new(folder, {"pipeline.json": text, SCHEMA_FILE: json.dumps(pipeline_schema(), indent=2) + "\n"})


def write_profile(folder: Path, profile: Profile) -> Path:
    return _write_new(folder, {"profile.yaml": draft_profile(profile, str(folder))})


def detect_engine() -> str:
    """Find the engine whose commands are on the PATH. Only `init` does this: a run never picks a cluster itself."""
    found: list[str] = []
    for name in installed("engine"):
        try:
            programs = engine_class(name).programs
        except InputError:
            continue
        found += [name] if programs and all(map(shutil.which, programs)) else []
    if len(found) > 1:
        raise InputError(f"the commands of {' and '.join(found)} are all on the PATH", "Choose one with --engine.")
    return found[0] if found else "local"

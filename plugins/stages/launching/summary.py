"""The effective settings, as a table."""

from __future__ import annotations

import json
from typing import Any

from ..models import Model
from ..roles import SAMPLER
from .engines import TrainingEngine


def settings_table(name: str, model: Model[Any, Any], engine: TrainingEngine) -> str:
    unused = {*engine.ignores, *(() if SAMPLER in model.roles() else ("sender_num",))}
    settings = {"model": name, "engine": engine.name, **model.layout.model_dump(mode="json", exclude=unused)}
    for title, section in (("sampler", model.sampler), ("train", model.train)):
        settings |= {f"{title}.{key}": value for key, value in section.model_dump(mode="json").items()}
    rows = {"Setting": "Value", **{key: _shown(value) for key, value in settings.items()}}
    width = max(map(len, rows))
    return "".join(f"{key:<{width}}  {value}\n" for key, value in rows.items())


def _shown(value: object) -> str:
    if value is None or value == "":
        return "-"
    return value if isinstance(value, str) else json.dumps(value)

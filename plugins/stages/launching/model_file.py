"""Reading a model file, applying `--set`, the profile and the flags, and showing the resulting settings."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, create_model, field_validator

from submitter.commands import read_settings
from submitter.stage import InputError, StageArgs

from ..model_base import HIGHEST_PORT, MODELS, Layout, Model, load_model
from ..task_helpers import SAMPLER
from .engines import TrainingEngine

Section = Annotated[dict[str, Any], BeforeValidator(lambda section: {} if section is None else section)]


class ModelFile(StageArgs):
    """The top-level keys of a model file. What the sections may hold depends on the model."""

    model: str
    params: Section = Field(default_factory=dict)
    sampler: Section = Field(default_factory=dict)
    train: Section = Field(default_factory=dict)

    @field_validator("model")
    @classmethod
    def _check_model(cls, name: str) -> str:
        if name.lower() not in MODELS:
            raise ValueError(f"unknown model {name!r}. Choose {' or '.join(MODELS)}.")
        return name.lower()


class SenderCount(StageArgs):
    """The one layout setting that may also be given in the `sampler` section."""

    sender_num: int = Field(1, gt=0)


def read_model_file(
    path: Path, assignments: Mapping[str, str], *, site: Mapping[str, Any], flags: Mapping[str, Any]
) -> tuple[str, Model[Any, Any]]:
    """Return the model's name and the model.

    Flags override `--set`, which overrides the profile (`site`), which overrides the file.
    """
    source = read_settings(path)
    file = source.check(ModelFile)
    kind = load_model(file.model)
    sampler_kind = create_model("Sampler", __base__=(kind.sampler_settings, SenderCount))
    train_kind = create_model("Train", __base__=(kind.train_settings, Layout))
    _check_assignments(assignments, {*file.params, *sampler_kind.model_fields, *train_kind.model_fields}, path)
    params = {**file.params, **assignments}

    def section(name: str, settings: type[BaseModel], written: Mapping[str, Any]) -> BaseModel:
        implied = {key: f"{{{{ params.{key} }}}}" for key in _known_fields(settings, params)}
        filled = source.fill_section(name, {**implied, **written}, params)
        # If a setting's text uses the parameter of the same name, `--set` has already been applied through it.
        assigned = {
            key: filled[key] if re.search(rf"params\.{key}\s*}}}}", str(written.get(key))) else value
            for key, value in _known_fields(settings, assignments).items()
        }
        return source.check_section(
            name, filled | _known_fields(settings, site) | assigned | _known_fields(settings, flags), settings
        )

    sampler = section("sampler", sampler_kind, file.sampler)
    train = section("train", train_kind, _known_fields(SenderCount, file.sampler) | file.train)
    model = kind(
        _extract(kind.sampler_settings, sampler), _extract(kind.train_settings, train), _extract(Layout, train)
    )
    if model.highest_port() > HIGHEST_PORT:
        raise InputError(f"the roles would need ports above {HIGHEST_PORT}", "Start at a lower port.", file=path)
    return file.model, model


def _check_assignments(assignments: Mapping[str, str], known: set[str], path: Path) -> None:
    for name in assignments.keys() - known:
        close = get_close_matches(name, known, n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(sorted(known))}."
        raise InputError(f"{name!r} is neither a parameter nor a setting", remedy, file=path, place="--set")


def _known_fields(settings: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the values whose keys are fields of `settings`."""
    return {key: value for key, value in values.items() if key in settings.model_fields}


def _extract(settings: type[BaseModel], section: BaseModel) -> Any:
    """Build `settings` from its own fields in a section that has more."""
    return settings.model_validate(section.model_dump(include=set(settings.model_fields), exclude_unset=True))


def settings_table(name: str, model: Model[Any, Any], engine: TrainingEngine) -> str:
    """Format the effective settings as a table."""
    unused = {*engine.ignores, *(() if SAMPLER in model.roles() else ("sender_num",))}
    settings = {"model": name, "engine": engine.name, **model.layout.model_dump(mode="json", exclude=unused)}
    for title, section in (("sampler", model.sampler), ("train", model.train)):
        settings |= {f"{title}.{key}": value for key, value in section.model_dump(mode="json").items()}
    rows = {"Setting": "Value", **{key: _format_value(value) for key, value in settings.items()}}
    width = max(map(len, rows))
    return "".join(f"{key:<{width}}  {value}\n" for key, value in rows.items())


def _format_value(value: object) -> str:
    if value is None or value == "":
        return "-"
    return value if isinstance(value, str) else json.dumps(value)

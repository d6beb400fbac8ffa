"""The model file, with `--set`, the profile and the flags laid over it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, create_model, field_validator

from submitter.commands import read_checked
from submitter.stage import InputError, StageArgs

from ..models import HIGHEST_PORT, MODELS, Layout, Model, load_model

_PARAM = re.compile(r"\{\{\s*params\.([^{}\s]+)\s*\}\}")

Section = Annotated[dict[str, Any], BeforeValidator(lambda section: {} if section is None else section)]


class ModelFile(StageArgs):
    """Its shape. What the sections may hold depends on the model."""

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
    """A part of the layout that is just as much at home in the `sampler` section."""

    sender_num: int = Field(1, gt=0)


def read_model_file(
    path: Path, assignments: Mapping[str, str], *, site: Mapping[str, Any], flags: Mapping[str, Any]
) -> tuple[str, Model[Any, Any]]:
    """The model's name, and the model. Flags win over `--set`, that over the profile, and that over the file."""
    file = read_checked(path, ModelFile)
    kind = load_model(file.model)
    sampler_kind = create_model("Sampler", __base__=(kind.sampler_settings, SenderCount))
    train_kind = create_model("Train", __base__=(kind.train_settings, Layout))
    _check_assignments(assignments, {*file.params, *sampler_kind.model_fields, *train_kind.model_fields}, path)
    params = {**file.params, **assignments}

    def resolver(settings: type[BaseModel], written: Mapping[str, Any]) -> Callable[[object], dict[str, Any]]:
        def resolve(_: object) -> dict[str, Any]:
            implied = {key: f"{{{{ params.{key} }}}}" for key in _only(settings, params)}
            values = {key: _fill(value, params) for key, value in {**implied, **written}.items()}
            values |= _only(settings, site)
            for key, value in _only(settings, assignments).items():
                # A parameter that the setting is built from has already had its effect.
                built_from = _PARAM.findall(str(written.get(key)))
                values[key] = _fill(written[key], params) if key in built_from else value
            return values | _only(settings, flags)

        return resolve

    train = _only(SenderCount, file.sampler) | file.train
    # Read again, so that a complaint about a setting names its line.
    sections: dict[str, Any] = {
        name: (Annotated[settings, BeforeValidator(resolver(settings, written))], Field(None, validate_default=True))
        for name, settings, written in (("sampler", sampler_kind, file.sampler), ("train", train_kind, train))
    }
    checked: Any = read_checked(path, create_model("CheckedFile", __base__=ModelFile, **sections))
    layout = _part(Layout, checked.train)
    model = kind(_part(kind.sampler_settings, checked.sampler), _part(kind.train_settings, checked.train), layout)
    if model.highest_port() > HIGHEST_PORT:
        raise InputError(f"the roles would need ports above {HIGHEST_PORT}", "Start at a lower port.", file=path)
    return file.model, model


def _check_assignments(assignments: Mapping[str, str], known: set[str], path: Path) -> None:
    for name in assignments.keys() - known:
        close = get_close_matches(name, known, n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(sorted(known))}."
        raise InputError(f"{name!r} is neither a parameter nor a setting", remedy, file=path, place="--set")


def _only(settings: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in settings.model_fields}


def _part(settings: type[BaseModel], section: BaseModel) -> Any:
    return settings.model_validate(section.model_dump(include=set(settings.model_fields), exclude_unset=True))


def _fill(value: Any, params: Mapping[str, Any]) -> Any:
    """A placeholder that stands alone keeps its parameter's type."""
    if isinstance(value, list):
        return [_fill(entry, params) for entry in value]
    if not isinstance(value, str):
        return value
    for name in _PARAM.findall(value):
        if name not in params:
            raise ValueError(f"unknown parameter {name!r}. Add it under 'params'.")
        if params[name] is None:
            raise ValueError(f"the parameter {name!r} has no value. Give one with --set {name}=VALUE")
    if whole := _PARAM.fullmatch(value):
        return params[whole[1]]
    return _PARAM.sub(lambda match: str(params[match[1]]), value)

"""Reading a model file, applying `--set`, the profile and the flags, and showing the resulting settings."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, create_model, field_validator
from pydantic_core import to_jsonable_python

from submitter.commands import read_settings
from submitter.stage import InputError, StageArgs

from ..model_base import HIGHEST_PORT, MODELS, OPTIONAL, Layout, Model, load_model
from ..task_helpers import SAMPLER
from .engines import TrainingEngine
from .sweep import Sweep, fields_in, map_text, mark

FIXED_IN_A_SWEEP = {*Layout.model_fields, "cpu", "ram", "gpu"}
"""The chunks of one node have the same roles."""
MAX_VARIANTS = 10_000
_FIELD = re.compile(r"(\{\{\s*)item\.")

Section = Annotated[dict[str, Any], BeforeValidator(lambda section: {} if section is None else section)]


class ModelFile(StageArgs):
    """The top-level keys of a model file. What the sections may hold depends on the model."""

    model: str
    params: Section = Field(default_factory=dict)
    sampler: Section = Field(default_factory=dict)
    train: Section = Field(default_factory=dict)
    matrix: Section = Field(default_factory=dict)

    @field_validator("model")
    @classmethod
    def _check_model(cls, name: str) -> str:
        if name.lower() not in MODELS:
            raise ValueError(f"unknown model {name!r}. Choose {' or '.join(MODELS)}.")
        return name.lower()


class SenderCount(StageArgs):
    """The one layout setting that may also be given in the `sampler` section."""

    sender_num: int = Field(1, gt=0)


class Training(NamedTuple):
    """What a model file asks for. With a sweep, `model` is its first variant."""

    name: str
    model: Model[Any, Any]
    sweep: Sweep | None


def read_model_file(
    path: Path, assignments: Mapping[str, str], *, site: Mapping[str, Any], flags: Mapping[str, Any]
) -> Training:
    """Read a model file. Flags override `--set`, which overrides the profile (`site`), which overrides the file."""
    reader = _Reader(path, site, flags)
    _check_names(assignments, reader.names | reader.file.matrix.keys(), path, "--set")
    if not reader.file.matrix:
        return Training(reader.file.model, reader.model(assignments), None)
    sweep = reader.sweep(assignments)
    return Training(reader.file.model, sweep.variants[0], sweep)


class _Reader:
    """Makes models from one file, for any values that `--set` or the matrix assigns."""

    def __init__(self, path: Path, site: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
        self._path, self._site, self._flags = path, site, flags
        self._source = read_settings(path)
        self.file = file = self._source.check(ModelFile)
        self._kind = kind = load_model(file.model)
        self._sections: dict[str, type[BaseModel]] = {
            "sampler": create_model("Sampler", __base__=(kind.sampler_settings, SenderCount)),
            "train": create_model("Train", __base__=(kind.train_settings, Layout)),
        }
        written = {"sampler": file.sampler, "train": _known_fields(SenderCount, file.sampler) | file.train}
        # A field of the matrix is a parameter with several values.
        self._written = map_text(lambda text: _FIELD.sub(r"\1params.", text) if file.matrix else text, written)
        self.names = {*file.params, *(name for section in self._sections.values() for name in section.model_fields)}

    def model(self, assignments: Mapping[str, str]) -> Model[Any, Any]:
        kind = self._kind
        sampler, train = (
            self._source.check_section(name, self._values(name, assignments), settings)
            for name, settings in self._sections.items()
        )
        model = kind(
            _extract(kind.sampler_settings, sampler), _extract(kind.train_settings, train), _extract(Layout, train)
        )
        if model.highest_port() > HIGHEST_PORT:
            cause = f"the roles would need ports above {HIGHEST_PORT}"
            raise InputError(cause, "Start at a lower port.", file=self._path)
        return model

    def _values(self, name: str, assignments: Mapping[str, str]) -> dict[str, Any]:
        """Return a section's values before they are validated."""
        settings, written, declared = self._sections[name], self._written[name], self.file.params
        params = declared | {key: _typed_value(declared.get(key), text) for key, text in assignments.items()}
        optional = {key for key, field in settings.model_fields.items() if OPTIONAL in field.metadata}
        implied = {key: f"{{{{ params.{key} }}}}" for key in _known_fields(settings, params) if key not in optional}
        filled = self._source.fill_section(name, {**implied, **written}, params)
        # If a setting's text uses the parameter of the same name, `--set` has already been applied through it.
        assigned = {
            key: filled[key] if re.search(rf"params\.{key}\s*}}}}", str(written.get(key))) else value
            for key, value in _known_fields(settings, assignments).items()
            if not (key in optional and key in declared)
        }
        return filled | _known_fields(settings, self._site) | assigned | _known_fields(settings, self._flags)

    def sweep(self, assignments: Mapping[str, str]) -> Sweep:
        """Make every variant of the matrix. `--set` narrows a field to one value."""
        written = self._source.fill_section("matrix", self.file.matrix, {**self.file.params, **assignments})
        matrix = {field: values if isinstance(values, list) else [values] for field, values in written.items()}
        matrix |= {field: [_typed_value(0, text)] for field, text in assignments.items() if field in matrix}
        marked = {**assignments, **{field: mark(field) for field in matrix}}
        varied = {
            name: {key: value for key, value in self._values(name, marked).items() if fields_in(value)}
            for name in self._sections
        }
        self._check_matrix(matrix, varied)
        texts = [[value if isinstance(value, str) else json.dumps(value) for value in one] for one in matrix.values()]
        variants = [self.model({**assignments, **dict(zip(matrix, row, strict=True))}) for row in product(*texts)]
        return Sweep(matrix, variants, varied)

    def _check_matrix(self, matrix: Mapping[str, list[Any]], varied: Mapping[str, Mapping[str, Any]]) -> None:
        def error(field: str, cause: str, remedy: str) -> InputError:
            return InputError(cause, remedy, file=self._path, place=f"matrix.{field}".rstrip("."))

        for field, values in matrix.items():
            reached = {key for section in varied.values() for key in section if field in fields_in(section[key])}
            if field in FIXED_IN_A_SWEEP or reached & FIXED_IN_A_SWEEP:
                cause = f"all variants have the same {min({field, *reached} & FIXED_IN_A_SWEEP)}"
                raise error(field, cause, "Submit once for each value, with --set.")
            if not reached:
                _check_names([field], self.names, self._path, "matrix")
                raise error(field, "no setting uses this field", f"Write {{{{ item.{field} }}}} in one.")
            if not values:
                raise error(field, "the field has no values", "Give a list of them.")
        if (count := math.prod(map(len, matrix.values()))) > MAX_VARIANTS:
            raise error("", f"{count:,} combinations are over the limit of {MAX_VARIANTS:,}", "Give fewer values.")


def _typed_value(declared: object, text: str) -> Any:
    """Read text from `--set` as a number or a boolean, if the parameter is one and nothing is lost by that."""
    with suppress(ValueError):
        if not isinstance(declared, str) and isinstance(value := json.loads(text), int | float):
            return value if json.dumps(value) == text else text
    return text


def _check_names(names: Iterable[str], known: set[str], path: Path, place: str) -> None:
    for name in set(names) - known:
        close = get_close_matches(name, known, n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(sorted(known))}."
        raise InputError(f"{name!r} is neither a parameter nor a setting", remedy, file=path, place=place)


def _known_fields(settings: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the values whose keys are fields of `settings`."""
    return {key: value for key, value in values.items() if key in settings.model_fields}


def _extract(settings: type[BaseModel], section: BaseModel) -> Any:
    """Build `settings` from its own fields in a section that has more."""
    return settings.model_validate(section.model_dump(include=set(settings.model_fields), exclude_unset=True))


def settings_table(training: Training, engine: TrainingEngine) -> str:
    """Format the effective settings as a table."""
    name, model, sweep = training
    unused = {*engine.ignores, *(() if SAMPLER in model.roles() else ("sender_num",))}
    settings = {"model": name, "engine": engine.name, **model.layout.model_dump(mode="json", exclude=unused)}
    for title, section in (("sampler", model.sampler), ("train", model.train)):
        # Not the section's dump, which leaves out the optional settings that have their default.
        values = to_jsonable_python(dict(section)) | (sweep.templates(title) if sweep else {})
        settings |= {f"{title}.{key}": value for key, value in values.items()}
    settings |= {f"matrix.{field}": values for field, values in sweep.matrix.items()} if sweep else {}
    rows = {"Setting": "Value", **{key: _format_value(value) for key, value in settings.items()}}
    width = max(map(len, rows))
    return "".join(f"{key:<{width}}  {value}\n" for key, value in rows.items())


def _format_value(value: object) -> str:
    if value in (None, "", [], {}):
        return "-"
    return value if isinstance(value, str) else json.dumps(value)

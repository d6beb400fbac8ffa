"""The site profile: which engine, and what each level means there."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ..errors import InputError
from ..names import suggest
from ..registry import engine_class, installed
from .documents import YAML_SUFFIXES, Document, read_document
from .fields import VERSION, Duration, Level, Memory, Model, Name, Positive, ResourceRequest, Text
from .validation import refuse_newer, validate

_SUFFIXES = (*YAML_SUFFIXES, ".json")


def _one_spelling_each(entries: Any) -> Any:
    spellings: dict[str, str] = {}
    for level in entries if isinstance(entries, dict) else ():
        if (first := spellings.setdefault(level.lower(), level)) != level:
            raise ValueError(f"the level {first!r} is given twice, the second time as {level!r}. Remove one.")
    return entries


ByLevel = Annotated[dict[Level, ResourceRequest], BeforeValidator(_one_spelling_each)]


class Levels(Model):
    all: ResourceRequest | None = None
    cpu: ByLevel = Field(default_factory=dict)
    ram: ByLevel = Field(default_factory=dict)
    gpu: ByLevel = Field(default_factory=dict)


class Ceiling(Model):
    """The most that a retry is raised to."""

    memory: Memory | None = None
    time: Duration | None = None


class TrainingSettings(Model):
    """For `submit train`."""

    server_num: Positive | None = None
    worker_num: Positive | None = None
    sender_num: Positive | None = None
    hosts: Positive | None = None
    start_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    log_dir: Text | None = None


class ProfileFile(TrainingSettings):
    version: Positive = VERSION
    engine: Name
    levels: Levels | None = None
    node_types: dict[Name, ResourceRequest] = Field(default_factory=dict)
    ceiling: Ceiling | None = None
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Profile:
    document: Document
    file: ProfileFile

    def with_slots(self, slots: int) -> Profile:
        if "slots" not in engine_class(self.file.engine).Options.__dataclass_fields__:
            cause = f"it is for this machine, but the engine is {self.file.engine}"
            raise InputError(cause, "Leave it out, or add --engine local.", place="--slots")
        return Profile(
            self.document, self.file.model_copy(update={"options": {**(self.file.options or {}), "slots": slots}})
        )


def config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "dag-submitter"


def find_profile(choice: str | os.PathLike[str] | None) -> Profile:
    """`choice` is an engine's name, a profile file, or the name of a profile in the config folder."""
    origin = "--engine" if choice else "SUBMIT_ENGINE"
    name = os.fspath(choice or os.environ.get("SUBMIT_ENGINE", ""))
    if not name:
        return _read_saved("profile") or _plain("local")
    if name.lower() in installed("engine"):
        return _plain(name.lower())
    if os.sep in name or name.lower().endswith(_SUFFIXES) or os.path.isfile(name):
        return read_profile(Path(name))
    if saved := _read_saved(name):
        return saved
    remedy = suggest(name, [*installed("engine"), *(path.stem for path in _saved_profiles())])
    raise InputError(f"{name!r} is neither an engine nor a profile", remedy, place=origin)


def _saved_profiles() -> list[Path]:
    return sorted(path for path in config_folder().glob("*") if path.suffix.lower() in _SUFFIXES)


def _read_saved(name: str) -> Profile | None:
    found = [path for path in _saved_profiles() if path.stem.lower() == name.lower()]
    if len(found) > 1:
        cause = f"both {found[0].name} and {found[1].name} could be the profile {name!r}"
        raise InputError(cause, "Keep one of them, or give its path.", file=config_folder())
    return read_profile(found[0]) if found else None


def _plain(engine: str) -> Profile:
    return Profile(Document({"engine": engine}, "--engine"), ProfileFile.model_construct(engine=engine))


def read_profile(path: Path) -> Profile:
    document = read_document(path)
    refuse_newer(document)
    file = validate(ProfileFile, document.data, document)
    engine = file.engine.lower()
    if engine not in installed("engine"):
        raise document.error(["engine"], f"unknown engine {file.engine!r}", suggest(engine, installed("engine")))
    return Profile(document, file.model_copy(update={"engine": engine}))

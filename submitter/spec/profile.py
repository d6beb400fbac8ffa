"""Finds and reads the site profile, which names the engine and says what resources each level stands for."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from ..errors import InputError
from ..names import suggest
from ..registry import engine_class, installed
from .documents import YAML_SUFFIXES, Document, read_document
from .fields import (
    FORMAT_VERSION,
    LEVELS,
    Count,
    Duration,
    Level,
    Memory,
    Model,
    Name,
    Positive,
    Queues,
    ResourceRequest,
    Text,
    Texts,
    Word,
    Words,
    as_boolean,
    as_list,
)
from .validation import check_version, validate

_SUFFIXES = (*YAML_SUFFIXES, ".json")
_BUILT_IN_LEVELS = {
    "all": {"slots": 1},
    "cpu": {"normal": {"slots": [1, 2]}, "intensive": {"slots": [2, 4]}},
    "ram": {
        "normal": {"slots": [1, 2], "memory": "1G"},
        "intensive": {"slots": [2, 4], "memory": "4G"},
        "extreme": {"slots": [2, 4], "memory": "16G"},
    },
    "gpu": {"normal": {"gpus": 1}},
}


def _refuse_duplicate_levels(entries: Any) -> Any:
    spellings: dict[str, str] = {}
    for level in entries if isinstance(entries, dict) else ():
        if (first := spellings.setdefault(level.lower(), level)) != level:
            raise ValueError(f"the level {first!r} is given twice, the second time as {level!r}. Remove one.")
    return entries


ByLevel = Annotated[dict[Level, ResourceRequest], BeforeValidator(_refuse_duplicate_levels)]


class Levels(Model):
    all: ResourceRequest | None = None
    cpu: ByLevel = Field(default_factory=dict)
    ram: ByLevel = Field(default_factory=dict)
    gpu: ByLevel = Field(default_factory=dict)

    def merged(self, cpu: str, ram: str, gpu: str) -> dict[str, Any]:
        """Return the resources for a node with these three levels."""
        gpu_entry = _entry(self.gpu, gpu, lowest="none" if gpu == "none" else "normal")
        gpu_entry = gpu_entry or _entry(built_in_levels().gpu, gpu)
        merged: dict[str, Any] = {}
        for entry in filter(None, (self.all, _entry(self.cpu, cpu), _entry(self.ram, ram), gpu_entry)):
            for key, value in entry.specified().items():
                merged[key] = _merge(merged[key], value) if key in merged else value
        return merged


@cache
def built_in_levels() -> Levels:
    return Levels.model_validate(_BUILT_IN_LEVELS)


def _entry(entries: dict[Any, ResourceRequest], level: str, lowest: str = "none") -> ResourceRequest | None:
    """Return the entry for a level or, if it has none, for the nearest lower level that has one."""
    candidates = LEVELS[LEVELS.index(lowest) : LEVELS.index(level) + 1]
    return next((entries[candidate] for candidate in reversed(candidates) if candidate in entries), None)


def _merge(first: Any, second: Any) -> Any:
    if isinstance(first, tuple):
        return max(first[0], second[0]), max(first[1], second[1])
    if isinstance(first, list):
        return first + second
    # Two queues cannot be merged, so the later and more specific entry wins.
    return second if isinstance(first, str) else max(first, second)


class NodeType(ResourceRequest):
    """What the profile sets for the nodes of one `type`."""

    retries: Count | None = None

    def specified(self) -> dict[str, Any]:
        return {name: value for name, value in super().specified().items() if name != "retries"}


class Ceiling(Model):
    """The upper limits for a retry that asks for more memory or time."""

    memory: Memory | None = None
    time: Duration | None = None


class JobLimits(Model):
    """The most that one job may ask for."""

    time: Duration | None = None
    slots: Positive | None = None
    memory: Memory | None = None


class QueueEntry(JobLimits):
    """A queue that nodes are sent to if they fit it."""

    gpus: Count = 0
    min_gpus: Count = 0
    features: Words | None = None
    """Those that its hosts have. Without this key, any feature is assumed to be there."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Node options, such as a QOS, that jobs need in this queue."""


class FollowUpOptions(Model):
    """The profile's settings for follow-up jobs."""

    queue: Queues | None = None
    qos: Name | None = None
    account: Name | None = None
    time: Duration | None = None
    memory: Memory | None = None
    gpus: Count | None = None
    directives: Texts | None = None
    setup: Texts | None = None


class BundleSettings(Model):
    """The most that one bundle may ask for, and how many may be queued or running at once."""

    slots: Positive = 16
    time: Duration = 3600
    memory: Memory | None = None
    gpus: Count | None = None
    max_jobs: Positive = 4


def _as_bundle_settings(value: Any) -> Any:
    if value is None or isinstance(value, (dict, list)):
        return value
    try:
        return {} if as_boolean(value) else None
    except ValueError:
        raise ValueError(
            f"{value!r} is neither true, false nor a mapping. Write true, or {{slots: 16, time: 1h}}."
        ) from None


# No error here repeats the value, because an address is a secret.
def _as_webhook(value: Any) -> str:
    url = value.strip() if isinstance(value, str) else ""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        raise ValueError("it is not a web address. Give one address that starts with https:// or http://")
    return url


def _as_mail_address(value: Any) -> str | None:
    with suppress(ValueError):
        return "" if value is not None and as_boolean(value) else None
    text = ",".join(str(entry).strip() for entry in as_list(value)).replace(", ", ",")
    # A directive cannot quote every character, and some mail programs are run by a shell.
    if not all(re.fullmatch(r"\w[\w.+=-]*(@\w[\w.-]*)?", one, re.ASCII) for one in text.split(",")):
        raise ValueError("it is not a mail address. Write it like ada@example.org, or true for your own at the site.")
    return text


MailAddress = Annotated[str | None, BeforeValidator(_as_mail_address, json_schema_input_type=str | bool | list[str])]


class NotifySettings(Model):
    """Who hears of a run's first failure and of its end."""

    events: Annotated[list[Literal["failure", "end"]], BeforeValidator(as_list)] = Field(["failure", "end"])
    webhook: Annotated[str, BeforeValidator(_as_webhook)] | None = Field(None, repr=False)
    mail: MailAddress = Field(None, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _check_form(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not value.keys() <= cls.model_fields.keys():
            raise ValueError("it takes the keys webhook, mail and events. Write it like {webhook: URL, events: [end]}.")
        if not all(event in ("failure", "end") for event in as_list(value.get("events"))):
            raise ValueError("`events` names something unknown. Give failure, end, or a list of both.")
        if not value.keys() & {"webhook", "mail"}:
            raise ValueError("it names nobody to tell. Add `webhook` or `mail`.")
        return value


class CommonOptions(Model):
    """The options of every cluster engine that can be written in several ways."""

    queue: Queues | None = None
    follow_up: FollowUpOptions | None = None


class TrainingSettings(Model):
    """The profile's settings for `submit train`."""

    server_num: Positive | None = None
    worker_num: Positive | None = None
    sender_num: Positive | None = None
    hosts: Positive | None = None
    start_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    log_dir: Text | None = None


class ProfileFile(TrainingSettings):
    version: Positive = FORMAT_VERSION
    engine: Name
    levels: Levels | None = None
    node_types: dict[Name, NodeType] = Field(default_factory=dict)
    ceiling: Ceiling | None = None
    queues: dict[Word, QueueEntry] | None = None
    qos_limits: dict[Name, JobLimits] | None = None
    default_time: Duration | None = None
    bundle: Annotated[
        BundleSettings | None, BeforeValidator(_as_bundle_settings, json_schema_input_type=BundleSettings | bool | None)
    ] = None
    notify: NotifySettings | None = None
    options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Profile:
    document: Document
    file: ProfileFile

    def with_slots(self, slots: int) -> Profile:
        if "slots" not in engine_class(self.file.engine).Options.__dataclass_fields__:
            cause = f"it applies only to local runs, but the engine is {self.file.engine}"
            raise InputError(cause, "Leave it out, or add --engine local.", place="--slots")
        options = {**(self.file.options or {}), "slots": slots}
        return Profile(self.document, self.file.model_copy(update={"options": options}))

    def with_bundles(self, is_wanted: bool) -> Profile:
        bundle = (self.file.bundle or BundleSettings()) if is_wanted else None
        return Profile(self.document, self.file.model_copy(update={"bundle": bundle}))


def config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "dag-submitter"


def find_profile(choice: str | os.PathLike[str] | None) -> Profile:
    """Load the profile for `choice`: an engine's name, a file, or the name of a profile in the config folder."""
    origin = "--engine" if choice else "SUBMIT_ENGINE"
    name = os.fspath(choice or os.environ.get("SUBMIT_ENGINE", ""))
    if not name:
        return _read_saved("profile") or _default_profile("local")
    if name.lower() in installed("engine"):
        return _default_profile(name.lower())
    if os.sep in name or name.lower().endswith(_SUFFIXES) or os.path.isfile(name):
        return read_profile(Path(name))
    if saved := _read_saved(name):
        return saved
    remedy = suggest(name, [*installed("engine"), *(path.stem for path in _saved_profiles())])
    raise InputError(f"{name!r} is neither an engine nor a profile", remedy, place=origin)


def _saved_profiles() -> list[Path]:
    """List the user's profiles, and then those that the site has installed for everyone."""
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    folders = dict.fromkeys([config_folder(), *(Path(path, "dag-submitter") for path in shared if os.path.isabs(path))])
    return [path for folder in folders for path in sorted(folder.glob("*")) if path.suffix.lower() in _SUFFIXES]


def _read_saved(name: str) -> Profile | None:
    found = [path for path in _saved_profiles() if path.stem.lower() == name.lower()]
    if len(found) > 1 and found[0].parent == found[1].parent:
        cause = f"both {found[0].name} and {found[1].name} could be the profile {name!r}"
        raise InputError(cause, "Keep one of them, or give its path.", file=found[0].parent)
    return read_profile(found[0]) if found else None


def _default_profile(engine: str) -> Profile:
    return Profile(Document({"engine": engine}, "--engine"), ProfileFile.model_construct(engine=engine))


def read_profile(path: Path) -> Profile:
    return check_profile(read_document(path))


def check_profile(document: Document) -> Profile:
    check_version(document)
    file = validate(ProfileFile, document.data, document)
    engine = file.engine.lower()
    if engine not in installed("engine"):
        raise document.error(["engine"], f"unknown engine {file.engine!r}", suggest(engine, installed("engine")))
    return Profile(document, file.model_copy(update={"engine": engine}))

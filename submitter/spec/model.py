"""The pipeline file."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator

from .fields import (
    VERSION,
    Count,
    Level,
    Model,
    Name,
    Positive,
    ResourceRequest,
    Text,
    Texts,
    as_count,
    as_list,
    as_text,
)
from .frames import Frames
from .text import MAX_ITEMS

MAX_RANKS = 10_000
MAX_CHARACTERS_IN_AN_ARGUMENT = 128 << 10


def _as_frames(value: Any) -> Frames:
    return Frames.parse(",".join(map(as_text, as_list(value))))


def _as_arguments(value: Any) -> Any:
    """No key or text may hold what a command line cannot."""
    if isinstance(value, dict):
        return {as_text(key): _as_arguments(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_as_arguments(entry) for entry in value]
    return as_text(value) if isinstance(value, str) else value


def _as_command(value: Any) -> str | list[str]:
    command = [as_text(word) for word in value] if isinstance(value, (list, tuple)) else as_text(value)
    if not (command.strip() if isinstance(command, str) else command and command[0]):
        raise ValueError("the command is empty. Give a shell line, or a list of arguments.")
    if max(map(len, as_list(command))) > MAX_CHARACTERS_IN_AN_ARGUMENT:
        raise ValueError("the command is over the system's limit of 128 KB for one argument. Move it into a script.")
    return command


def _as_pack(value: Any) -> int | str:
    text = as_text(value).lower()
    if text != "auto" and not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise ValueError(f'{value!r} is not a pack size. Give a number from 1, or "auto".')
    return text if text == "auto" else int(text)


def _as_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"{name!r} cannot name an environment variable. Use letters, digits and underscores.")
    return name


def _as_role_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][\w-]{0,39}", name, re.ASCII):
        raise ValueError(f"{name!r} cannot name a role. Use up to 40 letters, digits, hyphens and underscores.")
    return name


Command = Annotated[
    str | list[str],
    PlainValidator(_as_command),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": ["string", "number", "boolean"]}}),
]
Pack = Annotated[
    int | Literal["auto"],
    PlainValidator(_as_pack),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"const": "auto"}]}),
]

MAX_CHUNKS = 10_000_000


class ChunkRule(Model):
    count: Count | None = None
    size: Count | None = None
    """With `block`: divides 0..size into ranges."""
    block: Positive | None = None
    items: Texts | None = None
    frame_ranges: Annotated[Frames, PlainValidator(_as_frames, json_schema_input_type=Texts)] | None = Field(
        None, alias="frames"
    )
    """Such as `1001-1100x2`, ends included."""
    source: Text | None = Field(None, alias="from")
    """A file with one item a line, read when the prerequisites have finished."""

    @property
    def frames(self) -> list[str] | None:
        return self.frame_ranges.items() if self.frame_ranges else None

    @property
    def total(self) -> int:
        """At most this many chunks, or one where that is known only at run time."""
        if self.size is not None and self.block:
            return -(-self.size // self.block)
        if self.frame_ranges:
            return self.frame_ranges.count()
        if self.items is not None:
            return len(self.items)
        return 1 if self.count is None else self.count

    @model_validator(mode="after")
    def _one_form(self) -> ChunkRule:
        forms = (self.count, self.size, self.items, self.frame_ranges, self.source)
        if sum(form is not None for form in forms) != 1 or (self.size is None) != (self.block is None):
            raise ValueError("chunks take one form. Give a count, size with block, items, frames or from.")
        if len(self.items or ()) > MAX_ITEMS:
            raise ValueError(f"that is over the limit of {MAX_ITEMS:,} items. Give each chunk several of them.")
        if self.total > MAX_CHUNKS:
            raise ValueError(f"that is over the limit of {MAX_CHUNKS:,} chunks. Use larger blocks.")
        return self


def _as_chunk_rule(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return {"items": value}
    return value if isinstance(value, dict) else {"count": value}


class Work(Model):
    """The keys that a node and a role share."""

    command: Command | None = None
    """A list is run directly. A string is run by bash with errexit and pipefail."""
    stage: Name | None = None
    """Instead of `command`: a registered Python stage."""
    args: Annotated[dict[str, Any], AfterValidator(_as_arguments)] = Field(default_factory=dict)
    """The stage's arguments."""
    cpu: Level = "normal"
    ram: Level = "normal"
    gpu: Level = "none"
    resources: ResourceRequest | None = None
    """Overrides what the levels give."""
    env: dict[Annotated[str, AfterValidator(_as_variable)], Text] = Field(default_factory=dict)
    setup: Texts = Field(default_factory=list)
    """Shell lines run first."""
    wrapper: Command | None = None
    """An argument prefix, such as a container runtime."""


class RoleEntry(Work):
    """What it leaves out of the levels, `resources`, `env`, `setup` and `wrapper`, it takes from its node."""

    count: Annotated[Positive, Field(le=MAX_RANKS)] = 1
    service: bool = False
    """It is stopped once the other roles finish."""

    def under(self, node: Node) -> Node:
        own = Node.model_construct(**{key: getattr(self, key) for key in self.model_fields_set - {"count", "service"}})
        return own.over(node.model_copy(update={"roles": {}, "outputs": []}))


class Node(Work):
    roles: dict[Annotated[str, AfterValidator(_as_role_name)], RoleEntry] = Field(default_factory=dict)
    """Instead of `command`: processes that run at the same time."""
    needs: Texts = Field(default_factory=list)
    """Wait for every task of these nodes."""
    needs_each: Texts = Field(default_factory=list)
    """Chunk i waits only for chunk i of these nodes."""
    type: Name | None = None
    """A kind of work, whose resources a profile's `node_types` can set."""
    chunks: (
        Annotated[ChunkRule, BeforeValidator(_as_chunk_rule, json_schema_input_type=ChunkRule | int | list[Any])] | None
    ) = None
    pack: Pack = 1
    """Chunks run per scheduler job."""
    retries: Count = 0
    """Further attempts after a failure."""
    inputs: Texts = Field(default_factory=list)
    """Files, folders or globs, made outside the pipeline, whose change makes the node run again."""
    outputs: Texts = Field(default_factory=list)
    """Files that must exist for a task to count as a success, and to be reused."""
    reuse: bool = True
    """False runs the node every time."""
    max_parallel: Positive | None = None
    """Most chunks at once."""
    priority: Annotated[int, Field(ge=-10_000, le=10_000), BeforeValidator(as_count)] = 0
    """Among ready work, higher goes first."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Engine options for this node, such as an account."""

    def over(self, defaults: Node) -> Node:
        """This node, with the defaults for what it leaves out. Mappings are merged key by key."""
        left_out = defaults.model_fields_set - self.model_fields_set
        if self.command is not None or self.stage is not None or self.roles:
            left_out -= {"command", "stage", "roles"}
        inherited = {key: getattr(defaults, key) for key in left_out}
        if defaults.env:
            inherited["env"] = defaults.env | self.env
        if defaults.options:
            inherited["options"] = defaults.options | self.options
        if self.resources and defaults.resources:
            inherited["resources"] = defaults.resources.model_copy(update=self.resources.given())
        return self.model_copy(update=inherited)


class Edge(Model):
    prerequisite: Text = Field(alias="from")
    dependent: Text = Field(alias="to")


class PipelineFile(Model):
    """A graph of work for dag-submitter."""

    schema_address: str | None = Field(None, alias="$schema")
    version: Positive = VERSION
    name: Name | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    """Values for `{{ params.NAME }}`, which `--set` can change."""
    defaults: Node | None = None
    """Node keys applied to every node."""
    nodes: dict[Name, Node]
    edges: Annotated[list[Edge], Field(fail_fast=True), BeforeValidator(as_list)] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    """Anything. It is kept with the run."""
    final_command: Command | None = Field(None, alias="finally")
    """An idempotent command run after success, failure or cancel, with the status JSON as its input."""

"""The pipeline file."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator

from ..runner.chunks import MOST_CHUNKS
from .fields import Count, Level, Model, Name, Positive, ResourceRequest, Text, Texts, as_count, as_text

VERSION = 1
MOST_RANKS = 10_000
_FRAMES = re.compile(r"(-?\d{1,12})(?:\s*-\s*(-?\d{1,12})(?:\s*x\s*(\d{1,12}))?)?", re.ASCII)


def parse_frames(text: str) -> list[str]:
    """`1001-1100x2,1200`. Both ends are included, and `0001-0100` keeps its padding."""
    spans = []
    for part in text.split(","):
        if not (match := _FRAMES.fullmatch(part.strip())):
            raise ValueError(f"{part.strip()!r} is not a frame range. Write it like 1001-1100, 1-99x2 or 5,7,20-30.")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or step < 1:
            raise ValueError(f"{part.strip()!r} holds no frames. Put the lower end first, with a step of 1 or more.")
        spans.append((range(first, last + 1, step), len(match[1]) if match[1].startswith("0") else 0))
    if sum(len(span) for span, _ in spans) > MOST_CHUNKS:
        raise ValueError(f"that is over the limit of {MOST_CHUNKS:,} chunks. Use size and block.")
    return list(dict.fromkeys(str(frame).zfill(width) for span, width in spans for frame in span))


def _as_command(value: Any) -> str | list[str]:
    command = [as_text(word) for word in value] if isinstance(value, (list, tuple)) else as_text(value)
    if not (command.strip() if isinstance(command, str) else command and command[0]):
        raise ValueError("the command is empty. Give a shell line, or a list of arguments.")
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


class ChunkRule(Model):
    count: Count | None = None
    size: Count | None = None
    """With `block`: divides 0..size into ranges."""
    block: Positive | None = None
    items: Texts | None = None
    frames: (
        Annotated[list[str], PlainValidator(lambda v: parse_frames(as_text(v)), json_schema_input_type=str)] | None
    ) = None
    """Such as `1001-1100x2`, ends included."""
    source: Text | None = Field(None, alias="from")
    """A file with one item a line, read when the prerequisites have finished."""

    @model_validator(mode="after")
    def _one_form(self) -> ChunkRule:
        forms = (self.count, self.size, self.items, self.frames, self.source)
        if sum(form is not None for form in forms) != 1 or (self.size is None) != (self.block is None):
            raise ValueError("chunks take one form. Give a count, size with block, items, frames or from.")
        if (self.count or -(-(self.size or 0) // (self.block or 1))) > MOST_CHUNKS:
            raise ValueError(f"that is over the limit of {MOST_CHUNKS:,} chunks. Use larger blocks.")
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
    args: dict[str, Any] = Field(default_factory=dict)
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

    count: Annotated[Positive, Field(le=MOST_RANKS)] = 1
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
        inherited = {key: getattr(defaults, key) for key in defaults.model_fields_set - self.model_fields_set}
        if self.command is not None or self.stage is not None or self.roles:
            inherited.pop("command", None)
            inherited.pop("stage", None)
            inherited.pop("roles", None)
        for key in ("env", "options"):
            inherited[key] = {**getattr(defaults, key), **getattr(self, key)}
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
    edges: list[Edge] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    """Anything. It is kept with the run."""
    final_command: Command | None = Field(None, alias="finally")
    """An idempotent command run after success, failure or cancel, with the status JSON as its input."""

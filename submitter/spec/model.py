"""The pydantic models of a pipeline file. The docstrings of their fields go into the JSON Schema."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator

from . import fields
from .fields import Count, Level, Model, Name, Positive, Priority, ResourceRequest, Text, Texts, as_list, as_text
from .text import MAX_CHUNKS, MAX_ITEMS, is_too_long

MAX_RANKS = 10_000
_FRAME_RANGE = re.compile(r"(-?\d{1,12})(?:\s*-\s*(-?\d{1,12})(?:\s*[xX]\s*(\d{1,12}))?)?", re.ASCII)
_TOO_MANY_FRAMES = f"that is over the limit of {MAX_ITEMS:,} items. Use size and block."


@dataclass(frozen=True)
class Frames:
    """Frame numbers such as `1001-1100x2,1200`. They are kept as ranges, so that they are cheap to count."""

    spans: tuple[tuple[range, int], ...]
    """Each range, and the number of digits that its frames are padded to."""

    @classmethod
    def parse(cls, text: str) -> Frames:
        """Parse the text, or raise ValueError. Both ends are included, and `0001-0100` keeps its padding."""
        if text.count(",") >= MAX_ITEMS:
            raise ValueError(_TOO_MANY_FRAMES)
        frames = cls(tuple(_parse_frame_range(part.strip()) for part in text.split(",")))
        if frames.count() > MAX_ITEMS:
            raise ValueError(_TOO_MANY_FRAMES)
        return frames

    def count(self) -> int:
        """Count the frames. One that is in two ranges counts twice."""
        return sum(len(span) for span, _ in self.spans)

    def items(self) -> list[str]:
        return list(dict.fromkeys(str(frame).zfill(width) for span, width in self.spans for frame in span))


def _parse_frame_range(text: str) -> tuple[range, int]:
    if not (match := _FRAME_RANGE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a frame range. Write it like 1001-1100, 1-99x2 or 5,7,20-30.")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first or step < 1:
        raise ValueError(f"{text!r} holds no frames. Put the lower end first, with a step of 1 or more.")
    return range(first, last + 1, step), len(match[1]) if match[1].startswith(("0", "-0")) else 0


def _as_frames(value: Any) -> Frames:
    return Frames.parse(",".join(map(as_text, as_list(value))))


def _as_arguments(value: Any) -> Any:
    """Check that every key and string of a stage's arguments can be passed on a command line."""
    if isinstance(value, dict):
        return {as_text(key): _as_arguments(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_as_arguments(entry) for entry in value]
    return as_text(value) if isinstance(value, str) else value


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


_ENV_KEY = fields.matching(r"[A-Za-z_]\w*", "cannot name an environment variable. Use letters, digits and underscores.")
_ROLE = fields.matching(
    r"[A-Za-z][\w-]{0,39}", "cannot name a role. Use up to 40 letters, digits, hyphens and underscores."
)
FrameRanges = Annotated[Frames, PlainValidator(_as_frames, json_schema_input_type=Texts)]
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
    """How a node is divided into chunks."""

    count: Count | None = None
    size: Count | None = None
    """The range from 0 to `size` is divided into chunks of `block`."""
    block: Positive | None = None
    items: Texts | None = None
    frame_ranges: FrameRanges | None = Field(None, alias="frames")
    """Frame ranges such as `1001-1100x2`. Both ends are included."""
    source: Text | None = Field(None, alias="from")
    """A file with one item on each line. It is read when the prerequisites have finished."""

    @property
    def frames(self) -> list[str] | None:
        return self.frame_ranges.items() if self.frame_ranges else None

    @property
    def total(self) -> int:
        """The number of chunks, or 1 if it is known only at run time. Overlapping frames count twice."""
        if self.size is not None and self.block:
            return -(-self.size // self.block)
        if self.frame_ranges:
            return self.frame_ranges.count()
        if self.items is not None:
            return len(self.items)
        return 1 if self.count is None else self.count

    @model_validator(mode="after")
    def _check(self) -> ChunkRule:
        forms = (self.count, self.size, self.items, self.frame_ranges, self.source)
        if sum(form is not None for form in forms) != 1 or (self.size is None) != (self.block is None):
            raise ValueError("chunks must have exactly one form. Give a count, size with block, items, frames or from.")
        if len(self.items or ()) > MAX_ITEMS:
            raise ValueError(f"that is over the limit of {MAX_ITEMS:,} items. Give each chunk several of them.")
        if any(map(is_too_long, self.items or ())):
            raise ValueError("an item is over the system's limit of 128 KB. Put it in a file, and use the file's name.")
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
    """A registered Python stage to run instead of a command."""
    args: Annotated[dict[str, Any], AfterValidator(_as_arguments)] = Field(default_factory=dict)
    """The stage's arguments."""
    cpu: Level = "normal"
    ram: Level = "normal"
    gpu: Level = "none"
    resources: ResourceRequest | None = None
    """Resources that override those of the `cpu`, `ram` and `gpu` levels."""
    env: dict[Annotated[str, _ENV_KEY], Text] = Field(default_factory=dict)
    setup: Texts = Field(default_factory=list)
    """Shell lines that run before the command."""
    wrapper: Command | None = None
    """Arguments that are put in front of the command, such as a container runtime."""


class RoleEntry(Work):
    """A role of a node. It inherits the node's levels, `resources`, `env`, `setup` and `wrapper`."""

    count: Annotated[Positive, Field(le=MAX_RANKS)] = 1
    service: bool = False
    """A service is stopped once the other roles finish."""

    def as_node(self, node: Node) -> Node:
        """Return this role as a node of its own, with the settings that it inherits from `node`."""
        own = Node.model_construct(**{key: getattr(self, key) for key in self.model_fields_set - {"count", "service"}})
        return own.with_defaults(node.model_copy(update={"roles": {}, "outputs": []}))


class Node(Work):
    roles: dict[Annotated[str, _ROLE], RoleEntry] = Field(default_factory=dict)
    """Processes that run at the same time, instead of one command."""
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
    """How many chunks run in each scheduler job."""
    retries: Count = 0
    """How many times a failed task is tried again."""
    inputs: Texts = Field(default_factory=list)
    """Files, folders or globs from outside the pipeline. The node runs again when they change."""
    outputs: Texts = Field(default_factory=list)
    """Files, folders or globs that a task must write. They are made again if they go missing or are replaced."""
    keep_outputs: bool = False
    """Leave the `outputs` of earlier tasks in place while a task runs, and accept them if it writes none."""
    publish: dict[Text, Text] = Field(default_factory=dict)
    """Lasting paths, each with the file in the task's folder that is copied there."""
    temporary: bool = False
    """Delete the node's files once its dependents have succeeded."""
    reuse: bool = True
    """Set this to false to run the node every time."""
    max_parallel: Positive | None = None
    """The maximum number of chunks that run at the same time."""
    priority: Priority = 0
    """Among the tasks that are ready, those with a higher priority start first."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Engine options for this node, such as an account."""

    def with_defaults(self, defaults: Node) -> Node:
        """Return this node with the defaults filled in. Mappings are merged key by key."""
        missing = defaults.model_fields_set - self.model_fields_set
        if self.command is not None or self.stage is not None or self.roles:
            missing -= {"command", "stage", "roles"}
        inherited = {key: getattr(defaults, key) for key in missing}
        if defaults.env:
            inherited["env"] = defaults.env | self.env
        if defaults.options:
            inherited["options"] = defaults.options | self.options
        if self.resources and defaults.resources:
            inherited["resources"] = defaults.resources.model_copy(update=self.resources.specified())
        return self.model_copy(update=inherited)


class Edge(Model):
    prerequisite: Text = Field(alias="from")
    dependent: Text = Field(alias="to")


class PipelineFile(Model):
    """A graph of work for dag-submitter."""

    schema_url: str | None = Field(None, alias="$schema")
    version: Positive = fields.FORMAT_VERSION
    name: Name | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    """Values for `{{ params.NAME }}`, which `--set` can change."""
    defaults: Node | None = None
    """Default values for the keys of every node."""
    nodes: dict[Name, Node]
    edges: Annotated[list[Edge], Field(fail_fast=True), BeforeValidator(as_list)] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    """Any data. It is stored with the run."""
    final_command: Command | None = Field(None, alias="finally")
    """A command that runs when the run ends, with the status JSON as its input. It must be safe to run twice."""

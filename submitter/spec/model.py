"""The pydantic models of a pipeline file. The docstrings of their fields go into the JSON Schema."""

from __future__ import annotations

import re
import signal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from . import fields
from .chunk_rules import AnyChunks
from .fields import (
    Count,
    Duration,
    Level,
    Model,
    Name,
    Positive,
    Priority,
    ResourceRequest,
    Text,
    Texts,
    as_list,
    as_text,
)
from .values import NumberText, python_value

MAX_RANKS = 10_000
MAX_MPI_RANKS = 1_000_000
_UNUSABLE_SIGNALS = ("KILL", "STOP", "CHLD")


def _as_arguments(value: Any) -> Any:
    """Check that every key and string of a stage's arguments can be passed on a command line."""
    if isinstance(value, dict) and not python_value(value):
        return {as_text(key): _as_arguments(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_as_arguments(entry) for entry in value]
    return as_text(value) if isinstance(value, str) and not isinstance(value, NumberText) else value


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


def _as_condition(value: Any) -> bool | str | list[str]:
    is_word = not isinstance(value, list) and str(value).strip().lower() in (*fields.TRUE_WORDS, *fields.FALSE_WORDS)
    return fields.as_boolean(value) if is_word else _as_command(value)


def _as_allowance(value: Any) -> str:
    text = as_text(value).replace(" ", "")
    if not re.fullmatch(r"[0-9]{1,9}|(100|[0-9]{1,2}(\.[0-9]{1,6})?)%", text):
        raise ValueError(f'{value!r} is not a number of chunks. Give a whole number, or a share such as "20%".')
    return text


def _as_function(value: Any) -> str | dict[str, Any]:
    if given := python_value(value):
        return given
    module, _, name = (text := as_text(value).strip()).partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise ValueError(f"{text!r} does not name a function. Write it like model:fit, for fit in model.py.")
    return text


def _as_signal(value: Any) -> str:
    name = as_text(value).upper().removeprefix("SIG")
    if f"SIG{name}" not in signal.Signals.__members__ or name in _UNUSABLE_SIGNALS:
        raise ValueError(f"{value!r} is not a signal that a program can act on. Name one such as USR1, USR2 or TERM.")
    return name


def _as_progress_pattern(value: Any) -> str:
    example = r"Write it like '(\d+)%' or 'frame (\d+) of (\d+)', in single quotes in YAML."
    try:
        groups = re.compile(text := as_text(value)).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a regular expression: {error}. {example}") from None
    if groups not in (1, 2):
        cause = f"the pattern has {groups} groups, and needs one for a percentage, or two for done and total"
        raise ValueError(f"{cause}. {'Start the others with (?: in place of (.' if groups else example}")
    return text


_ENV_KEY = fields.matching(r"[A-Za-z_]\w*", "cannot name an environment variable. Use letters, digits and underscores.")
_ROLE = fields.matching(
    r"[A-Za-z][\w-]{0,39}", "cannot name a role. Use up to 40 letters, digits, hyphens and underscores."
)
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


class CheckpointRule(Model):
    signal: Annotated[str, BeforeValidator(_as_signal)] = "USR1"
    before: Duration | None = None
    """How long before its time limit the task gets the signal. The default is 2m, or half of a shorter limit."""
    max: Count = 20
    """How many times it may start again."""


class MpiRule(Model):
    ranks: Annotated[Positive, Field(le=MAX_MPI_RANKS)]
    hosts: Positive = 1
    """The minimum number of hosts to spread the ranks over."""


def _as_checkpoint_rule(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


def _as_mpi_rule(value: Any) -> Any:
    return value if isinstance(value, dict) else {"ranks": value}


class Work(Model):
    """The keys that a node and a role share."""

    command: Command | None = None
    """A list is run directly. A string is run by bash with errexit and pipefail."""
    stage: Name | None = None
    """A registered Python stage to run instead of a command."""
    args: Annotated[dict[str, Any], AfterValidator(_as_arguments)] = Field(default_factory=dict)
    """The arguments of a stage or a function."""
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
        return own.with_defaults(node.model_copy(update={"roles": {}, "outputs": [], "when": True}))


class Node(Work):
    roles: dict[Annotated[str, _ROLE], RoleEntry] = Field(default_factory=dict)
    """Processes that run at the same time, instead of one command."""
    function: Annotated[str | dict[str, Any], PlainValidator(_as_function, json_schema_input_type=str)] | None = None
    """A Python function to call instead of a command, as `module:name`."""
    include: Text | None = None
    """Another pipeline file. Its nodes are added as NODE/NAME."""
    params: dict[str, Any] = Field(default_factory=dict)
    """Values for the included pipeline's parameters."""
    needs: Texts = Field(default_factory=list)
    """Wait for every task of these nodes."""
    needs_each: Texts = Field(default_factory=list)
    """Chunk i waits only for chunk i of these nodes."""
    type: Name | None = None
    """A kind of work, whose resources and retries a profile's `node_types` can set."""
    chunks: AnyChunks | None = None
    pack: Pack = 1
    """How many chunks run in each scheduler job."""
    bundle: bool = True
    """Set this to false to keep the node's tasks out of bundles, in scheduler jobs of their own."""
    batch: Positive | None = None
    """How many neighbouring chunks one process takes, from `{{ batch.first }}` to `{{ batch.last }}`."""
    order: Annotated[Literal["preview", "sequence"], BeforeValidator(lambda value: as_text(value).lower())] = "sequence"
    """With `preview`, the first, last and middle chunk start first."""
    allow_failures: Annotated[str, PlainValidator(_as_allowance, json_schema_input_type=int | str)] = "0"
    """How many chunks may fail for good, as a number or a share such as "20%". Dependents go on without them."""
    when: Annotated[
        bool | str | list[str], PlainValidator(_as_condition, json_schema_input_type=bool | str | list[Any])
    ] = True
    """A boolean, or a command that runs just before each task. False, or exit code 1, skips the task."""
    checkpoint: Annotated[
        CheckpointRule | None, BeforeValidator(_as_checkpoint_rule, json_schema_input_type=CheckpointRule | bool | None)
    ] = None
    """Signal the task before its time limit, and then start it again with its folders kept."""
    mpi: Annotated[MpiRule, BeforeValidator(_as_mpi_rule, json_schema_input_type=MpiRule | int)] | None = None
    """Run the command under MPI with this many ranks, each with the node's levels."""
    progress: Annotated[str, BeforeValidator(_as_progress_pattern)] | None = None
    """A regular expression for a line of the log, with one group (percent) or two (done, total)."""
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

    @property
    def linked_nodes(self) -> list[str]:
        """The nodes that it waits for chunk by chunk."""
        linked = self.chunks.linked_node if self.chunks else None
        return list(dict.fromkeys(self.needs_each if linked is None else [linked, *self.needs_each]))

    def with_defaults(self, defaults: Node) -> Node:
        """Return this node with the defaults filled in. Mappings are merged key by key."""
        missing = defaults.model_fields_set - self.model_fields_set
        if self.command is not None or self.stage is not None or self.roles or self.function:
            missing -= {"command", "stage", "roles", "function"}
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

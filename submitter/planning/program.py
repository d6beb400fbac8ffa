"""A node's compiled command, chunks and roles, and how a task fills in the command. The runner imports this."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..names import slug

if TYPE_CHECKING:
    from ..store.journal import Attempt

Template = Sequence[Any]
"""Literal strings, and one-item lists that name a value: `["-j ", ["slots"]]`."""

TEMPLATE_KEY = "\0"
"""In a stage's arguments, `{TEMPLATE_KEY: template}` stands for text that is known at run time."""

PYTHON = "python"
"""Names the interpreter that runs stages. As a value, it stays out of a node's key."""

SHELL_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
VARIABLES = {
    "out": "SUBMIT_OUT",
    "chunk.out": "SUBMIT_CHUNK_OUT",
    "chunk.index": "SUBMIT_CHUNK",
    "chunk.count": "SUBMIT_CHUNKS",
    "chunk.start": "SUBMIT_START",
    "chunk.stop": "SUBMIT_STOP",
    "chunk.item": "SUBMIT_ITEM",
    "slots": "SUBMIT_SLOTS",
    "gpus": "SUBMIT_GPUS",
    "memory_mb": "SUBMIT_MEMORY_MB",
    "attempt": "SUBMIT_ATTEMPT",
}
_CHUNK_NAMES = ("chunk.out", "chunk.index", "chunk.start", "chunk.stop", "chunk.item")


class Chunks(NamedTuple):
    """How a node's work is divided: by count, into blocks of a size, or by item."""

    total: int
    size: int | None = None
    block: int = 1
    items: Sequence[str] | None = None
    repeats: Mapping[str, int] | None = None
    """For an item that is listed more than once: which occurrence this index is."""

    @classmethod
    def of_items(cls, items: Sequence[str]) -> Chunks:
        seen: dict[str, int] = {}
        repeats = {}
        for index, item in enumerate(items):
            seen[item] = seen.get(item, 0) + 1
            if seen[item] > 1:
                repeats[str(index)] = seen[item]
        return cls(len(items), items=items, repeats=repeats)

    def span(self, index: int) -> tuple[int, int]:
        start = index * self.block
        return start, start + 1 if self.size is None else min(start + self.block, self.size)

    def identity(self, index: int) -> str:
        """Name the chunk and its folder. An item has the same name in every run, wherever it is in the list."""
        if self.items is None:
            return str(index)
        from hashlib import sha256

        item, repeat = self.items[index], (self.repeats or {}).get(str(index))
        name = f"{slug(item)}-{sha256(item.encode(errors='surrogateescape')).hexdigest()[:12]}"
        return f"{name}-{repeat}" if repeat else name


def split_into_packs(chunks: Sequence[int], pack: int) -> list[list[int]]:
    """Group chunks into array elements. Boundaries are multiples of `pack`, so equally packed nodes line up."""
    packs: dict[int, list[int]] = {}
    for chunk in chunks:
        packs.setdefault(chunk // pack, []).append(chunk)
    return list(packs.values())


class Program(NamedTuple):
    argv: Sequence[Template]
    env: Mapping[str, Template]
    outputs: Sequence[Template]
    uses: Sequence[str]
    """The placeholders that it reads."""
    stage_args: Any = None
    roles: Sequence[Any] = ()
    """Instead of `argv`: rows of `Role`."""
    shortcut: Sequence[Template] = ()
    """If `argv` is a shell that only starts one program: that program's arguments, to start it directly."""
    text: Template = ()
    """For `submit why`: a shell command that has placeholders, as it was written. Parameters are not filled in."""
    publish: Sequence[Sequence[Template]] = ()
    """Pairs of a destination and a source."""
    kept_outputs: Sequence[int] = ()
    """Positions in `outputs` of those that are left in place while the command runs."""
    unrecorded_outputs: Sequence[int] = ()
    """Positions of those that other nodes write too. They only have to exist."""
    foreign_outputs: Sequence[Template] = ()
    """Other nodes' outputs that lie in one of this node's output folders."""


class NodeManifest(NamedTuple):
    """All that a runner needs to know of a node."""

    number: int
    name: str
    program: Program
    chunks: Chunks
    paths: Mapping[str, str]
    """The values of `out`, of each `nodes.X.out`, and of the interpreter."""

    @classmethod
    def from_json(cls, row: Sequence[Any]) -> NodeManifest:
        return cls(row[0], row[1], Program(*row[2]), Chunks(*row[3]), row[4])

    def chunk_values(self, index: int) -> dict[str, str]:
        values = {**self.paths, **chunk_values(self.chunks, index)}
        if "chunk.out" in self.program.uses:
            values["chunk.out"] = f"{values['out']}/{self.chunks.identity(index)}"
        return values

    def result_values(self, index: int, attempt: Attempt) -> dict[str, str]:
        """The values with which a finished attempt ran."""
        grant = {"slots": attempt.slots, "gpus": attempt.gpus, "memory_mb": attempt.memory_mb}
        return self.chunk_values(index) | {n: str(value) for n, value in (*grant.items(), ("attempt", attempt.number))}


def chunk_values(chunks: Chunks, index: int) -> dict[str, str]:
    start, stop = chunks.span(index)
    values = {
        "chunk.index": str(index),
        "chunk.count": str(chunks.total),
        "chunk.start": str(start),
        "chunk.stop": str(stop),
    }
    if chunks.items is not None:
        values["chunk.item"] = chunks.items[index]
    return values


def nodes_named(placeholders: Iterable[str]) -> list[str]:
    """The nodes that `nodes.X.out` placeholders name."""
    return sorted(name[len("nodes.") : -len(".out")] for name in placeholders if name.startswith("nodes."))


def render(template: Template, values: Mapping[str, str]) -> str:
    return "".join([part if isinstance(part, str) else values[part[0]] for part in template])


def is_per_chunk(template: Template) -> bool:
    """Whether the template gives each chunk a text of its own."""
    return any(not isinstance(part, str) and part[0] in _CHUNK_NAMES for part in template)


def is_in_own_folder(template: Template) -> bool:
    return bool(template) and template[0] in (["out"], ["chunk.out"])


def render_args(args: Any, values: Mapping[str, str]) -> Any:
    if isinstance(args, list):
        return [render_args(entry, values) for entry in args]
    if not isinstance(args, dict):
        return args
    if TEMPLATE_KEY in args:
        return render(args[TEMPLATE_KEY], values)
    return {key: render_args(entry, values) for key, entry in args.items()}


def command_line(program: Program, values: Mapping[str, str]) -> list[str]:
    argv = [render(word, values) for word in program.argv]
    if program.stage_args is not None:
        argv.append(json.dumps(render_args(program.stage_args, values)))
    return argv


def task_variables(node: NodeManifest, values: Mapping[str, str]) -> dict[str, str]:
    """The variables that a task adds to the environment that it inherits."""
    env = dict.fromkeys(THREAD_VARIABLES, values["slots"])
    env.update({variable: values[name] for name, variable in VARIABLES.items() if name in values})
    env["SUBMIT_NODE"] = node.name
    env.update({name: _env_value(name, template, values) for name, template in node.program.env.items()})
    return env


def _env_value(name: str, template: Template, values: Mapping[str, str]) -> str:
    """Render a variable. It can extend its own value, and a search path's entries can start with `~` or a variable."""

    def replace(match: re.Match[str]) -> str:
        used, text, (start, end) = match[1] or match[2], match.string, match.span()
        starts_entry = text[start - 1 : start] in ("", ":") and text[end : end + 1] in ("", ":", "/")
        if used == name:
            return os.environ.get(name) or "\0"
        return os.environ.get(used, match[0]) if name.endswith("PATH") and starts_entry else match[0]

    def expand(text: str) -> str:
        if name.endswith("PATH") and "~" in text:
            text = re.sub(r"(?:^|(?<=:))~(?=/)", lambda _: os.path.expanduser("~"), text)
        return SHELL_VARIABLE.sub(replace, text) if "$" in text else text

    value = render([expand(part) if isinstance(part, str) else part for part in template], values)
    # Its own value was empty, and an empty entry in a search path would stand for the current folder.
    return re.sub(":\0|\0:?", "", value) if "\0" in value else value


class Role(NamedTuple):
    name: str
    ranks: int
    service: bool
    program: Any
    slots: int = 1
    gpus: int = 0
    memory_mb: int = 0


def spread(roles: Sequence[Role], hosts: int) -> list[list[tuple[Role, int]]]:
    """Spread the roles' ranks over hosts. The most demanding go first, each to the least loaded host."""
    members = [(role, rank) for role in roles for rank in range(role.ranks)]
    shares: list[list[tuple[Role, int]]] = [[] for _ in range(hosts)]
    loads = [[0, 0, 0] for _ in range(hosts)]
    for role, rank in sorted(members, key=lambda member: (-member[0].gpus, -member[0].slots, -member[0].memory_mb)):
        host = min(range(hosts), key=lambda index: loads[index][0 if role.gpus else 1 :])
        shares[host].append((role, rank))
        loads[host] = [sum(pair) for pair in zip(loads[host], (role.gpus, role.slots, role.memory_mb), strict=True)]
    return shares

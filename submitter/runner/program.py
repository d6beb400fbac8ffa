"""A node's command, compiled at planning, and how a task fills it in."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .chunks import Chunks

Template = Sequence[Any]
"""Literal strings, and one-item lists that name a value: `["-j ", ["slots"]]`."""

TEMPLATE_KEY = "\0"
"""In a stage's arguments, `{TEMPLATE_KEY: template}` stands for text that is known at run time."""

PYTHON = "python"
"""Names the interpreter that runs stages. As a value, it stays out of a node's key."""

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
    """Where `argv` is a shell that only starts one program: that program's own words."""


class NodeOrder(NamedTuple):
    """All that a runner needs to know of a node."""

    number: int
    name: str
    program: Program
    chunks: Chunks
    paths: Mapping[str, str]
    """The values of `out`, of each `nodes.X.out`, and of the interpreter."""

    @classmethod
    def from_json(cls, row: Sequence[Any]) -> NodeOrder:
        return cls(row[0], row[1], Program(*row[2]), Chunks(*row[3]), row[4])

    def chunk_values(self, index: int) -> dict[str, str]:
        values = {**self.paths, **chunk_values(self.chunks, index)}
        if "chunk.out" in self.program.uses:
            values["chunk.out"] = f"{values['out']}/{self.chunks.identity(index)}"
        return values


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
    """The X of each `nodes.X.out`."""
    return sorted(name[len("nodes.") : -len(".out")] for name in placeholders if name.startswith("nodes."))


def render(template: Template, values: Mapping[str, str]) -> str:
    return "".join([part if isinstance(part, str) else values[part[0]] for part in template])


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


def task_variables(order: NodeOrder, values: Mapping[str, str]) -> dict[str, str]:
    """What a task adds to the environment that it inherits."""
    env = dict.fromkeys(THREAD_VARIABLES, values["slots"])
    env.update({variable: values[name] for name, variable in VARIABLES.items() if name in values})
    env["SUBMIT_NODE"] = order.name
    env.update({name: render(template, values) for name, template in order.program.env.items()})
    return env

"""A node's compiled command and roles, and how a task fills in the command. The runner imports this."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .chunks import FROM_FOLDER, Chunks, chunk_values, frame_of, step_between

if TYPE_CHECKING:
    from ..store.journal import Attempt

Template = Sequence[Any]
"""Literal strings, and one-item lists that name a value: `["-j ", ["slots"]]`."""

TEMPLATE_KEY = "\0"
"""In a stage's arguments, `{TEMPLATE_KEY: template}` stands for text that is known at run time."""

PICKLE_KEY, RESULT_KEY = "\0pickle", "\0result"
"""In a function's arguments, these stand for a pickled value by its digest, and for a node's value by its name."""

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
_CHUNK_NAMES = ("chunk.out", "chunk.index", "chunk.start", "chunk.stop", "chunk.item", "item.", FROM_FOLDER)
BASH_OPTIONS = ("-e", "-o", "pipefail", "-c")
RESULT_PICKLE, RESULT_JSON = "result.pickle", "result.json"
"""The files in which a function's task leaves its return value."""

# With a node's name, these stand for `nodes.X.chunk.out`, `.outs` and `.outs_file`. Node names can hold dots.
PARTNER, OUTS, OUTS_FILE = "partner:", "outs:", "outs_file:"
LAUNCHER = "mpi.launcher"


def is_word_list(name: str) -> bool:
    """Whether a placeholder stands for several words. Its value is made by `join_words`."""
    return name.startswith(OUTS) or name in ("batch.items", LAUNCHER)


def join_words(words: Iterable[str]) -> str:
    return "".join([f"{word}\0" for word in words])


def split_words(value: str) -> list[str]:
    return value.split("\0")[:-1]


class Batch(NamedTuple):
    size: int
    shared: Sequence[str]
    """The placeholders on which the chunks of one batch must agree."""


class Checkpoint(NamedTuple):
    signal: str
    before_s: int
    max_restarts: int


class Mpi(NamedTuple):
    """The amounts are for each rank."""

    ranks: int
    slots: int = 1
    gpus: int = 0
    memory_mb: int = 0
    launcher: Sequence[str] = ()
    """The profile's, which replaces the engine's."""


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
    fields: Sequence[str] = ()
    """The fields that the work reads, and so the ones that its result depends on."""
    folder: str = ""
    """For a node of an included pipeline: where it runs, from the main pipeline's folder."""
    when: Sequence[Template] = ()
    batch: Any = None
    """A row of `Batch`, as the next two are of `Checkpoint` and `Mpi`."""
    checkpoint: Any = None
    mpi: Any = None
    call: Any = None
    """For a Python function: what `submitter.calls` needs to call it."""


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
        values = {**self.paths, **chunk_values(self.chunks, index, self.program.folder)}
        if self.program.call:
            values["fields"] = json.dumps(self.chunks.fields_of(index))
        if "chunk.out" in self.program.uses:
            values["chunk.out"] = f"{values['out']}/{self.chunks.identity(index)}"
        return values

    def result_values(self, index: int, attempt: Attempt) -> dict[str, str]:
        """The values with which a finished attempt ran."""
        grant = {"slots": attempt.slots, "gpus": attempt.gpus, "memory_mb": attempt.memory_mb}
        return self.chunk_values(index) | {n: str(value) for n, value in (*grant.items(), ("attempt", attempt.number))}


def batch_values(members: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """The `batch` placeholders for one process, from the values of its chunks."""
    frames = list(map(frame_of, members))
    step = step_between(*frames[:2]) if frames[1:] else None
    ends = {"batch.first": frames[0], "batch.last": frames[-1]}
    return {**ends, "batch.step": str(step or 1), "batch.items": join_words(frames)}


def placeholders_in(templates: Iterable[Template]) -> list[str]:
    return [part[0] for template in templates for part in template if not isinstance(part, str)]


def nodes_named(placeholders: Iterable[str]) -> list[str]:
    """The nodes that `nodes.X.out` placeholders name."""
    return sorted(name[len("nodes.") : -len(".out")] for name in placeholders if name.startswith("nodes."))


def render(template: Template, values: Mapping[str, str]) -> str:
    return "".join([part if isinstance(part, str) else values[part[0]] for part in template])


def is_per_chunk(template: Template) -> bool:
    """Whether the template gives each chunk a text of its own."""
    return any(not isinstance(part, str) and part[0].startswith(_CHUNK_NAMES) for part in template)


def is_in_own_folder(template: Template) -> bool:
    return bool(template) and template[0] in (["out"], ["chunk.out"])


def render_args(args: Any, values: Mapping[str, str]) -> Any:
    if isinstance(args, list):
        return [render_args(entry, values) for entry in args]
    if not isinstance(args, dict):
        return args
    if TEMPLATE_KEY in args:
        words = render_words(args[TEMPLATE_KEY], values)
        return words if any(map(is_word_list, placeholders_in([args[TEMPLATE_KEY]]))) else words[0]
    return {key: render_args(entry, values) for key, entry in args.items()}


def render_words(template: Template, values: Mapping[str, str]) -> list[str]:
    """Fill in one argument. It is repeated for each entry of a word list, or within it if it is a shell script.

    In a script, a list is the part `[name, before, after]`, with the shell text that is joined to it.
    """
    pieces: list[str] = []
    for index, part in enumerate(template):
        if isinstance(part, str) or not is_word_list(part[0]):
            pieces.append(part if isinstance(part, str) else values[part[0]])
        elif len(part) == 1:
            before, after = "".join(pieces), render(template[index + 1 :], values)
            return [before + word + after for word in split_words(values[part[0]])]
        else:
            quoted = (word.replace("'", "'\\''") for word in split_words(values[part[0]]))
            pieces.append(" ".join([f"{part[1]}'{word}'{part[2]}" for word in quoted]))
    return ["".join(pieces)]


def render_command(argv: Sequence[Template], values: Mapping[str, str]) -> list[str]:
    return [word for template in argv for word in render_words(template, values)]


def command_line(program: Program, values: Mapping[str, str]) -> list[str]:
    argv = render_command(program.argv, values)
    if program.checkpoint:
        # Our shells outlive the signal and wait. A trap, because programs would inherit an ignored signal.
        trap, options = f"trap : {Checkpoint(*program.checkpoint).signal}; ", list(BASH_OPTIONS)
        argv = [trap + word if argv[max(0, index - 4) : index] == options else word for index, word in enumerate(argv)]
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

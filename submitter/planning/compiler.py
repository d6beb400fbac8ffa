"""Compiles a pipeline's text, such as commands and paths, into templates that the runner fills in."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..errors import InputError
from ..names import suggest
from ..spec.fields import as_text
from ..spec.model import Node
from ..spec.placeholders import (
    LITERAL_BRACES,
    Placeholder,
    as_list_if_due,
    param_text,
    param_value,
    scan,
    whole_param,
)
from ..spec.reader import ValidPipeline
from ..spec.text import is_too_long
from ..spec.values import Place, ScopedText
from . import paths, shell
from .chunks import FROM_FOLDER
from .program import (
    BASH_OPTIONS,
    OUTS,
    OUTS_FILE,
    PARTNER,
    SHELL_VARIABLE,
    TEMPLATE_KEY,
    VARIABLES,
    Template,
    is_word_list,
    nodes_named,
    placeholders_in,
)

BASH: Sequence[Template] = [[word] for word in ("bash", *BASH_OPTIONS)]
BATCH_PLACEHOLDERS = ("batch.first", "batch.last", "batch.step", "batch.items")
_OF_NODES = {".chunk.out": PARTNER, ".outs": OUTS, ".outs_file": OUTS_FILE}
_NAMES_BY_VARIABLE = {variable: name for name, variable in VARIABLES.items()}
_VARIABLE = re.compile(r"\bSUBMIT_[A-Z_]+")
T = TypeVar("T")


def as_written(name: str) -> str:
    """Spell a placeholder as a pipeline does, for a message."""
    spelt = (f"nodes.{name.removeprefix(kind)}{end}" for end, kind in _OF_NODES.items() if name.startswith(kind))
    return f"{{{{ {next(spelt, name.removeprefix(FROM_FOLDER))} }}}}"


class Compiler:
    """Compiles the text at one place of a pipeline, and records which placeholders it uses."""

    def __init__(self, pipeline: ValidPipeline, place: Place) -> None:
        self.pipeline, self._full_place = pipeline, place
        self.scope, self.place = pipeline.locate(place)
        self.placeholders: set[str] = set()
        self.params: set[str] = set()
        self._uses: set[str] = set()  # the placeholders, and values read through SUBMIT_ variables or by a stage
        self.in_paths: dict[str, bool] = {}
        """The item placeholders that follow a slash, each with whether that is in one of the task's own folders."""
        self.pickles: dict[str, str] = {}
        self.missing_module: str | None = None

    def error(self, key: Place, cause: str, remedy: str) -> InputError:
        """Make an error at `key`, which is a path below this compiler's place."""
        return self.scope.document.error([*self.place, *key], cause, remedy)

    def convert(self, key: Place, function: Callable[..., T], *args: Any) -> T:
        return self.scope.document.convert([*self.place, *key], function, *args)

    def use(self, placeholder: str) -> None:
        self.placeholders.add(placeholder)
        self._uses.add(placeholder)

    @property
    def used_nodes(self) -> list[str]:
        """The nodes whose folders it names."""
        linked = (name.partition(":")[2] for name in self.placeholders if name.startswith(tuple(_OF_NODES.values())))
        return [*nodes_named(self.placeholders), *sorted(linked)]

    def paths(self, texts: Sequence[str], key: Place, node: Node) -> list[Template]:
        """Compile a list of paths. A list parameter on its own becomes several."""
        templates: list[Template] = []
        for text in texts:
            if isinstance(values := as_list_if_due(self._whole_param(text)), list):
                templates += [[self.convert(key, as_text, value)] for value in values]
            else:
                templates.append(self._path(text, key, node))
        return list(map(self._from_folder, templates))

    def _from_folder(self, path: Template) -> Template:
        """Make a relative path of an included pipeline start from the main pipeline's folder."""
        if not self.scope.folder or not any(path):
            return path
        first, *rest = path
        if isinstance(first, str):
            return (
                path
                if first.startswith(("/", "~", "$"))
                else [os.path.join(paths.escape(self.scope.folder), first), *rest]
            )
        is_folder = first[0] in ("out", "chunk.out") or first[0].startswith("nodes.")
        return path if is_folder else [[FROM_FOLDER + first[0]], *rest]

    def _path(self, text: str, key: Place, node: Node) -> Template:
        """Compile a path. The variables that only the task has are filled in here, and the rest when it is used."""

        def replace(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            placeholder = _NAMES_BY_VARIABLE.get(name)
            return f"{{{{ {placeholder} }}}}" if placeholder else node.env.get(name, match[0])

        template = self.template(SHELL_VARIABLE.sub(replace, text) if "$" in text else text, key)
        for name in placeholders_in([template]):
            if name.startswith(("batch.", *_OF_NODES.values())):
                remedy = (
                    "Name the file by {{ item.FIELD }} or {{ chunk.item }}, and use 'needs' for other nodes' files."
                )
                raise self.error(key, f"{as_written(name)} has no value here", remedy)
        return template

    def command(self, command: str | list[str], key: Place) -> list[Template]:
        if isinstance(command, str):
            return self._bash([(key, command)])
        return [template for word in command for template in self._words(word, key)]

    def _words(self, text: str, key: Place) -> list[Template]:
        """Compile one word of a list. A list parameter on its own becomes several words."""
        if not isinstance(values := self._whole_param(text), list):
            return [self._passed_text(text, key)]
        return [[self._within_limit(self.convert(key, as_text, value), key)] for value in values]

    def _whole_param(self, text: str) -> Any:
        if (name := whole_param(text)) is None or (name := self.scope.prefix + name) not in self.pipeline.params:
            return None
        self.params.add(name)
        return self.pipeline.params[name]

    def _param_name(self, placeholder: str) -> str | None:
        return self.scope.prefix + placeholder.removeprefix("params.") if placeholder.startswith("params.") else None

    def _local_params(self, prefix: str) -> dict[str, Any]:
        params = self.pipeline.params
        return {n.removeprefix(prefix): params[n] for n in params if n.startswith(prefix)} if prefix else params

    def _passed_text(self, text: str, key: Place, prefix: str = "") -> Template:
        """Compile text that a program gets as one argument or variable."""
        template = self.template(text, key)
        self._within_limit(prefix + "".join(part for part in template if isinstance(part, str)), key)
        if sum(map(is_word_list, placeholders_in([template]))) > 1:
            raise self.error(key, "two placeholders that stand for several words are joined", "Separate them.")
        return template

    def _within_limit(self, text: str, key: Place) -> str:
        if is_too_long(text):
            cause = "a value is over the system's limit of 128 KB for one argument or variable"
            raise self.error(key, cause, "Put it in a file, and pass the file's name.")
        return text

    def template(self, text: str, key: Place, prefix: str | None = None) -> Template:
        """Compile text. `prefix` is that of the pipeline in which it is written, if that is not this node's."""
        parts = self._scan(text, key)
        values = (self._value(part, key, prefix) if isinstance(part, Placeholder) else [part] for part in parts)
        return [part for value in values for part in value if part != ""]

    def _scan(self, text: str, key: Place) -> list[str | Placeholder]:
        if "SUBMIT_" in text:
            self._uses.update(filter(None, map(_NAMES_BY_VARIABLE.get, _VARIABLE.findall(text))))
        if "{{" not in text:
            return [text]
        parts = self.convert(key, lambda: list(scan(text)))
        if "item" in text:
            self._note_paths(parts)
        return parts

    def _note_paths(self, parts: Sequence[str | Placeholder]) -> None:
        is_in_path = is_in_own_folder = False
        for part in parts:
            if isinstance(part, str):
                *earlier, word = re.split(r"[\s;|&<>=]", part)
                is_in_path, is_in_own_folder = (
                    "/" in word or (is_in_path and not earlier),
                    is_in_own_folder and not earlier,
                )
            elif part.name in ("out", "chunk.out"):
                is_in_own_folder = True
            elif is_in_path and part.name.startswith(("item.", "chunk.item")):
                self.in_paths[part.name] = is_in_own_folder or self.in_paths.get(part.name, False)

    def _value(self, placeholder: Placeholder, key: Place, prefix: str | None = None) -> Template:
        """Return a parameter's text, or `[name]` for a value that is known only at run time."""
        name, prefix = placeholder.name, self.scope.prefix if prefix is None else prefix
        if name.startswith("params."):
            self.params.add(prefix + (name := name.removeprefix("params.")))
            if isinstance(value := self.pipeline.params.get(prefix + name), ScopedText):
                return self.template(value, key, value.scope)
            return [self._within_limit(self.convert(key, param_text, name, self._local_params(prefix)), key)]
        if name.startswith("nodes.") and name.endswith((".out", *_OF_NODES)):
            name = self._of_node(name.removeprefix("nodes."), prefix, key)
        elif name not in VARIABLES and name not in BATCH_PLACEHOLDERS and not re.match(r"item\..", name):
            known = [*VARIABLES, *BATCH_PLACEHOLDERS, *(f"params.{param}" for param in self._local_params(prefix))]
            known += [f"nodes.{node.removeprefix(prefix)}.out" for node in self.pipeline.nodes]
            raise self.error(key, f"unknown placeholder {{{{ {name} }}}}", f"{suggest(name, known)} {LITERAL_BRACES}")
        self.use(name)
        return [[name]]

    def _of_node(self, text: str, prefix: str, key: Place) -> str:
        """Give the full name of `X.out` and its kin. A node that is named `a.chunk` wins over the chunk of `a`."""
        nodes = self.pipeline.nodes
        if text.endswith(".out") and (node := prefix + text.removesuffix(".out")) in nodes:
            return f"nodes.{node}.out"
        end = next((end for end in _OF_NODES if text.endswith(end)), ".out")
        if (node := prefix + (name := text.removesuffix(end))) not in nodes:
            known = (other.removeprefix(prefix) for other in self.pipeline.includes.get(node, nodes))
            raise self.error(key, f"unknown node {name!r}", suggest(name, known))
        return _OF_NODES[end] + node

    def _bash(self, lines: Sequence[tuple[Place, str]]) -> list[Template]:
        """Compile lines into a bash command that gets the placeholders' values as its arguments."""
        pieces, numbers = [], []
        values: dict[str, tuple[int, Template]] = {}
        word_lists: dict[int, str] = {}
        for key, line in lines:
            for part in self._scan(line, key):
                if isinstance(part, Placeholder):
                    names = list(filter(is_word_list, placeholders_in([value := self._value(part, key)])))
                    if names and len(value) > 1:
                        raise self.error(
                            key, f"text is joined to {as_written(names[0])} in a parameter", "Join it here."
                        )
                    if names:
                        word_lists[number := -1 - len(word_lists)] = names[0]
                    numbers.append(number if names else values.setdefault(part.name, (len(values) + 1, value))[0])
                pieces.append(shell.MARKER if isinstance(part, Placeholder) else part)
            pieces.append("\n")
        first, rest = "".join(pieces[:-1]), list[Any]()
        if numbers:
            first, *rest = self.convert(lines[-1][0], shell.reference_values, first, numbers, word_lists)
        if values:
            assignments = " ".join(f"{shell.variable(number)}=${{{number}}}" for number, _ in values.values())
            first = f"{assignments}; shift {len(values)}; {first}"
        return [*BASH, [first, *rest], ["bash"], *[template for _, template in values.values()]]

    def argument(self, text: str, place: Place) -> Any:
        """Compile text in `args` or `resources`. A parameter on its own keeps its type."""
        if (name := whole_param(text)) is not None and not isinstance(self._whole_param(text), ScopedText):
            return self.convert(place, param_value, name, self._local_params(self.scope.prefix))
        template = self.template(text, place)
        return "".join(template) if all(isinstance(part, str) for part in template) else {TEMPLATE_KEY: template}

"""Compiles a node's command, stage, environment and paths into templates that the runner fills in."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..errors import InputError
from ..interpreter import module_command
from ..names import suggest
from ..registry import load_stage
from ..spec.fields import as_text
from ..spec.model import Node
from ..spec.placeholders import (
    LITERAL_BRACES,
    Placeholder,
    as_list_if_due,
    map_strings,
    param_text,
    param_value,
    scan,
    whole_param,
)
from ..spec.reader import ValidPipeline
from ..spec.text import is_too_long
from ..spec.validation import validate
from ..spec.values import Place
from . import shell
from .program import PYTHON, SHELL_VARIABLE, TEMPLATE_KEY, VARIABLES, Program, Role, Template, nodes_named, render_args

BASH: Sequence[Template] = [["bash"], ["-e"], ["-o"], ["pipefail"], ["-c"]]
_NAMES_BY_VARIABLE = {variable: name for name, variable in VARIABLES.items()}
_VARIABLE = re.compile(r"\bSUBMIT_[A-Z_]+")
T = TypeVar("T")


class Compiler:
    """Compiles the text at one place of a pipeline, and records which placeholders it uses."""

    def __init__(self, pipeline: ValidPipeline, place: Place) -> None:
        self._pipeline, self._place = pipeline, place
        self.placeholders: set[str] = set()
        self.params: set[str] = set()
        self._uses: set[str] = set()  # the placeholders, and values read through SUBMIT_ variables or by a stage
        self.stage_version: str | None = None

    def error(self, key: Place, cause: str, remedy: str) -> InputError:
        """Make an error at `key`, which is a path below this compiler's place."""
        return self._pipeline.document.error([*self._place, *key], cause, remedy)

    def _convert(self, key: Place, function: Callable[..., T], *args: Any) -> T:
        return self._pipeline.document.convert([*self._place, *key], function, *args)

    @property
    def used_nodes(self) -> list[str]:
        return nodes_named(self.placeholders)

    def program(self, node: Node) -> Program:
        if node.roles:
            return self._with_roles(node)
        stage_args = None
        setup = [(["setup"], line) for line in node.setup]
        if node.stage is not None:
            stage_args = self._stage_args(node.stage, node.args)
            argv: list[Template] = [[[PYTHON]], *([word] for word in module_command("", "submitter.stage")[1:])]
            argv.append([node.stage])
        elif isinstance(node.command, str) and not node.wrapper:
            # Use one shell for both, so that the command can call functions that the setup lines define.
            argv = self._bash([*setup, (["command"], node.command)])
        else:
            argv = self.command(node.command or [], ["command"])
        if node.wrapper:
            argv = [*self._wrapper(node.wrapper), *argv]
        if node.setup and (node.wrapper or not isinstance(node.command, str)):
            argv = [*self._bash([*setup, (["setup"], 'exec "$@"')]), *argv]
        env = {name: self._passed_text(text, ["env", name], f"{name}=") for name, text in node.env.items()}
        is_bare_line = isinstance(node.command, str) and not node.setup and not node.wrapper
        shortcut = self._shortcut(str(node.command)) if is_bare_line else []
        is_rewritten = isinstance(node.command, str) and "{{" in node.command and not node.wrapper
        text = self._as_written([*node.setup, str(node.command)]) if is_rewritten else ()
        program = Program(argv, env, [], sorted(self._uses), stage_args, shortcut=shortcut, text=text)
        return self._with_files(program, node)

    def _as_written(self, lines: list[str]) -> Template:
        parts = self._scan("\n".join(lines), ["command"])
        return [[part.name] if isinstance(part, Placeholder) else part for part in parts]

    def _with_files(self, program: Program, node: Node) -> Program:
        if not node.outputs and not node.publish:
            return program
        outputs = self.paths(node.outputs, ["outputs"], node)
        publish = [[self._path(text, ["publish", pair[0]], node) for text in pair] for pair in node.publish.items()]
        kept = list(range(len(outputs))) if node.keep_outputs else []
        return program._replace(outputs=outputs, publish=publish, kept_outputs=kept, uses=sorted(self._uses))

    def paths(self, texts: Sequence[str], key: Place, node: Node) -> list[Template]:
        """Compile a list of paths. A list parameter on its own becomes several."""
        templates: list[Template] = []
        for text in texts:
            if isinstance(values := as_list_if_due(self._whole_param(text)), list):
                templates += [[self._convert(key, as_text, value)] for value in values]
            else:
                templates.append(self._path(text, key, node))
        return templates

    def _path(self, text: str, key: Place, node: Node) -> Template:
        """Compile a path. The variables that only the task has are filled in here, and the rest when it is used."""

        def replace(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            placeholder = _NAMES_BY_VARIABLE.get(name)
            return f"{{{{ {placeholder} }}}}" if placeholder else node.env.get(name, match[0])

        return self.template(SHELL_VARIABLE.sub(replace, text) if "$" in text else text, key)

    def _shortcut(self, line: str) -> list[Template]:
        """Compile a line into words that the runner can start without a shell, or return [] if it needs one."""
        if "{{" not in line:
            return [[word] for word in shell.split_simple_command(line)]
        parts = self._scan(line, ["command"])
        values = iter([self._value(part, ["command"]) for part in parts if isinstance(part, Placeholder)])
        marked = "".join(shell.MARKER if isinstance(part, Placeholder) else part for part in parts)
        pieces = (word.split(shell.MARKER) for word in shell.split_simple_command(marked))
        return [[first, *(part for text in rest for part in (next(values), text))] for first, *rest in pieces]

    def _with_roles(self, node: Node) -> Program:
        roles, versions = [], []
        for name, entry in node.roles.items():
            compiler = Compiler(self._pipeline, [*self._place, "roles", name])
            roles.append(Role(name, entry.count, entry.service, compiler.program(entry.as_node(node))))
            self.placeholders |= compiler.placeholders
            self.params |= compiler.params
            self._uses |= compiler._uses
            versions.append(compiler.stage_version or "")
        self.stage_version = ",".join(versions)
        return self._with_files(Program([], {}, [], sorted(self._uses), roles=roles), node)

    def command(self, command: str | list[str], key: Place) -> list[Template]:
        if isinstance(command, str):
            return self._bash([(key, command)])
        return [template for word in command for template in self._words(word, key)]

    def _words(self, text: str, key: Place) -> list[Template]:
        """Compile one word of a list. A list parameter on its own becomes several words."""
        if not isinstance(values := self._whole_param(text), list):
            return [self._passed_text(text, key)]
        return [[self._within_limit(self._convert(key, as_text, value), key)] for value in values]

    def _whole_param(self, text: str) -> Any:
        if (name := whole_param(text)) in self._pipeline.params:
            self.params.add(name)
        return self._pipeline.params.get(name or "")

    def _passed_text(self, text: str, key: Place, prefix: str = "") -> Template:
        """Compile text that a program gets as one argument or variable."""
        template = self.template(text, key)
        self._within_limit(prefix + "".join(part for part in template if isinstance(part, str)), key)
        return template

    def _within_limit(self, text: str, key: Place) -> str:
        if is_too_long(text):
            cause = "a value is over the system's limit of 128 KB for one argument or variable"
            raise self.error(key, cause, "Put it in a file, and pass the file's name.")
        return text

    def template(self, text: str, key: Place) -> Template:
        parts = (self._value(part, key) if isinstance(part, Placeholder) else part for part in self._scan(text, key))
        return [part for part in parts if part != ""]

    def _scan(self, text: str, key: Place) -> list[str | Placeholder]:
        if "SUBMIT_" in text:
            self._uses.update(filter(None, map(_NAMES_BY_VARIABLE.get, _VARIABLE.findall(text))))
        if "{{" not in text:
            return [text]
        return self._convert(key, lambda: list(scan(text)))

    def _value(self, placeholder: Placeholder, key: Place) -> str | list[str]:
        """Return a parameter's text, or `[name]` for a value that is known only at run time."""
        name = placeholder.name
        if name.startswith("params."):
            self.params.add(name := name.removeprefix("params."))
            return self._within_limit(self._convert(key, param_text, name, self._pipeline.params), key)
        if match := re.fullmatch(r"nodes\.(.+)\.out", name):
            if match[1] not in self._pipeline.nodes:
                raise self.error(key, f"unknown node {match[1]!r}", suggest(match[1], self._pipeline.nodes))
        elif name not in VARIABLES:
            known = [*VARIABLES, *(f"params.{param}" for param in self._pipeline.params)]
            known += [f"nodes.{node}.out" for node in self._pipeline.nodes]
            raise self.error(key, f"unknown placeholder {{{{ {name} }}}}", f"{suggest(name, known)} {LITERAL_BRACES}")
        self.placeholders.add(name)
        self._uses.add(name)
        return [name]

    def _bash(self, lines: Sequence[tuple[Place, str]]) -> list[Template]:
        """Compile lines into a bash command that gets the placeholders' values as its arguments."""
        pieces, numbers = [], []
        values: dict[str, tuple[int, Template]] = {}
        for key, line in lines:
            for part in self._scan(line, key):
                if isinstance(part, Placeholder):
                    numbers.append(values.setdefault(part.name, (len(values) + 1, [self._value(part, key)]))[0])
                pieces.append(shell.MARKER if isinstance(part, Placeholder) else part)
            pieces.append("\n")
        script = "".join(pieces[:-1])
        if values:
            assignments = " ".join(f"{shell.variable(number)}=${{{number}}}" for number, _ in values.values())
            script = self._convert(lines[-1][0], shell.reference_values, script, numbers)
            script = f"{assignments}; shift {len(values)}; {script}"
        return [*BASH, [script], ["bash"], *[template for _, template in values.values()]]

    def _wrapper(self, wrapper: str | list[str]) -> list[Template]:
        if isinstance(wrapper, list):
            return self.command(wrapper, ["wrapper"])
        try:
            shlex.split(wrapper)
        except ValueError as error:
            raise self.error(["wrapper"], str(error).lower(), "Write the wrapper as a list.") from None
        return self._bash([(["wrapper"], f'exec {wrapper.strip()} "$@"')])

    def _stage_args(self, name: str, args: dict[str, Any]) -> Any:
        try:
            stage = load_stage(name)
        except InputError as error:
            raise self.error(["stage"], error.cause, error.remedy) from None
        if missing := stage.missing_modules():
            raise self.error(["stage"], f"the stage {name!r} needs {', '.join(missing)}", stage.install_hint)
        self.stage_version = stage.version
        compiled = map_strings(self._argument, args, ["args"])
        samples = {used: "/folder" if used.endswith("out") else "1" for used in self.placeholders}
        validate(stage.args, render_args(compiled, samples), self._pipeline.document, [*self._place, "args"])
        self._within_limit(json.dumps(compiled), ["args"])
        self._uses.update(stage.uses)
        return compiled

    def _argument(self, text: str, place: Place) -> Any:
        if (name := whole_param(text)) is not None:
            self.params.add(name)
            return self._convert(place, param_value, name, self._pipeline.params)
        template = self.template(text, place)
        return "".join(template) if all(isinstance(part, str) for part in template) else {TEMPLATE_KEY: template}

"""Compiles a node's command, stage, environment and paths into templates that the runner fills in."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from ..interpreter import module_command
from ..names import suggest
from ..spec.documents import Place
from ..spec.fields import as_text
from ..spec.model import Node
from ..spec.placeholders import LITERAL_BRACES, Placeholder, param_text, param_value, scan, whole_param
from ..spec.reader import ValidPipeline
from ..spec.validation import cause_and_remedy, validate
from . import shell
from .plain_command import plain_words
from .program import PYTHON, TEMPLATE_KEY, VARIABLES, Program, Role, Template, nodes_named, render_args

BASH: Sequence[Template] = [["bash"], ["-e"], ["-o"], ["pipefail"], ["-c"]]
_NAMES_BY_VARIABLE = {variable: name for name, variable in VARIABLES.items()}
_VARIABLE = re.compile(r"\bSUBMIT_[A-Z_]+")


class Compiler:
    """Compiles the text at one place of a pipeline, and notes which placeholders it uses."""

    def __init__(self, pipeline: ValidPipeline, place: Place) -> None:
        self._pipeline, self._place = pipeline, place
        self.placeholders: set[str] = set()
        self._read_otherwise: set[str] = set()
        self.stage_version: str | None = None

    def error(self, key: str | Place, cause: str, remedy: str) -> InputError:
        return self._pipeline.document.error([*self._place, *([key] if isinstance(key, str) else key)], cause, remedy)

    @property
    def used_nodes(self) -> list[str]:
        return nodes_named(self.placeholders)

    def program(self, node: Node) -> Program:
        if node.roles:
            return self._with_roles(node)
        stage_args = None
        if node.stage is not None:
            stage_args = self._stage_args(node.stage, node.args)
            argv: list[Template] = [[[PYTHON]], *([word] for word in module_command("", "submitter.stage")[1:])]
            argv.append([node.stage])
        elif isinstance(node.command, str) and not node.wrapper:
            # One shell, so that the functions which the set-up defines are there for the command.
            argv = self._bash([*(("setup", line) for line in node.setup), ("command", node.command)])
        else:
            argv = self.command(node.command or [], "command")
        if node.wrapper:
            argv = [*self._wrapper(node.wrapper), *argv]
        if node.setup and (node.wrapper or not isinstance(node.command, str)):
            argv = [*self._bash([*(("setup", line) for line in node.setup), ("setup", 'exec "$@"')]), *argv]
        env = {name: self.template(text, ["env", name]) for name, text in node.env.items()}
        outputs = [self.template(text, "outputs") for text in node.outputs]
        is_bare_line = isinstance(node.command, str) and not node.setup and not node.wrapper
        shortcut = self._shortcut(str(node.command)) if is_bare_line else []
        return Program(argv, env, outputs, self._uses, stage_args, shortcut=shortcut)

    @property
    def _uses(self) -> list[str]:
        return sorted(self.placeholders | self._read_otherwise)

    def _shortcut(self, line: str) -> list[Template]:
        if "{{" not in line:
            return [[word] for word in plain_words(line)]
        parts = self._scan(line, "command")
        values = iter([self._value(part, "command") for part in parts if isinstance(part, Placeholder)])
        words = plain_words("".join(shell.HOLE if isinstance(part, Placeholder) else part for part in parts))
        pieces = (word.split(shell.HOLE) for word in words)
        return [[first, *(part for text in rest for part in (next(values), text))] for first, *rest in pieces]

    def _with_roles(self, node: Node) -> Program:
        roles, versions = [], []
        for name, entry in node.roles.items():
            compiler = Compiler(self._pipeline, [*self._place, "roles", name])
            roles.append(Role(name, entry.count, entry.service, compiler.program(entry.under(node))))
            self.placeholders |= compiler.placeholders
            self._read_otherwise |= compiler._read_otherwise
            versions.append(compiler.stage_version or "")
        self.stage_version = ",".join(versions)
        outputs = [self.template(text, "outputs") for text in node.outputs]
        return Program([], {}, outputs, self._uses, roles=roles)

    def command(self, command: str | list[str], key: str | Place) -> list[Template]:
        if isinstance(command, str):
            return self._bash([(key, command)])
        return [template for word in command for template in self.words(word, key)]

    def words(self, text: str, key: str | Place) -> list[Template]:
        """One word, or several where a list parameter stands alone."""
        values = self._pipeline.params.get(whole_param(text) or "")
        if not isinstance(values, list):
            return [self.template(text, key)]
        try:
            return [[as_text(value)] for value in values]
        except ValueError as error:
            raise self.error(key, *cause_and_remedy(error)) from None

    def template(self, text: str, key: str | Place) -> Template:
        parts = (self._value(part, key) if isinstance(part, Placeholder) else part for part in self._scan(text, key))
        return [part for part in parts if part != ""]

    def _scan(self, text: str, key: str | Place) -> list[str | Placeholder]:
        if "SUBMIT_" in text:
            self._read_otherwise.update(filter(None, map(_NAMES_BY_VARIABLE.get, _VARIABLE.findall(text))))
        if "{{" not in text:
            return [text]
        try:
            return list(scan(text))
        except ValueError as error:
            raise self.error(key, *cause_and_remedy(error)) from None

    def _value(self, placeholder: Placeholder, key: str | Place) -> str | list[str]:
        name = placeholder.name
        if name.startswith("params."):
            try:
                return param_text(name.removeprefix("params."), self._pipeline.params)
            except ValueError as error:
                raise self.error(key, *cause_and_remedy(error)) from None
        if match := re.fullmatch(r"nodes\.(.+)\.out", name):
            if match[1] not in self._pipeline.nodes:
                raise self.error(key, f"unknown node {match[1]!r}", suggest(match[1], self._pipeline.nodes))
        elif name not in VARIABLES:
            known = [*VARIABLES, *(f"params.{param}" for param in self._pipeline.params)]
            known += [f"nodes.{node}.out" for node in self._pipeline.nodes]
            raise self.error(key, f"unknown placeholder {{{{ {name} }}}}", f"{suggest(name, known)} {LITERAL_BRACES}")
        self.placeholders.add(name)
        return [name]

    def _bash(self, lines: Sequence[tuple[str | Place, str]]) -> list[Template]:
        pieces, numbers = [], []
        values: dict[str, tuple[int, Template]] = {}
        for key, line in lines:
            for part in self._scan(line, key):
                if isinstance(part, Placeholder):
                    numbers.append(values.setdefault(part.name, (len(values) + 1, [self._value(part, key)]))[0])
                pieces.append(shell.HOLE if isinstance(part, Placeholder) else part)
            pieces.append("\n")
        script = "".join(pieces[:-1])
        if values:
            assignments = " ".join(f"{shell.variable(number)}=${{{number}}}" for number, _ in values.values())
            try:
                script = f"{assignments}; shift {len(values)}; {shell.reference_values(script, numbers)}"
            except ValueError as error:
                raise self.error(lines[-1][0], *cause_and_remedy(error)) from None
        return [*BASH, [script], ["bash"], *[template for _, template in values.values()]]

    def _wrapper(self, wrapper: str | list[str]) -> list[Template]:
        if isinstance(wrapper, list):
            return self.command(wrapper, "wrapper")
        try:
            shlex.split(wrapper)
        except ValueError as error:
            raise self.error("wrapper", str(error).lower(), "Write the wrapper as a list.") from None
        return self._bash([("wrapper", f'exec {wrapper.strip()} "$@"')])

    def _stage_args(self, name: str, args: dict[str, Any]) -> Any:
        from ..registry import load_stage

        try:
            stage = load_stage(name)
        except InputError as error:
            raise self.error("stage", error.cause, error.remedy) from None
        if missing := stage.missing_modules():
            raise self.error("stage", f"the stage {name!r} needs {', '.join(missing)}", stage.install_hint)
        self.stage_version = stage.version
        compiled = self._arguments(args, ["args"])
        samples = {used: "/folder" if used.endswith("out") else "1" for used in self.placeholders}
        validate(stage.args, render_args(compiled, samples), self._pipeline.document, [*self._place, "args"])
        self._read_otherwise.update(stage.uses)
        return compiled

    def _arguments(self, value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return {key: self._arguments(entry, [*place, key]) for key, entry in value.items()}
        if isinstance(value, list):
            return [self._arguments(entry, [*place, index]) for index, entry in enumerate(value)]
        if not isinstance(value, str):
            return value
        if (name := whole_param(value)) is not None:
            try:
                return param_value(name, self._pipeline.params)
            except ValueError as error:
                raise self.error(place, *cause_and_remedy(error)) from None
        template = self.template(value, place)
        return "".join(template) if all(isinstance(part, str) for part in template) else {TEMPLATE_KEY: template}

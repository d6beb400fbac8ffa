"""Compiles a node's command, stage, environment and paths into templates that the runner fills in."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ..errors import InputError
from ..interpreter import module_command
from ..names import suggest
from ..registry import load_stage
from ..spec.fields import FALSE_WORDS, TRUE_WORDS, as_text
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
from ..spec.values import Place, ScopedText
from . import paths, shell
from .chunks import FROM_FOLDER
from .program import (
    BASH_OPTIONS,
    LAUNCHER,
    OUTS,
    OUTS_FILE,
    PARTNER,
    PYTHON,
    RESULT_PICKLE,
    SHELL_VARIABLE,
    TEMPLATE_KEY,
    VARIABLES,
    Program,
    Role,
    Template,
    is_word_list,
    nodes_named,
    placeholders_in,
    render_args,
)

BASH: Sequence[Template] = [[word] for word in ("bash", *BASH_OPTIONS)]
BATCH_PLACEHOLDERS = ("batch.first", "batch.last", "batch.step", "batch.items")
_OF_NODES = {".chunk.out": PARTNER, ".outs": OUTS, ".outs_file": OUTS_FILE}
_NAMES_BY_VARIABLE = {variable: name for name, variable in VARIABLES.items()}
_VARIABLE = re.compile(r"\bSUBMIT_[A-Z_]+")
_FIELD_AS_CONDITION = f"""shopt -s nocasematch
case %s in {"|".join(TRUE_WORDS)}) ;; {"|".join(FALSE_WORDS)}|'') exit 1;;
*) echo "when: %s is neither true nor false"; exit 2;; esac"""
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
        self.work_uses: set[str] = set()
        """Those of the work itself, without those of `outputs` and `publish`."""
        self.in_paths: dict[str, bool] = {}
        """The item placeholders that follow a slash, each with whether that is in one of the task's own folders."""
        self.stage_version: str | None = None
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

    def program(self, node: Node) -> Program:
        program = self._with_roles(node) if node.roles else self._work(node)
        self.work_uses = set(self._uses)
        if not isinstance(node.when, bool):
            program = program._replace(when=self._condition(node.when, node.setup), uses=sorted(self._uses))
        if self.scope.folder or self._uses:
            fields = sorted(name.removeprefix("item.") for name in self._uses if name.startswith("item."))
            program = program._replace(fields=fields, folder=self.scope.folder)
        return self._with_files(program, node)

    def _work(self, node: Node) -> Program:
        stage_args = call = None
        setup = [(["setup"], line) for line in node.setup]
        # One shell runs both, so that the command can call functions that the setup lines define.
        is_one_shell = isinstance(node.command, str) and not node.wrapper and not node.mpi
        argv: list[Template]
        if node.stage is not None:
            stage_args, argv = self._stage_args(node.stage, node.args), [*_python("submitter.stage"), [node.stage]]
        elif node.function:
            from .functions import CallCompiler

            call, argv = CallCompiler(self, node).call(), _python("submitter.calls")
            call["is_shared"] = not (node.wrapper or node.checkpoint)
            self._uses.add("chunk.out")
        elif is_one_shell:
            argv = self._bash([*setup, (["command"], str(node.command))])
        else:
            argv = self.command(node.command or [], ["command"])
        if node.wrapper:
            argv = [*self._wrapper(node.wrapper), *argv]
        if node.mpi:
            argv = [[[LAUNCHER]], *argv]
        if node.setup and not is_one_shell:
            argv = [*self._bash([*setup, (["setup"], 'exec "$@"')]), *argv]
        env = {name: self._variable(name, text) for name, text in node.env.items()}
        is_plain = is_one_shell and not any(map(is_word_list, self.placeholders))
        shortcut = self._shortcut(str(node.command)) if is_plain and not node.setup else []
        text = self._as_written([*node.setup, str(node.command)]) if is_plain and "{{" in str(node.command) else ()
        return Program(argv, env, [], sorted(self._uses), stage_args, shortcut=shortcut, text=text, call=call)

    def _condition(self, when: str | list[str], setup: Sequence[str]) -> list[Template]:
        """Compile `when`. A setup line that fails must not be taken for a no."""
        guarded = ["trap 'exit 125' EXIT", *setup, "trap - EXIT"] if setup else []
        lines = [(["setup"], line) for line in guarded]
        if isinstance(when, list):
            return [*(self._bash([*lines, (["when"], 'exec "$@"')]) if lines else ()), *self.command(when, ["when"])]
        if re.fullmatch(r"\s*\{\{\s*item\.[^{}]*\}\}\s*", when):
            return self._bash([(["when"], _FIELD_AS_CONDITION % (when.strip(), when.strip()))])
        return self._bash([*lines, (["when"], when)])

    def _variable(self, name: str, text: str) -> Template:
        template = self._passed_text(text, ["env", name], f"{name}=")
        for used in filter(is_word_list, placeholders_in([template])):
            remedy = "Use it in the command, or use {{ nodes.X.outs_file }}."
            raise self.error(["env", name], f"{as_written(used)} is several words, and a variable holds one", remedy)
        return template

    def _as_written(self, lines: list[str]) -> Template:
        template: list[Any] = []
        for part in self._scan("\n".join(lines), ["command"]):
            name = self._param_name(part.name) if isinstance(part, Placeholder) else None
            if name is None or isinstance(self.pipeline.params[name], ScopedText):
                template += self._value(part, ["command"]) if isinstance(part, Placeholder) else [part]
            else:
                template.append([f"params.{name}"])
        return template

    def _with_files(self, program: Program, node: Node) -> Program:
        if not node.outputs and not node.publish and not node.function:
            return program
        outputs = self.paths(node.outputs, ["outputs"], node)
        outputs += [[["chunk.out"], f"/{RESULT_PICKLE}"]] if node.function else []
        publish = [
            [
                self._from_folder(self._path(target, ["publish", target], node)),
                self._path(text, ["publish", target], node),
            ]
            for target, text in node.publish.items()
        ]
        kept = list(range(len(outputs))) if node.keep_outputs else []
        return program._replace(outputs=outputs, publish=publish, kept_outputs=kept, uses=sorted(self._uses))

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

    def _shortcut(self, line: str) -> list[Template]:
        """Compile a line into words that the runner can start without a shell, or return [] if it needs one."""
        if "{{" not in line:
            return [[word] for word in shell.split_simple_command(line)]
        parts = self._scan(line, ["command"])
        values = iter([self._value(part, ["command"]) for part in parts if isinstance(part, Placeholder)])
        marked = "".join(shell.MARKER if isinstance(part, Placeholder) else part for part in parts)
        pieces = (word.split(shell.MARKER) for word in shell.split_simple_command(marked))
        return [[first, *(part for text in rest for part in (*next(values), text))] for first, *rest in pieces]

    def _with_roles(self, node: Node) -> Program:
        roles, versions = [], []
        for name, entry in node.roles.items():
            compiler = Compiler(self.pipeline, [*self._full_place, "roles", name])
            roles.append(Role(name, entry.count, entry.service, compiler.program(entry.as_node(node))))
            self.placeholders |= compiler.placeholders
            self.params |= compiler.params
            self._uses |= compiler._uses
            self.in_paths |= compiler.in_paths
            versions.append(compiler.stage_version or "")
        self.stage_version = ",".join(versions)
        return Program([], {}, [], sorted(self._uses), roles=roles)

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
        compiled = map_strings(self.argument, args, ["args"])
        # Arguments with fields in them are checked once the items are known.
        if not any(used.startswith("item.") for used in self.placeholders):
            self.check_stage_args(name, compiled, {})
        self._within_limit(json.dumps(compiled), ["args"])
        self._uses.update(stage.uses)
        return compiled

    def check_stage_args(self, name: str, compiled: Any, values: Mapping[str, str]) -> None:
        """Validate a stage's arguments, with samples for the values that are not given."""
        samples = {used: "/folder" if re.search(r"out$|:", used) else "1" for used in self.placeholders}
        samples = {used: f"{sample}\0" if is_word_list(used) else sample for used, sample in samples.items()}
        arguments = render_args(compiled, {**samples, **values})
        validate(load_stage(name).args, arguments, self.scope.document, [*self.place, "args"])

    def argument(self, text: str, place: Place) -> Any:
        """Compile text in `args` or `resources`. A parameter on its own keeps its type."""
        if (name := whole_param(text)) is not None and not isinstance(self._whole_param(text), ScopedText):
            return self.convert(place, param_value, name, self._local_params(self.scope.prefix))
        template = self.template(text, place)
        return "".join(template) if all(isinstance(part, str) for part in template) else {TEMPLATE_KEY: template}


def _python(module: str) -> list[Template]:
    return [[[PYTHON]], *([word] for word in module_command("", module)[1:])]

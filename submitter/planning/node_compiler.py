"""Compiles a node into the program that its tasks run, and finds the nodes that it thereby needs."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import InputError
from ..interpreter import module_command
from ..registry import load_stage
from ..spec.fields import FALSE_WORDS, TRUE_WORDS
from ..spec.model import Node
from ..spec.placeholders import (
    Placeholder,
    map_strings,
)
from ..spec.reader import ValidPipeline
from ..spec.values import Place, ScopedText
from . import shell
from .compiler import Compiler, as_written
from .functions import CallCompiler
from .program import (
    LAUNCHER,
    PARTNER,
    PYTHON,
    RESULT_PICKLE,
    Program,
    Role,
    Template,
    is_per_chunk,
    is_word_list,
    placeholders_in,
)
from .stage_calls import StageCall

_FIELD_AS_CONDITION = f"""shopt -s nocasematch
case %s in {"|".join(TRUE_WORDS)}) ;; {"|".join(FALSE_WORDS)}|'') exit 1;;
*) echo "when: %s is neither true nor false"; exit 2;; esac"""


class NodeCompiler(Compiler):
    """Compiles the keys of one node, or of one role."""

    def __init__(self, pipeline: ValidPipeline, place: Place) -> None:
        super().__init__(pipeline, place)
        self.work_uses: set[str] = set()
        """The values that the work itself uses, without those of `outputs` and `publish`."""
        self.stage_version: str | None = None
        self.stage_calls: list[StageCall] = []
        self._out_is_chunks_folder = False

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
            stage_args, argv = self._stage_args(node.stage, node), [*_python("submitter.stage"), [node.stage]]
        elif node.function:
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
        outputs = list(map(self._where_written, self.paths(node.outputs, ["outputs"], node)))
        outputs += [[["chunk.out"], f"/{RESULT_PICKLE}"]] if node.function else []
        publish = [
            [
                self._from_folder(self._path(target, ["publish", target], node)),
                self._where_written(self._path(text, ["publish", target], node)),
            ]
            for target, text in node.publish.items()
        ]
        kept = list(range(len(outputs))) if node.keep_outputs else []
        return program._replace(outputs=outputs, publish=publish, kept_outputs=kept, uses=sorted(self._uses))

    def _where_written(self, path: Template) -> Template:
        """Point a path in `{{ out }}` at the chunk's folder, if the stage takes that for its `out`."""
        is_moved = self._out_is_chunks_folder and path[:1] == [["out"]] and not is_per_chunk(path)
        return [["chunk.out"], *path[1:]] if is_moved else path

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
            compiler = NodeCompiler(self.pipeline, [*self._full_place, "roles", name])
            roles.append(Role(name, entry.count, entry.service, compiler.program(entry.as_node(node))))
            self.placeholders |= compiler.placeholders
            self.params |= compiler.params
            self._uses |= compiler._uses
            self.in_paths |= compiler.in_paths
            self.stage_calls += compiler.stage_calls
            self._out_is_chunks_folder |= compiler._out_is_chunks_folder
            versions.append(compiler.stage_version or "")
        self.stage_version = ",".join(versions)
        return Program([], {}, [], sorted(self._uses), roles=roles)

    def _wrapper(self, wrapper: str | list[str]) -> list[Template]:
        if isinstance(wrapper, list):
            return self.command(wrapper, ["wrapper"])
        try:
            shlex.split(wrapper)
        except ValueError as error:
            raise self.error(["wrapper"], str(error).lower(), "Write the wrapper as a list.") from None
        return self._bash([(["wrapper"], f'exec {wrapper.strip()} "$@"')])

    def _stage_args(self, name: str, node: Node) -> Any:
        try:
            stage = load_stage(name)
        except InputError as error:
            raise self.error(["stage"], error.cause, error.remedy) from None
        if missing := stage.missing_modules():
            raise self.error(["stage"], f"the stage {name!r} needs {', '.join(missing)}", stage.install_hint)
        self.stage_version = stage.version
        compiled = map_strings(self.argument, node.args, ["args"])
        varies = node.chunks is not None and any(used.startswith("chunk.") for used in self.placeholders)
        if stage.folder_per_chunk and (varies or _has_several_chunks(node, self.pipeline)):
            # The key changes, since a result whose chunks wrote over each other's files must not be reused.
            self.stage_version, self._out_is_chunks_folder = f"{stage.version} by chunk", True
            self._uses.add("chunk.out")
        self.stage_calls.append(StageCall(self, stage, compiled))
        self._within_limit(json.dumps(compiled), ["args"])
        self._uses.update(stage.uses)
        return compiled


def _has_several_chunks(node: Node, pipeline: ValidPipeline) -> bool:
    """Whether a node may have more than one chunk. A list or a matrix counts, however long it is today."""
    for _ in pipeline.nodes:  # Cycles are refused only later.
        if node.chunks or not node.needs_each or node.needs_each[0] not in pipeline.nodes:
            break
        node = pipeline.nodes[node.needs_each[0]]
    rule = node.chunks
    return rule is not None and (rule.total != 1 or (rule.count is None and rule.size is None))


class Compiled(NamedTuple):
    compiler: NodeCompiler
    program: Program
    source: Template | None
    """The file of `from` or `table`."""
    source_nodes: list[str]
    """The nodes that only the name of a table's file mentions."""
    needs: list[str]
    needs_each: list[str]
    needs_together: list[list[str]]


def compile_node(pipeline: ValidPipeline, name: str, node: Node) -> Compiled:
    compiler, rule, source, source_nodes = NodeCompiler(pipeline, ["nodes", name]), node.chunks, None, []
    if rule and (rule.source is not None or isinstance(rule.table, str)):
        reader = compiler if rule.source is not None else Compiler(pipeline, ["nodes", name])
        key = ["chunks", "table" if rule.source is None else "from"]
        source = reader.template(str(rule.table if rule.source is None else rule.source), key)
        refuse_task_placeholders(reader, key)
        compiler.params |= reader.params
        source_nodes = reader.used_nodes
    program, linked = compiler.program(node), node.linked_nodes
    # A node whose one chunk is named is linked by chunk, if only through other nodes.
    linked += [name.removeprefix(PARTNER) for name in program.uses if name.startswith(PARTNER)]
    named = [*node.needs, *(other for other in compiler.used_nodes if other not in linked), *source_nodes]
    source_nodes = [other for other in source_nodes if other not in compiler.used_nodes]
    groups = [pipeline.includes.get(other, [other]) for other in named]
    needs = list(dict.fromkeys(other for group in groups for other in group))
    together = groups if any(group[1:] for group in groups) else []
    return Compiled(compiler, program, source, source_nodes, needs, list(dict.fromkeys(linked)), together)


def refuse_task_placeholders(compiler: Compiler, place: Place) -> None:
    """Refuse placeholders that only a task has values for."""
    for name in compiler.placeholders:
        if not name.startswith("nodes."):
            raise compiler.error(
                place, f"{as_written(name)} has no value here", "Use parameters and {{ nodes.X.out }}."
            )


def _python(module: str) -> list[Template]:
    return [[[PYTHON]], *([word] for word in module_command("", module)[1:])]

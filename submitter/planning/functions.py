"""Compiles a node's Python function and its arguments into what `submitter.calls` needs to call it."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from contextlib import suppress
from typing import Any

from ..names import suggest
from ..spec.model import Node
from ..spec.values import Place, python_value, with_numbers
from .compiler import Compiler
from .program import OUTS, PARTNER, PICKLE_KEY, RESULT_KEY
from .source_code import is_findable, read_sources

_RESULT = re.compile(r"\{\{\s*nodes\.(.+)\.result\s*\}\}")


class CallCompiler:
    def __init__(self, compiler: Compiler, node: Node) -> None:
        self._compiler, self._node, self._pipeline = compiler, node, compiler.pipeline
        self._files: dict[str, str] = {}
        self._results: dict[str, tuple[str, bool]] = {}
        self._path = [os.path.abspath(os.path.join(self._pipeline.folder, compiler.scope.folder))]

    def call(self) -> dict[str, Any]:
        """Describe the call. Its `key` is what the result depends on; the rest may differ between submissions."""
        node, function = self._node, self._node.function
        source = self._source_digest(function) if isinstance(function, str) else None
        compiled = function if isinstance(function, str) else self._pickled(function or {}, ["function"])
        args = {name: self._argument(value, ["args", name]) for name, value in node.args.items()}
        matrix = list((node.chunks and node.chunks.matrix) or ())
        for name in (name for name in matrix if name in args):
            raise self._compiler.error(["args", name], f"{name!r} is a field of the matrix too", "Remove one of them.")
        self._check_modules()
        return {
            "key": [compiled, source, args, self._results],
            "function": compiled,
            "args": args,
            "results": self._results,
            "matrix": matrix,
            "is_mapped": _is_mapped(node),
            "takes_item": bool(node.chunks and not node.chunks.linked_node),
            "files": self._files,
            "path": list(dict.fromkeys(self._path)),
            "python": None if isinstance(function, str) else list(sys.version_info[:2]),
        }

    def _check_modules(self) -> None:
        """Refuse a function or a value whose modules have been edited since it was added to the pipeline."""
        rule, files = self._node.chunks, dict(self._files)
        for columns in (rule.matrix, rule.table) if rule else ():
            for values in columns.values() if isinstance(columns, dict) else ():
                files.update(pair for one in values if isinstance(one, dict) for pair in one.get("files", {}).items())
        for path, digest in files.items():
            with suppress(OSError), open(path, "rb") as file:
                if hashlib.sha256(file.read()).hexdigest() != digest:
                    cause = f"{path} has changed since this node was added"
                    raise self._compiler.error(["function"], cause, "Make a new Pipeline, and add its nodes again.")

    def _source_digest(self, function: str) -> str:
        module, _, name = function.partition(":")
        search_path, node = [*self._path, *sys.path], self._node
        if not (node.setup or node.wrapper or node.env or is_findable(module, search_path)):
            self._compiler.missing_module = module
        sources = self._compiler.convert(["function"], read_sources, module, name, search_path)
        self._files |= sources.files
        return sources.digest

    def _argument(self, value: Any, place: Place) -> Any:
        if given := python_value(value):
            return given["value"] if "value" in given else self._pickled(given, place)
        if isinstance(value, dict):
            return {key: self._argument(entry, [*place, key]) for key, entry in value.items()}
        if isinstance(value, list):
            return [self._argument(entry, [*place, index]) for index, entry in enumerate(value)]
        if isinstance(value, str) and (match := _RESULT.fullmatch(value)):
            return {RESULT_KEY: self._result_of(self._compiler.scope.prefix + match[1], place)}
        # A number such as 1e-3, here or in a parameter, was kept as text for commands.
        return with_numbers(self._compiler.argument(value, place) if type(value) is str else value)

    def _pickled(self, given: dict[str, Any], place: Place) -> dict[str, str]:
        self._compiler.pickles[given["digest"]] = given["pickle"]
        self._files |= given["files"]
        self._path += given["path"]
        for name in given["nodes"]:
            self._result_of(name, place)
        return {PICKLE_KEY: given["digest"]}

    def _result_of(self, name: str, place: Place) -> str:
        """Note that an argument is this node's value: one chunk's if it waits for one, and otherwise a list."""
        nodes, node = self._pipeline.nodes, self._node
        if name not in nodes:
            raise self._compiler.error(place, f"unknown node {name!r}", suggest(name, nodes))
        if not nodes[name].function:
            remedy = f"Pass its folder, as {{{{ nodes.{name}.out }}}}."
            raise self._compiler.error(place, f"{name!r} calls no function, so it has no value", remedy)
        is_partner = name in node.linked_nodes and not (node.chunks and node.chunks.group == name)
        placeholder = (PARTNER if is_partner else OUTS) + name
        self._compiler.use(placeholder)
        self._results[name] = (placeholder, not is_partner and _is_mapped(nodes[name]))
        return name


def _is_mapped(node: Node) -> bool:
    return node.chunks is not None or bool(node.needs_each)

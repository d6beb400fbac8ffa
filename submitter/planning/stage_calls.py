"""Checks the arguments that a node gives a stage, and asks the stage which files they name."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..spec.validation import validate
from . import paths
from .chunks import Chunks, chunk_values
from .compiler import Compiler
from .program import TEMPLATE_KEY, is_per_chunk, is_word_list, render_args

if TYPE_CHECKING:
    from ..stage import Stage

MAX_CHECKED_CHUNKS = 1000


class StageCall:
    """A stage with its compiled arguments, in a node or in one of its roles."""

    def __init__(self, compiler: Compiler, stage: type[Stage[Any]], args: dict[str, Any]) -> None:
        self._compiler, self._stage, self._args = compiler, stage, args
        self.ranked_by = stage.ranked_by
        self._placeholders = set(compiler.placeholders)
        self._varying = {name for name, value in args.items() if _varies(value)}

    def check(self, chunks: Chunks | None) -> None:
        """Validate the arguments, with each chunk's item and fields where those are known."""
        has_fields = any(name.startswith("item.") for name in self._placeholders)
        if chunks and (has_fields or "chunk.item" in self._placeholders):
            for chunk in range(min(chunks.total, MAX_CHECKED_CHUNKS)):
                self._validated(self._args, chunk_values(chunks, chunk))
        elif not has_fields:
            self._validated(self._args, {})

    def shared_files(self, chunks: Chunks | None, cwd: str, *, must_exist: bool) -> list[str]:
        """The files that all chunks read. If the chunks are not known yet, only the fixed arguments are asked about."""
        if not self._names_files or (chunks and self._varying):
            return []
        fields = self._stage.args.model_fields
        unknown = {name for name in self._varying if name in fields and not fields[name].is_required()}
        try:
            args = self._validated({name: self._args[name] for name in self._args if name not in unknown}, {})
        except InputError:
            return []  # They are valid only with the chunks' values.
        return self._files(args, cwd, must_exist and not self._varying)

    def files_by_chunk(self, chunks: Chunks | None, cwd: str, *, must_exist: bool) -> list[list[str]]:
        """Each chunk's files, if the arguments differ between chunks. A new chunk then changes no other's result."""
        if not (self._names_files and chunks and self._varying):
            return []
        rows = (chunk_values(chunks, chunk) for chunk in range(chunks.total))
        return [self._files(self._validated(self._args, values), cwd, must_exist) for values in rows]

    def given_data_args(self) -> list[str]:
        """The stage's `data_args` that have a value."""
        return [name for name in self._stage.data_args if self._args.get(name)]

    @property
    def _names_files(self) -> bool:
        """Whether the stage overrides `input_files`. An older plugin may have a helper of that name."""
        own, *inherited = (vars(base)["input_files"] for base in self._stage.__mro__ if "input_files" in vars(base))
        return bool(inherited) and isinstance(own, classmethod)

    def _validated(self, args: dict[str, Any], values: Mapping[str, str]) -> Any:
        """Validate arguments, with samples for the values that are not given."""
        samples = {used: "/folder" if re.search(r"out$|:", used) else "1" for used in self._placeholders}
        samples = {used: f"{sample}\0" if is_word_list(used) else sample for used, sample in samples.items()}
        compiler = self._compiler
        arguments = render_args(args, {**samples, **values})
        return validate(self._stage.args, arguments, compiler.scope.document, [*compiler.place, "args"])

    def _files(self, args: Any, cwd: str, must_exist: bool) -> list[str]:
        folder = self._compiler.scope.folder
        try:
            names = self._stage.input_files(args, Path(cwd, folder))
        except InputError as error:
            raise self._compiler.error(["args", *filter(None, [error.place])], error.cause, error.remedy) from None
        found = []
        for name in filter(None, names):
            # Paths from the pipeline's folder stay the same when the project is moved.
            path = os.path.join(folder, os.path.expanduser(name)).removeprefix(f"{cwd}/")
            if all(paths.find([path], {}, cwd).values()):
                found.append(path)
            elif must_exist:
                remedy = "Correct the path, which starts from the pipeline file's folder."
                raise self._compiler.error(["args"], f"there is no file {os.path.join(cwd, path)!r}", remedy)
        return found


def _varies(value: Any) -> bool:
    """Whether a compiled argument differs between chunks."""
    if isinstance(value, dict):
        return is_per_chunk(value[TEMPLATE_KEY]) if TEMPLATE_KEY in value else any(map(_varies, value.values()))
    return isinstance(value, list) and any(map(_varies, value))

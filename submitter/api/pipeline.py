"""Builds, plans and submits a pipeline from Python."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from typing_extensions import Unpack

from ..collector import collector_paused
from ..errors import InputError, cause_and_remedy
from ..planning.plan import Plan
from ..planning.planner import make_plan, shortcomings
from ..registry import installed, load_plugin
from ..spec.documents import Document, read_document
from ..spec.fields import as_list, as_name
from ..spec.profile import find_profile
from ..spec.reader import read_pipeline
from ..spec.values import with_numbers
from ..store.driver import Warn
from ..store.history import FileHistory
from ..store.lookup import PathLike, as_typed, work_folder
from ..store.reuse import Redo
from ..store.status import Status
from . import launch
from .run import Progress, Run, warn_in_python

Level = Literal["none", "normal", "intensive", "extreme"]
Command = str | Sequence[str | int | float | PathLike]
Function = Callable[..., Any] | str


_CHUNK_KEYS = {"chunks", "items", "from", "needs_each"}


class NodeKeys(TypedDict, total=False):
    """The keys of a node, as in a pipeline file."""

    type: str
    stage: str
    args: Mapping[str, Any]
    include: PathLike
    params: Mapping[str, Any]
    roles: Mapping[str, Mapping[str, Any]]
    needs: Sequence[str]
    needs_each: Sequence[str]
    cpu: Level
    ram: Level
    gpu: Level
    resources: Mapping[str, Any]
    chunks: int | str | Mapping[str, Any]
    pack: int | Literal["auto"]
    bundle: bool
    batch: int
    order: Literal["preview", "sequence"]
    allow_failures: int | str
    when: bool | Command
    checkpoint: bool | Mapping[str, Any]
    mpi: int | Mapping[str, int]
    retries: int
    inputs: Sequence[PathLike]
    outputs: Sequence[PathLike]
    keep_outputs: bool
    publish: Mapping[str, PathLike]
    temporary: bool
    reuse: bool
    env: Mapping[str, str]
    setup: Sequence[str]
    wrapper: Command
    max_parallel: int
    priority: int
    options: Mapping[str, Any]


class MapKeys(NodeKeys, total=False):
    """The keys of a node, and the forms of its `chunks`."""

    matrix: Mapping[str, Any]
    table: PathLike | Iterable[Mapping[str, Any]]
    key: str | Sequence[str]
    each: str
    group: str
    by: str | Sequence[str]
    frames: str
    count: int
    size: int
    block: int
    from_: PathLike


class PlanOptions(TypedDict, total=False):
    """The flags of `submit plan`. `params` is `--set`."""

    engine: PathLike | None
    slots: int | None
    bundle: bool | None
    params: Mapping[str, Any]
    to: Sequence[str]
    force: bool
    redo: Sequence[str]
    work: PathLike | None
    warn: Callable[[str], None]


class RunOptions(PlanOptions, total=False):
    """The further flags of `submit PIPELINE`."""

    label: str | None
    paused: bool


class Pipeline:
    """A graph of nodes. It is validated as a whole, when it is planned or submitted."""

    _other_types: Sequence[str] = ()

    def __init__(
        self,
        name: str = "pipeline",
        *,
        folder: PathLike = ".",
        params: Mapping[str, Any] | None = None,
        defaults: NodeKeys | None = None,
        finally_: Command | None = None,
    ) -> None:
        """Make an empty pipeline. Its tasks run in `folder`, and its runs are kept in `.submit` there."""
        data = {"name": name, "params": params, "defaults": defaults, "finally": finally_, "nodes": {}}
        self._document = Document(_plain(data), f"pipeline {name!r}")
        self._folder = os.path.abspath(folder)
        self._file: str | None = None
        self._functions: dict[str, Function] = {}

    @classmethod
    def load(cls, file: PathLike) -> Pipeline:
        """Read a JSON or YAML pipeline file, or a type of file that a plugin reads, such as Meshroom's `.mg`."""
        suffix = Path(file).suffix.lower().removeprefix(".")
        if suffix not in ("json", "yaml", "yml") and suffix in installed("reader"):
            read: Callable[[Path], Pipeline] = load_plugin("reader", suffix)
            return read(Path(file))
        pipeline = cls(folder=os.path.dirname(os.path.abspath(file)))
        pipeline._document, pipeline._file = read_document(Path(file)), os.path.abspath(file)
        if isinstance(data := pipeline._document.data, dict) and "metadata" in data:
            data["metadata"] = with_numbers(data["metadata"])
        return pipeline

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], *, folder: PathLike = ".", file: PathLike | None = None) -> Pipeline:
        """Make a pipeline from what its file would hold. Errors name `file`, and commands find its runs by it."""
        pipeline = cls(folder=folder)
        pipeline._document = Document(_plain(data), os.fspath(file or "pipeline"))
        pipeline._file = os.path.abspath(file) if file else None
        return pipeline

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in _plain(self._document.data).items() if value is not None}

    def add(
        self, name: str, command: Command | None = None, *, function: Function | None = None, **keys: Unpack[NodeKeys]
    ) -> str:
        """Add a node, and return its name for another node's `needs`."""
        nodes = self._document.data.setdefault("nodes", {})
        given: Mapping[str, Any] = {"command": command, **keys} if command is not None else keys
        if function is not None:
            from .functions import function_keys

            given = function_keys({**given, "function": function})
        node = _plain(given)
        if isinstance(nodes, list):
            nodes.append({"name": name, **node})
        elif nodes.setdefault(name, node) is not node:
            remedy = "Rename one of the nodes."
            if "function" in node:
                remedy = "Give one of them another with name=. To replace the first, make a new Pipeline."
            raise InputError(f"the name {name!r} is given twice", remedy, file=self._document.name)
        if function is not None:
            self._functions[name] = function
        return name

    def call(self, function: Function, *, name: str | None = None, **keys: Unpack[NodeKeys]) -> str:
        """Add a node that calls a function once. The handle that this returns stands for its value in `args`."""
        return self._add_function(function, name, keys)

    def map(
        self,
        function: Function,
        items: Iterable[Any] | None = None,
        *,
        name: str | None = None,
        **keys: Unpack[MapKeys],
    ) -> str:
        """Add a node that calls a function for each chunk. The handle stands for the list of its values in `args`."""
        given = {**keys, "items": items} if items is not None else keys
        if given.keys().isdisjoint((MapKeys.__annotations__.keys() - NodeKeys.__annotations__.keys()) | _CHUNK_KEYS):
            raise InputError("`map` has nothing to map over", "Give it items, or matrix=, table=, each= or group=.")
        return self._add_function(function, name, given)

    def _add_function(self, function: Function, name: str | None, keys: Mapping[str, Any]) -> str:
        from .functions import name_of
        from .pickling import NodeHandle

        return NodeHandle(self.add(name or name_of(function), function=function, **keys))

    @collector_paused()
    def plan(self, **options: Unpack[PlanOptions]) -> dict[str, Any]:
        """Return what `submit plan --json` prints. Nothing is run or written."""
        _check_names(options, PlanOptions)
        plan, work = self._plan(options)
        redo = launch.parse_redo(plan, as_list(options.get("redo")), options.get("force", False))
        return launch.forecast(plan, work, redo, options.get("warn", warn_in_python))

    def dry_run(self, **options: Unpack[RunOptions]) -> str:
        """Return the exact scripts and commands of a submission. Nothing is run or written."""
        return launch.preview(*self._launch_arguments(options), paused=options.get("paused", False))

    def submit(self, *, attach: bool = False, **options: Unpack[RunOptions]) -> Run:
        """Start the run, and return at once. It outlives this process, unless it is local and `attach` is set."""
        return launch.start(*self._launch_arguments(options), paused=options.get("paused", False), attach=attach)

    def run(self, *, progress: Progress | None = None, **options: Unpack[RunOptions]) -> Status:
        """Submit, and wait for the end. An interrupt cancels the run."""
        run = self.submit(attach=True, **options)
        try:
            return run.wait(progress=progress)
        except KeyboardInterrupt:
            run.cancel()
            raise

    @collector_paused()
    def _plan(self, options: PlanOptions) -> tuple[Plan, str]:
        pipeline = read_pipeline(self._document, _plain(options.get("params") or {}), self._folder)
        profile = find_profile(options.get("engine"))
        real_work = work_folder(options.get("work"), self._folder)
        cwd, work = as_typed(self._folder), as_typed(real_work)
        if not os.path.isdir(self._folder):
            raise InputError("there is no such folder", "Tasks run there, so create it first.", file=self._folder)
        if os.path.exists(work) and not os.path.isdir(work):
            raise InputError("this is a file, not a folder", "Name a folder with --work.", file=work)
        if (slots := options.get("slots")) is not None:
            profile = profile.with_slots(slots)
        if (bundle := options.get("bundle")) is not None:
            profile = profile.with_bundles(bundle)
        targets = as_list(options.get("to"))
        plan = make_plan(
            pipeline,
            profile,
            FileHistory(work, cwd),
            file=self._file and as_typed(self._file),
            cwd=cwd,
            work=work,
            # Keys stay the same, through whichever link the user has entered the project.
            relative_cwd=os.path.relpath(self._folder, real_work),
            targets=targets,
            other_types=self._other_types,
        )
        for message in (*shortcomings(plan), *self._outdated_functions()):
            options.get("warn", warn_in_python)(message)
        return plan, work

    def _outdated_functions(self) -> Iterator[str]:
        for name, function in self._functions.items():
            from .functions import is_redefined

            if is_redefined(function):
                yield f"{name} calls its function as it was before you defined it again. Make a new Pipeline."

    def _launch_arguments(self, options: RunOptions) -> tuple[Plan, str, str, Redo, Warn]:
        _check_names(options, RunOptions)
        plan, work = self._plan(options)
        project = Path(self._file).stem if self._file else plan.name
        try:
            label = as_name((options.get("label") or "{projectName}").replace("{projectName}", project))
        except ValueError as error:
            raise InputError(*cause_and_remedy(error), place="--label") from None
        redo = launch.parse_redo(plan, as_list(options.get("redo")), options.get("force", False))
        return plan, work, label, redo, options.get("warn", warn_in_python)


def frozen_plan(pipeline: Pipeline, **options: Unpack[PlanOptions]) -> Plan:
    """Return the whole plan, for the core's own views. Users get its summary from `Pipeline.plan`."""
    return pipeline._plan(options)[0]


def _check_names(options: Mapping[str, object], kind: type[Any]) -> None:
    for name in options.keys() - kind.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")


def _plain(value: Any) -> Any:
    """Copy a value into the plain types that JSON has."""

    def convert(other: object) -> object:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if isinstance(other, (Mapping, Sequence)) and not isinstance(other, bytes):
            return dict(other) if isinstance(other, Mapping) else list(other)
        raise InputError(
            f"a {type(other).__name__} cannot be part of a pipeline", "Use text, numbers, lists and mappings."
        )

    return json.loads(json.dumps(value, default=convert))

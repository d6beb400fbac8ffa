"""Turns a host application's graph into a pipeline of the work that is neither done nor already under way."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from ..api import launch
from ..api.pipeline import Pipeline, PlanOptions, RunOptions
from ..api.run import Run
from ..errors import InputError, SchedulerError, SubmitError, storage_errors
from ..interpreter import added_python_path, isolated_command, module_command
from ..planning.plan import Plan
from ..spec.documents import Document
from ..spec.profile import Profile, find_profile
from ..store.lease import lease
from ..store.lookup import as_typed, work_folder
from .graph import WHOLE, HostGraph, HostNode
from .live_runs import InFlight, in_flight
from .sizing import with_adapted_requests

_NO_RESOURCES = {"cpu": "none", "ram": "none"}


class HostPipeline(Pipeline):
    """An application's graph as a pipeline. To use its cache, override `is_done`, `handing_over`, `final_command`."""

    def __init__(self, graph: HostGraph, notes: Sequence[str] = ()) -> None:
        project = os.path.abspath(graph.project)
        super().__init__(Path(project).stem, folder=os.path.dirname(project))
        self._file, self.graph, self._notes = project, graph, list(notes)
        self._other_types = graph.types
        self.flights: dict[str, list[InFlight]] = {}
        self.work = work_folder(None, self._folder)
        """The work folder of the submission that is being made."""
        self._todo: list[HostNode] | None = None

    def is_done(self, node: HostNode, chunk: str) -> bool:
        """Tell whether a chunk is done. It is asked just before submission, in case a live run has finished it."""
        return False

    def before_submitting(self) -> None:
        """Act once other submissions have been made to wait, even if this one then has nothing to do."""

    @contextmanager
    def handing_over(self, nodes: Sequence[HostNode]) -> Iterator[None]:
        """Wrap the submission of exactly these chunks, for example to mark them as submitted."""
        yield

    def final_command(self, python: str) -> list[str]:
        return self.graph.final_command

    def change_command(self, python: str) -> list[str]:
        return self.graph.on_change

    def task_command(self, node: HostNode, start: Callable[[str], list[str]]) -> list[str]:
        """Return a node's command. `start` gives the command that calls a Python module's `main` on a worker."""
        return node.command

    def submit(self, *, attach: bool = False, **options: Unpack[RunOptions]) -> Run:
        with self._locked_todo(options) as todo:
            return self._submit(todo, attach, options)

    def submit_if_needed(self, **options: Unpack[RunOptions]) -> Run | None:
        """Submit the remaining work. If everything is done or under way, make no run and return None."""
        with self._locked_todo(options) as todo:
            return self._submit(todo, False, options) if any(node.has_work for node in todo) else None

    def _submit(self, todo: list[HostNode], attach: bool, options: RunOptions) -> Run:
        if options.get("force") or options.get("redo"):
            cause = "--force and --redo do not apply here: the application's cache decides what is done"
            raise InputError(cause, "Clear the node's data in the application.", file=self.graph.project)
        plan, work, label, redo, warn = self._launch_arguments(options)
        try:
            with self.handing_over([node for node in todo if node.name in plan.positions and node.has_work]):
                return launch.start(plan, work, label, redo, warn, paused=options.get("paused", False), attach=attach)
        except (InputError, SchedulerError) as error:
            raise _in_terms_of_profile(error, todo, find_profile(options.get("engine"))) from None

    @contextmanager
    def _locked_todo(self, options: PlanOptions) -> Iterator[list[HostNode]]:
        """Yield the remaining work while holding a lease, so that two submissions cannot both take a chunk."""
        work = work_folder(options.get("work"), self._folder)
        with storage_errors():
            os.makedirs(work, exist_ok=True)
            with lease(f"{work}/host.lease"):
                for run in Run.all(work=work, unfinished=True):
                    if (status := run.status(fresh=True)).plan.is_from_host and status.state == "stalled":
                        run.cancel()
                self.work, self._todo = as_typed(work), self._remaining_work(work)
                try:
                    self.before_submitting()
                    yield self._todo
                finally:
                    self._todo = None

    def _remaining_work(self, work: str) -> list[HostNode]:
        self.flights, remaining = in_flight(work), []
        under_way = {node.name for node in self.graph.nodes if node.uid in self.flights}
        for node in self.graph.nodes:
            taken = [flight.chunks for flight in self.flights.get(node.uid, ())]
            if None in taken or (node.chunks_from and (taken or node.chunks_from in under_way)):
                remaining.append(node.model_copy(update={"chunks": [], "chunks_from": None}))
                continue
            free = (chunk for chunk in node.chunks if not any(chunk in (chunks or ()) for chunks in taken))
            chunks = [chunk for chunk in free if not self.is_done(node, chunk)]
            is_partial = node.is_partial or len(chunks) < len(node.chunks)
            remaining.append(node.model_copy(update={"chunks": chunks, "is_partial": is_partial}))
        return remaining

    def _plan(self, options: PlanOptions) -> tuple[Plan, str]:
        work = work_folder(options.get("work"), self._folder)
        todo = self._remaining_work(work) if self._todo is None else self._todo
        self.work, profile = as_typed(work), find_profile(options.get("engine"))
        python = (named := (profile.file.options or {}).get("python")) or sys.executable

        def start(module: str) -> list[str]:
            # The profile's `setup` may set PYTHONHOME or PYTHONPATH for the application's own Python.
            return module_command(python, module) if named else isolated_command(python, module, added_python_path())

        to_run = [
            node.model_copy(update={"command": self.task_command(node, start)}) if node.has_work else node
            for node in todo
        ]
        nodes, waits_for = _pipeline_nodes(to_run, self.flights, work, python)
        env = dict(zip(self.graph.env, _literal(list(self.graph.env.values())), strict=True))
        # The application decides what is reused. A random value gives each submission's nodes keys of their own.
        env["SUBMIT_SUBMISSION"] = os.urandom(6).hex()
        data = {
            "defaults": {"env": env},
            "nodes": nodes,
            "finally": _literal(self.final_command(python)) or None,
            "metadata": {
                "host_nodes": {node.name: {"uid": node.uid, "data": node.data} for node in todo},
                "on_change": self.change_command(python),
                "waits_for": waits_for,
            },
        }
        self._document = Document(data, self.graph.project)
        for note in self._notes if "warn" in options else ():
            options["warn"](note)
        plan, work = super()._plan(options)
        partial = {node.name for node in todo if node.is_partial}
        plan = replace(plan, nodes=[replace(node, is_partial=node.name in partial) for node in plan.nodes])
        if self.graph.adapt_requests:
            plan = with_adapted_requests(plan, todo, profile, work, verify=self._todo is not None)
        return plan, work


def _in_terms_of_profile(error: SubmitError, nodes: Sequence[HostNode], profile: Profile) -> SubmitError:
    """Reword the refusal of a node's resources, which only the profile can change."""
    has_file = os.path.isfile(profile.document.name)
    where = f"the profile {profile.document.name}" if has_file else "a profile, from `submit init --profile`"
    for node in nodes:
        entry = f"`node_types.{node.type}`" if node.type else "`levels`"
        remedy = f"Set what it asks for under {entry} in {where}, and submit again."
        if isinstance(error, InputError) and f"{error.place}.".startswith(f"nodes.{node.name}."):
            key = error.place.removeprefix(f"nodes.{node.name}").rpartition(".")[2]
            cause = f"{key}: " * bool(key) + error.cause.replace("its `resources`", entry)
            remedy = "\n".join([remedy, *error.remedy.splitlines()[1:]])
            return InputError(cause, remedy, file=error.file, place=node.name)
        if isinstance(error, SchedulerError) and f"the node {node.name!r}" in str(error):
            return type(error)(f"{error}\n  {remedy}")
    return error


def _literal(words: Sequence[str]) -> list[str]:
    """Escape the words, so that nothing in them is read as a placeholder."""
    return [word.replace("{", "{{ '{' }}") if "{{" in word else word for word in words]


def _pipeline_nodes(
    todo: list[HostNode], flights: dict[str, list[InFlight]], work: str, python: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """Translate the nodes into pipeline nodes, adding one that waits for each prerequisite that a live run has.

    Also return the run that each added node waits for.
    """
    listing, waits_for = {node.chunks_from for node in todo}, {}
    nodes = {node.name: _pipeline_node(node, node.name in listing) for node in todo}
    for node in _awaited(todo):
        for flight in flights.get(node.uid, ()):
            name = f"{node.name} (in run {flight.run})"
            arguments = [work, flight.run, flight.node, *sorted(flight.chunks or ())]
            command = _literal([*module_command(python, "submitter.hosts.live_runs"), *arguments])
            for other in nodes.values():
                other["needs"] += [name] if node.name in other["needs"] else []
            # In a bundle, it would keep all of that job's slots idle.
            nodes[name] = {"command": command, "needs": [], "bundle": False, **_NO_RESOURCES}
            waits_for[name] = flight.run
    return nodes, waits_for


def _awaited(nodes: list[HostNode]) -> list[HostNode]:
    """Return the nodes that new work depends on, directly or indirectly, nearest first."""
    import networkx as nx

    by_name = {node.name: node for node in nodes}
    needs: dict[str, Iterable[str]] = {node.name: node.needs for node in nodes}
    needs[""] = [name for node in nodes if node.has_work for name in node.needs]  # a root for the search
    return [by_name[name] for _, name in nx.bfs_edges(nx.from_dict_of_lists(needs, nx.DiGraph), "")]


def _pipeline_node(node: HostNode, lists_chunks: bool) -> dict[str, Any]:
    command = _literal(node.command) or ["true"]
    entry: dict[str, Any] = {"command": command, "needs": list(node.needs), "type": node.type}
    if not node.has_work:
        return {**entry, "chunks": 0, **_NO_RESOURCES}
    entry.update(cpu=node.cpu, ram=node.ram, gpu=node.gpu, resources={"licenses": node.licenses or None})
    if lists_chunks:
        entry.update(env={"SUBMIT_ITEMS": "{{ out }}/items"}, setup='touch "$SUBMIT_ITEMS"')
    if node.chunks_from or node.chunks != [WHOLE]:
        command.append("{{ chunk.item }}")
        entry["chunks"] = {"from": f"{{{{ nodes.{node.chunks_from}.out }}}}/items"} if node.chunks_from else node.chunks
    return entry

"""Starts, watches and takes over the driver process of a local run."""

from __future__ import annotations

import logging
import os
import select
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from .. import processes
from ..engine.base import MachineEngine
from ..errors import InputError, StorageError
from ..interpreter import module_command
from ..names import some_of
from ..planning.plan import Plan, PlannedNode
from ..planning.program import Program, command_line
from ..planning.role_shares import share_per_host
from ..spec.units import format_memory
from ..store import files
from ..store.closing import close
from ..store.controls import confirm_skips, is_ending_tasks
from ..store.driver import RESUME_HINT, Activity, Driver, Warn
from ..store.lease import is_held, lease
from ..store.ledger import DriverChanged, DriverProcesses
from ..store.readiness import Readiness, must_run
from ..store.run_state import Conflict, RunState
from ..store.status import Status
from ..store.task_values import batches, command_values
from .loop import interruptions

logger = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_S = 20.0


class LocalDriver(Driver):
    def __init__(self, engine: MachineEngine) -> None:
        self._engine = engine
        self._process: subprocess.Popen[bytes] | None = None

    def admit(self, plan: Plan, work: str, warn: Warn, *, dry_run: bool) -> Plan:
        machine = self._engine.machine()
        if names := [node.name for node in plan.nodes if node.resources.hosts > 1]:
            what = "roles" if all(plan.nodes[plan.positions[name]].program.roles for name in names) else "processes"
            warn(f"all {what} of {some_of(names)} run on this one machine")
            plan = replace(plan, nodes=[share_per_host(n, 1) if n.resources.hosts > 1 else n for n in plan.nodes])
        for node in plan.requests():
            asked = node.resources
            if "gpus" in asked.outright and asked.gpus[0] > len(machine.gpus):
                raise _too_much(plan, node, "gpus", asked.gpus[0], len(machine.gpus), "use the gpu level instead")
            if "slots" in asked.outright and asked.slots[0] > machine.slots:
                raise _too_much(plan, node, "slots", asked.slots[0], machine.slots, "give --slots")
            if "memory" in asked.outright and (asked.memory_mb or 0) > machine.memory_mb:
                amounts = format_memory(asked.memory_mb or 0), format_memory(machine.memory_mb)
                raise _too_much(plan, node, "memory", *amounts, "use the ram level instead")
        if not machine.gpus and (names := [node.name for node in plan.nodes if node.resources.gpus[0]]):
            warn(f"this machine has no GPU, so {some_of(names)} will run on the CPU")
        return plan

    def preview(self, state: RunState) -> str:
        lines = [f"cd {shlex.quote(state.plan.cwd)}"]
        for position, node in enumerate(state.nodes):
            manifest = state.node_manifest(position)
            grant = {name: f"<{name}>" for name in ("slots", "gpus", "memory_mb")} | {"attempt": "1"}
            todo = [chunk for chunk in range(node.total) if must_run(node, chunk)]
            count = f"{len(todo)} to run, {len(node.results)} reused" if node.chunks else "chunks known at run time"
            lines.append(f"\n# {node.planned.name}: {count}")
            programs = [(Program(*role[3]), f"  # {role[0]} x {role[1]}") for role in manifest.program.roles]
            for chunks in batches(state, position, todo) if manifest.program.batch else ([chunk] for chunk in todo):
                values = command_values(state, position, chunks, 1) | grant
                lines += [
                    shlex.join(command_line(one, values)) + note for one, note in programs or [(manifest.program, "")]
                ]
        return "\n".join(lines)

    def advance(self, state: RunState, *, attached: bool = False, first: bool = False) -> None:
        with lease(state.folder.lease):
            while True:
                state.refresh()
                if state.closed or _is_driving(state.driver):
                    return None
                try:
                    return self._take_over(state, attached)
                except Conflict:
                    continue

    def carry_out_controls(self, state: RunState) -> None:
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_S
        self.advance(state)
        while not state.closed and is_ending_tasks(state) and time.monotonic() < deadline:
            time.sleep(0.02)
            self.advance(state)

    def check_update(self, plan: Plan, updated: Sequence[PlannedNode], work: str, warn: Warn) -> None:
        try:
            self.admit(replace(plan, nodes=updated), work, lambda _: None, dry_run=False)
        except InputError as error:
            raise InputError(error.cause, "Ask for less.", place=error.place) from None

    def judge(self, state: RunState) -> None:
        with lease(state.folder.lease):
            state.refresh()
            if state.driver and not _is_driving(state.driver):
                _end_leftovers(state)
                state.commit_regardless(interruptions(state))

    def _take_over(self, state: RunState, attached: bool) -> None:
        if state.driver:
            logger.info("taking over from driver process %d, which has stopped", state.driver["process"]["pid"])
            _end_leftovers(state)
            state.commit(interruptions(state), DriverChanged(None))
        confirm_skips(state, ())
        if outcome := Readiness(state).final_state():
            close(state, outcome, DriverChanged(None))
        elif attached or not state.paused:
            self._launch(state, attached)

    def _launch(self, state: RunState, attached: bool) -> None:
        with open(state.folder.driver_log if not attached else os.devnull, "ab") as log:
            process = subprocess.Popen(
                [*module_command(sys.executable, "submitter.local.loop"), state.folder.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                # A pipe still carries the message when the disk is full.
                stderr=subprocess.PIPE if attached else log,
                start_new_session=True,
                bufsize=0,
            )
        assert process.stdin is not None
        try:
            owner = processes.identify(os.getpid()) if attached else None
            state.commit(DriverChanged({"process": processes.identify(process.pid), "owner": owner}))
            process.stdin.write(files.encode([self._engine.machine(), attached]).encode() + b"\n")
        except BaseException:
            process.communicate()
            raise
        state.drop_records()
        if attached:
            self._process, self.is_attached = process, True
        else:
            process.stdin.close()
        _CHILDREN[:] = [process, *(child for child in _CHILDREN if child.poll() is None)]

    def observe(self, state: RunState, *, fresh: bool = False) -> Activity:
        state.read_ledger()
        driven = _is_driving(state.driver) or is_held(state.folder.lease)
        # Read again: a driver that has just exited closed the run first.
        if not driven and state.read_ledger():
            driven = _is_driving(state.driver)
        state.read_journals()
        activity = Activity(driven and not state.closed)
        if state.driver and not driven and not state.closed:
            cause = files.last_lines(state.folder.driver_log, 5) or "The process that ran it was killed."
            activity.notes.append(f"{cause}\n{RESUME_HINT}")
        return activity

    def wait(self, state: RunState, status: Status, seconds: float) -> bool:
        process = self._process
        if process is None or process.stderr is None:
            if not status.is_live:
                return False
            time.sleep(seconds)
        elif status.is_final or select.select([process.stderr], [], [], seconds)[0]:
            self._process = None
            message = process.stderr.read().decode(errors="replace").strip()
            process.communicate()
            if message:
                raise StorageError(message)
            return not status.is_final
        return True

    def kill(self, state: RunState) -> None:
        if state.driver and _is_here(state.driver):
            processes.send([state.driver["process"]["pid"]], signal.SIGTERM)
        _end_leftovers(state)

    def survivors(self, state: RunState) -> list[str]:
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_S
        # A live driver on this machine ends its tasks in bounded time, but `finally` takes as long as it takes.
        while state.read_ledger() or (not state.closed and (time.monotonic() < deadline or _is_here(state.driver))):
            if not _is_driving(state.driver):
                self.advance(state)
            time.sleep(0.02)
        if not state.closed:
            # A live driver on another machine would have answered by now.
            state.commit_regardless(DriverChanged(None))
            self.advance(state)
        return []


_CHILDREN: list[subprocess.Popen[bytes]] = []
"""Keeps an attached driver's pipe open for as long as this process lives, and reaps drivers that have ended."""


def _too_much(plan: Plan, node: PlannedNode, key: str, asked: object, here: object, otherwise: str) -> InputError:
    return InputError(
        f"it asks for {asked}, and this machine has {here}",
        f"Ask for less, {otherwise}, or choose a cluster with --engine.",
        file=plan.file or "",
        place=f"nodes.{node.name}.resources.{key}",
    )


def _is_here(driver: DriverProcesses | None) -> bool:
    return driver is not None and processes.is_alive(driver["process"]) is True


def _is_driving(driver: DriverProcesses | None) -> bool:
    """Whether the driver and its owner are alive. A process that we cannot see is assumed to be."""
    both = filter(None, (driver["process"], driver["owner"])) if driver else ()
    return driver is not None and all(processes.is_alive(process) is not False for process in both)


def _end_leftovers(state: RunState) -> None:
    """Wait for a stopped run's driver and workers to exit, and kill the tasks that have outlived them all."""
    deadline = time.monotonic() + SHUTDOWN_TIMEOUT_S
    while True:
        state.read_journals()
        supervisors = [
            reader.header["process"] for reader in state.journals.values() if reader.header and not reader.end
        ]
        supervisors += [state.driver["process"]] if state.driver else []
        alive = [supervisor["pid"] for supervisor in supervisors if processes.is_alive(supervisor)]
        strays = [] if alive else processes.with_variable(f"SUBMIT_RUN={state.header.id}")
        if not alive and (not strays or time.monotonic() > deadline):
            state.read_journals()
            return
        processes.send(alive if time.monotonic() > deadline else strays, signal.SIGKILL)
        time.sleep(0.01)

"""Runs one attempt of one chunk, and records it."""

from __future__ import annotations

import errno
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..planning.program import VARIABLES, NodeManifest, Program, command_line, render, task_variables
from ..processes import OomKillCounter
from ..store import files
from ..store.expected import TaskChecks
from ..store.journal import Attempt, JournalWriter
from ..store.layout import RunFolder
from ..store.records import TaskFiles
from .supervisor import CannotStart, LazyLog, Outcome, Supervisor
from .task_files import AttemptFiles, FileKeeper

_KILLED, _TERMINATED = 128 + signal.SIGKILL, 128 + signal.SIGTERM
_BROKEN_PIPE = 128 + signal.SIGPIPE
_BROKEN_PIPE_DETAIL = (
    "that means SIGPIPE: a reader such as `head` closed its pipe early, which `pipefail` makes a failure. "
    "If that is meant, start the command with `set +o pipefail;`"
)
OWN_SIGNAL_DELAY_S = 0.5
"""A scheduler signals a job's processes one by one, so the task can die before the runner hears."""


class Grant(NamedTuple):
    """What an attempt is given."""

    attempt: int
    slots: int
    gpus: int
    memory_mb: int
    time_s: int | None = None
    enforce_memory: bool = False
    devices: str | None = None
    """For CUDA_VISIBLE_DEVICES, where no scheduler sets it."""


class TaskRunner:
    def __init__(
        self,
        folder: RunFolder,
        run_id: str,
        cwd: str,
        supervisor: Supervisor,
        journal: JournalWriter,
        host: str,
        job: str | None = None,
    ) -> None:
        self._folder, self._cwd, self._host, self._job = folder, cwd, host, job
        self._supervisor, self._journal = supervisor, journal
        self.hosts = 1
        self.launcher: Sequence[str] = ()
        """For an allocation of several hosts: a prefix that runs a command once on each, with SUBMIT_HOST set."""
        self.is_revoked: Callable[[], bool] = lambda: False
        """Whether the task may since have been given to another runner."""
        self.files = FileKeeper(folder, run_id, cwd)
        self._kills = OomKillCounter()
        self._inherited = {name: value for name, value in os.environ.items() if name not in VARIABLES.values()}
        self._inherited.update(
            PWD=cwd, SUBMIT_HOST=host, SUBMIT_RUN=run_id, SUBMIT_ROLE="", SUBMIT_RANK="0", SUBMIT_RANKS="1"
        )

    def run(
        self,
        node: NodeManifest,
        chunk: int,
        values: dict[str, str],
        grant: Grant,
        checks: TaskChecks,
        fault: str | None,
    ) -> tuple[Attempt, TaskFiles | None]:
        """Run an attempt, and write its start, its files and its end to the journal.

        `values` fill the chunk's placeholders. With a `fault` in a prerequisite's files, the command is not started.
        """
        values.update(
            slots=str(grant.slots), gpus=str(grant.gpus), memory_mb=str(grant.memory_mb), attempt=str(grant.attempt)
        )
        attempt_files = AttemptFiles(self.files, node, chunk, values, checks)
        outcome = Outcome(None, "changed_input", fault) if fault else attempt_files.prepare()
        attempt = Attempt(
            grant.attempt, self._host, self._job, _now(), grant.slots, grant.gpus, grant.memory_mb, grant.time_s
        )
        self._journal.write(node.number, chunk, attempt, attempt_files.at_start())
        outcome = outcome or self._execute(node, chunk, values, grant)
        ended = _now()
        if self.is_revoked():
            # The task's files may now be another attempt's, so they are neither recorded nor put back.
            outcome, record = outcome._replace(reason="interrupted", detail="the scheduler had given its job up"), None
        else:
            outcome, record = attempt_files.conclude(outcome)
        attempt = Attempt(*attempt[:8], ended, *outcome)
        self._journal.write(node.number, chunk, attempt, record)
        if record and record.attempt and node.program.publish:
            attempt_files.publish(record)
        return attempt, record

    def _execute(self, node: NodeManifest, chunk: int, values: dict[str, str], grant: Grant) -> Outcome:
        env = self._inherited.copy()
        if grant.devices is not None:
            env["CUDA_VISIBLE_DEVICES"] = grant.devices
        env.update(task_variables(node, values))
        log = LazyLog(self._folder.log(node.number, node.name, chunk, grant.attempt))
        try:
            memory_limit = grant.memory_mb if grant.enforce_memory else None
            if node.program.roles:
                from .roles import RolesAttempt

                roles = RolesAttempt(node, values, log.path, self.hosts, self.launcher)
                outcome = self._supervisor.run(roles.argv, env, log, grant.time_s, memory_limit)
                outcome = roles.conclude(outcome, log)
            else:
                outcome = self._run_command(node.program, values, env, log, grant.time_s, memory_limit)
        except (OSError, ValueError) as error:
            detail = f"it could not be started: {error}"
            log.write(f"{detail}\n".encode(errors="replace"))
            return Outcome(127 if getattr(error, "errno", None) == errno.ENOENT else 126, "cannot_start", detail)
        finally:
            log.close()
        return self._refine(outcome, values)

    def _run_command(
        self,
        program: Program,
        values: Mapping[str, str],
        env: Mapping[str, str],
        log: LazyLog,
        time_s: int | None,
        memory_mb: int | None,
    ) -> Outcome:
        if program.shortcut and not _shell_is_customised(env, name := render(program.shortcut[0], values)):
            try:
                argv = [name, *(render(word, values) for word in program.shortcut[1:])]
                return self._supervisor.run(argv, env, log, time_s, memory_mb)
            except CannotStart:
                pass  # The shell runs a script that has no `#!`, and gives its usual message for any other fault.
        argv = files.with_script_file(command_line(program, values), log.path)
        return self._supervisor.run(argv, env, log, time_s, memory_mb)

    def _refine(self, outcome: Outcome, values: Mapping[str, str]) -> Outcome:
        """Look for a better reason than the exit code gives: lack of memory, a stop, a full disk or a closed pipe."""
        if outcome.reason not in (None, "exit", "signal"):
            return outcome
        # In a control group of the job's own, any kill was this task's, whatever it then exited with.
        own_group = self._job is not None and self._kills.is_of_a_job
        if (own_group or outcome.exit_code == _KILLED) and self._kills.has_risen():
            return outcome._replace(reason="out_of_memory", detail="the kernel ended it for lack of memory")
        if self._job is not None and outcome.exit_code in (_KILLED, _TERMINATED):
            self._supervisor.pause(OWN_SIGNAL_DELAY_S)
            if self._supervisor.stopping:
                return outcome._replace(reason="interrupted", detail="the runner was told to stop")
        if outcome.reason == "exit" and outcome.exit_code == _BROKEN_PIPE:
            return outcome._replace(detail=_BROKEN_PIPE_DETAIL)
        if outcome.reason and _is_full(values["out"]):
            return outcome._replace(detail=f"the disk that holds {values['out']} is full")
        return outcome


def _shell_is_customised(env: Mapping[str, str], program: str) -> bool:
    """Whether bash might take the name for something else: an inherited function, or a program under `~`."""
    if "~" in env.get("PATH", "~") or "BASH_ENV" in env or "SHELLOPTS" in env:
        return True
    return f"BASH_FUNC_{program}%%" in env or f"BASH_FUNC_{program}()" in env


def _now() -> float:
    """The time, cut to microseconds for a shorter journal. `round` is several times slower."""
    return int(time.time() * 1e6) / 1e6


def _is_full(folder: str) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    return disk.f_blocks > 0 and disk.f_bavail == 0

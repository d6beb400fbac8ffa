"""Runs one attempt of one chunk, and records it."""

from __future__ import annotations

import errno
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..planning.program import (
    OUTS,
    OUTS_FILE,
    VARIABLES,
    Checkpoint,
    Mpi,
    NodeManifest,
    Program,
    command_line,
    render,
    split_words,
    task_variables,
)
from ..processes import OomKillCounter
from ..store import files
from ..store.expected import TaskChecks
from ..store.journal import Attempt, JournalWriter
from ..store.layout import RunFolder, outs_file
from ..store.records import TaskFiles
from .supervisor import STOPPED, CannotStart, LazyLog, Limits, Outcome, Supervisor
from .task_files import AttemptFiles, FileKeeper

if TYPE_CHECKING:
    from .functions import Interpreter

_KILLED, _TERMINATED = 128 + signal.SIGKILL, 128 + signal.SIGTERM
_BROKEN_PIPE = 128 + signal.SIGPIPE
_BROKEN_PIPE_DETAIL = (
    "that means SIGPIPE: a reader such as `head` closed its pipe early, which `pipefail` makes a failure. "
    "If that is meant, start the command with `set +o pipefail;`"
)
_JOB_SIZE_VARIABLES = {"SLURM_CPUS_PER_TASK": "slots", "NSLOTS": "slots", "SLURM_MEM_PER_NODE": "memory_mb"}
"""Scripts size their work by these, so in a bundle each task gets its own share in them."""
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


class SharedJob(NamedTuple):
    """The bundle that a worker is in."""

    name: str
    host: str
    revocation: str
    """The file that says that the scheduler has given the job up."""
    grace_s: float


class TaskOrder(NamedTuple):
    """One chunk to run."""

    chunk: int
    values: dict[str, str]
    """For its placeholders."""
    checks: TaskChecks
    fault: str | None
    """What is wrong with a prerequisite's files. The command is then not started."""


class OpenAttempt(NamedTuple):
    """An attempt whose start is in the journal."""

    node: NodeManifest
    chunk: int
    values: dict[str, str]
    attempt: Attempt
    files: AttemptFiles
    outcome: Outcome | None
    """Set if its command must not be started."""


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
        self.shares_job = False
        """Whether other tasks run in the same scheduler job."""
        self.hosts = 1
        self.launcher: Sequence[str] = ()
        """For an allocation of several hosts: a prefix that runs a command once on each, with SUBMIT_HOST set."""
        self.mpi_launcher: Sequence[str] = ()
        """The engine's command that starts MPI ranks. `-n N` is added to it."""
        self.is_cancelled: Callable[[], bool] = lambda: False
        self.interpreter: Interpreter | None = None
        self._working_in = ""
        self.is_revoked: Callable[[], bool] = lambda: False
        """Whether the task may since have been given to another runner."""
        self.files = FileKeeper(folder, run_id, cwd)
        self._kills = OomKillCounter()
        self._inherited = {name: value for name, value in os.environ.items() if name not in VARIABLES.values()}
        self._inherited.update(
            PWD=cwd, SUBMIT_HOST=host, SUBMIT_RUN=run_id, SUBMIT_ROLE="", SUBMIT_RANK="0", SUBMIT_RANKS="1"
        )

    def run(self, node: NodeManifest, order: TaskOrder, grant: Grant) -> tuple[Attempt, TaskFiles | None]:
        """Run an attempt, and write its start, its files and its end to the journal."""
        opened = self.begin(node, order, grant)
        outcome = opened.outcome or self.execute(
            node, order.chunk, order.values, grant, order.checks.has_no_restart_left
        )
        return self.end(opened, outcome)

    def begin(self, node: NodeManifest, order: TaskOrder, grant: Grant, *, in_batch: bool = False) -> OpenAttempt:
        """Ask `when`, check and prepare the files, and record the start."""
        chunk, values, checks, fault = order
        values.update(
            slots=str(grant.slots), gpus=str(grant.gpus), memory_mb=str(grant.memory_mb), attempt=str(grant.attempt)
        )
        attempt_files = AttemptFiles(self.files, node, chunk, values, checks)
        attempt = Attempt(
            grant.attempt, self._host, self._job, self.now(), grant.slots, grant.gpus, grant.memory_mb, grant.time_s
        )
        outcome = Outcome(None, "changed_input", fault) if fault else None
        if node.program.when and not (outcome or checks.is_remade or attempt_files.continues):
            self._journal.write(node.number, chunk, attempt, in_batch=in_batch)
            outcome = self._ask(node, chunk, values, grant)
        outcome = outcome or attempt_files.prepare()
        self._journal.write(node.number, chunk, attempt, attempt_files.at_start(), in_batch=in_batch)
        return OpenAttempt(node, chunk, values, attempt, attempt_files, outcome)

    def end(
        self, opened: OpenAttempt, outcome: Outcome, span: tuple[float, float] | None = None, batch: Sequence[int] = ()
    ) -> tuple[Attempt, TaskFiles | None]:
        """Check and record the files, and record the end. A chunk of a `batch` has its share of the time as `span`."""
        node, chunk, _, attempt, attempt_files, _ = opened
        started, ended = span or (attempt.started, self.now())
        if self.is_revoked():
            # The task's files may now be another attempt's, so they are neither recorded nor put back.
            outcome, record = outcome._replace(reason="interrupted", detail="the scheduler had given its job up"), None
        else:
            outcome, record = attempt_files.conclude(outcome)
        record = record._replace(batch=batch) if batch and record and record.attempt else record
        attempt = Attempt._make((*attempt[:3], started, *attempt[4:8], ended, *outcome))
        self._journal.write(node.number, chunk, attempt, record)
        if record and record.attempt and node.program.publish:
            attempt_files.publish(record)
        return attempt, record

    @staticmethod
    def now() -> float:
        """The time, cut to microseconds for a shorter journal. `round` is several times slower."""
        return int(time.time() * 1e6) / 1e6

    def is_stopping(self) -> bool:
        """Whether the runner must stop. If its claim has been revoked, this also ends the task that is running."""
        self._supervisor.stopping |= self.is_revoked()
        return self._supervisor.stopping

    def log_path(self, node: NodeManifest, chunk: int, attempt: int) -> str:
        return self._folder.log(node.number, node.name, chunk, attempt)

    def end_interpreter(self) -> None:
        if self.interpreter:
            self.interpreter.end()

    def _ask(self, node: NodeManifest, chunk: int, values: dict[str, str], grant: Grant) -> Outcome | None:
        """Run the node's `when` command. Returns None if it says to go ahead."""
        question = node._replace(
            program=Program(node.program.when, node.program.env, (), node.program.uses, folder=node.program.folder)
        )
        outcome = self.execute(question, chunk, values, grant)
        if outcome.reason == "exit" and outcome.exit_code == 1:
            return outcome._replace(reason="skipped", detail="its `when` command said no")
        if outcome.reason in ("exit", "signal", "cannot_start"):
            return outcome._replace(detail=outcome.detail or "that was its `when` command, for which only 1 means no")
        return outcome if outcome.reason else None

    def execute(
        self, node: NodeManifest, chunk: int, values: dict[str, str], grant: Grant, has_no_restart_left: bool = False
    ) -> Outcome:
        """Run the node's work with these values, and wait for its end."""
        program, log = node.program, LazyLog(self.log_path(node, chunk, grant.attempt))
        limits = Limits(grant.time_s, grant.memory_mb if grant.enforce_memory else None)
        if program.checkpoint:
            from .checkpoint import Notice

            rule = Checkpoint(*program.checkpoint)
            limits = limits._replace(
                notice=Notice(rule, grant.time_s, bool(program.mpi), self._supervisor, self.is_cancelled)
            )
        try:
            values, env = self._set_up(node, values, grant, log.path)
            outcome = self._start_work(node, values, env, log, limits)
        except (OSError, ValueError) as error:
            detail = f"it could not be started: {error}"
            log.write(f"{detail}\n".encode(errors="replace"))
            return Outcome(127 if getattr(error, "errno", None) == errno.ENOENT else 126, "cannot_start", detail)
        finally:
            log.close()
        outcome = self._refine(outcome, values)
        return limits.notice.conclude(outcome, has_no_restart_left) if limits.notice else outcome

    def _set_up(
        self, node: NodeManifest, values: dict[str, str], grant: Grant, log: str
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Enter the task's folder, and return all of its values and its environment."""
        program, env = node.program, self._inherited.copy()
        if (folder := os.path.join(self._cwd, program.folder)) != self._working_in:
            os.chdir(folder)
            self._working_in = folder
        if program.folder:
            env["PWD"] = os.path.normpath(os.path.join(self._cwd, program.folder))
        if grant.devices is not None:
            env["CUDA_VISIBLE_DEVICES"] = grant.devices
        if self.shares_job:
            env.update({name: values[amount] for name, amount in _JOB_SIZE_VARIABLES.items() if name in env})
            self._kills.has_risen()  # Kills before now were other tasks'.
        for index, name in enumerate(program.uses):
            if name.startswith(OUTS_FILE):
                os.makedirs(os.path.dirname(log), exist_ok=True)
                folders = split_words(values[OUTS + name.removeprefix(OUTS_FILE)])
                files.replace(path := outs_file(log, index), "".join([f"{one}\n" for one in folders]))
                values = {**values, name: path}
        if program.mpi:
            from .mpi import rank_values, rank_variables

            values = values | rank_values(Mpi(*program.mpi), values, self.hosts, self.mpi_launcher)
            env.update(rank_variables(Mpi(*program.mpi), env))
        env.update(task_variables(node, values))
        return values, env

    def _start_work(
        self, node: NodeManifest, values: Mapping[str, str], env: Mapping[str, str], log: LazyLog, limits: Limits
    ) -> Outcome:
        program = node.program
        if program.call:
            from .functions import Interpreter

            self.interpreter = self.interpreter or Interpreter(self._supervisor)
            return self.interpreter.call(program, values, env, log, limits)
        self.end_interpreter()
        if program.roles:
            from .roles import RolesAttempt

            roles = RolesAttempt(node, values, log.path, self.hosts, self.launcher)
            return roles.conclude(self._supervisor.run(roles.argv, env, log, limits), log)
        if program.shortcut and not _shell_is_customised(env, name := render(program.shortcut[0], values)):
            try:
                argv = [name, *(render(word, values) for word in program.shortcut[1:])]
                return self._supervisor.run(argv, env, log, limits)
            except CannotStart:
                pass  # The shell runs a script that has no `#!`, and gives its usual message for any other fault.
        return self._supervisor.run(files.with_script_file(command_line(program, values), log.path), env, log, limits)

    def _refine(self, outcome: Outcome, values: Mapping[str, str]) -> Outcome:
        """Look for a better reason than the exit code gives: lack of memory, a stop, a full disk or a closed pipe."""
        if outcome.reason not in (None, "exit", "signal"):
            return outcome
        # In a control group of the job's own, any kill was this task's, whatever it then exited with.
        own_group = self._job is not None and self._kills.is_of_a_job and not self.shares_job
        if (own_group or outcome.exit_code == _KILLED) and self._kills.has_risen():
            return outcome._replace(reason="out_of_memory", detail="the kernel ended it for lack of memory")
        if self._job is not None and outcome.exit_code in (_KILLED, _TERMINATED):
            self._supervisor.pause(OWN_SIGNAL_DELAY_S)
            if self._supervisor.stopping:
                return outcome._replace(reason=STOPPED[0], detail=STOPPED[1])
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


def _is_full(folder: str) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    return disk.f_blocks > 0 and disk.f_bavail == 0

"""Starts one process tree, keeps its log, enforces its limits and leaves nothing of it behind."""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, AnyStr, NamedTuple

from .. import processes
from ..store.files import to_bytes, write_all
from ..store.journal import Reason

if TYPE_CHECKING:
    from .checkpoint import Notice
    from .functions import Exchange

STOPPED: tuple[Reason, str] = ("interrupted", "the runner was told to stop")
LINGER_S = 2.0
"""How long helpers such as `>(gzip)` may go on after the command itself has exited."""
FIRST_CHECK_S, MAX_CHECK_INTERVAL_S = 0.1, 1.0
MAX_SAMPLE_INTERVAL_S = 15.0
# Python ignores these, and a child would inherit that.
_RESTORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)
_DUP2 = os.POSIX_SPAWN_DUP2


class Outcome(NamedTuple):
    exit_code: int | None
    reason: Reason | None = None
    detail: str | None = None
    peak_mb: float | None = None
    cpu_s: float | None = None


class Limits(NamedTuple):
    time_s: float | None = None
    memory_mb: int | None = None
    notice: Notice | None = None


class CannotStart(OSError):
    """The command could not be started, so none of it has run."""


class LazyLog:
    """A log that exists only once there is something in it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None

    def write(self, data: bytes) -> None:
        # A log that cannot be kept is no reason to throw the task's work away.
        with suppress(OSError):
            if self._descriptor is None:
                self._descriptor = self._open()
            write_all(self._descriptor, data)

    def _open(self) -> int:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        try:
            return os.open(self.path, flags, 0o666)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            return os.open(self.path, flags, 0o666)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


class Supervisor:
    """Runs commands one at a time. It stops on a signal, or when `parent_pipe` closes because the parent died."""

    def __init__(self, parent_pipe: int) -> None:
        processes.become_subreaper()
        self.stopping = False
        self.is_signalled = self.is_warned = False
        """Whether a signal made it stop, and whether one has said that the job will soon be ended."""
        self.on_check: Callable[[], object] = lambda: None
        """Called now and then while a task runs, first after FIRST_CHECK_S or when it lingers."""
        self._parent_pipe = parent_pipe
        self._path = os.environ.get("PATH")
        self._last_search: tuple[str, str | None, str | None] | None = None
        self._last_found = ""
        self._output = -1
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in processes.WARNING_SIGNALS:
            signal.signal(number, self._warn)
        for number in processes.STOP_SIGNALS:
            signal.signal(number, self._stop)
        self._poll = select.poll()
        self._poll.register(self._wakeup, select.POLLIN)
        self._poll.register(parent_pipe, 0)

    def _stop(self, *_: object) -> None:
        self.stopping = self.is_signalled = True

    def _warn(self, *_: object) -> None:
        self.is_warned = True

    def pause(self, seconds: float) -> None:
        """Sleep, unless told to stop."""
        until = time.monotonic() + seconds
        while not self.stopping and (left := until - time.monotonic()) > 0:
            self._wait(left, None)

    def run(self, argv: Sequence[str], env: Mapping[str, str], log: LazyLog, limits: Limits) -> Outcome:
        process = self.start(argv, env)
        try:
            return self.watch(process, log, limits)
        finally:
            self.release(process)

    def start(self, argv: Sequence[str], env: Mapping[str, str], channel: int | None = None) -> Process:
        """Start a command, with `channel` as its descriptor 3. The caller watches it, and then releases it."""
        # The writing end stays open here. Otherwise each exit would wake the runner twice: by the pipe, and by SIGCHLD.
        output, writer = os.pipe2(os.O_CLOEXEC)
        try:
            pid = self._spawn(argv, env, writer, channel)
        except BaseException as error:
            os.close(output)
            os.close(writer)
            if isinstance(error, OSError):
                raise CannotStart(error.errno, error.strerror, argv[0]) from None
            raise
        os.set_blocking(output, False)
        return Process(pid, output, writer)

    def release(self, process: Process) -> None:
        if not process.is_over and process.reap():
            processes.end_descendants()
            process.reap()
        os.close(process.output)
        os.close(process.writer)

    def _spawn(self, argv: Sequence[str], env: Mapping[str, str], output: int, channel: int | None) -> int:
        # The program is looked up on the task's own PATH.
        if (path := env.get("PATH")) and path != self._path:
            os.environb[b"PATH"], self._path = to_bytes(path), path
        actions = [(_DUP2, self._null, 0), (_DUP2, output, 1), (_DUP2, output, 2)]
        actions += [] if channel is None else [(_DUP2, channel, 3)]

        def spawn(program: AnyStr, words: Sequence[AnyStr], variables: Mapping[AnyStr, AnyStr]) -> int:
            # A group of its own keeps a script's `kill 0` from reaching the runner.
            return os.posix_spawnp(
                program, list(words), variables, file_actions=actions, setpgroup=0, setsigdef=_RESTORED_SIGNALS
            )

        try:
            return spawn(self._find_program(argv[0], env), argv, env)
        except UnicodeEncodeError:
            variables = {to_bytes(name): to_bytes(text) for name, text in env.items()}
            return spawn(to_bytes(argv[0]), list(map(to_bytes, argv)), variables)

    def _find_program(self, name: str, env: Mapping[str, str]) -> str:
        """Search the PATH once for all of a node's tasks. A search costs a tenth of a short task's time."""
        if "/" in name or not self._path or env.get("SUBMIT_CHUNKS") == "1":
            return name
        if (search := (name, self._path, env.get("SUBMIT_NODE"))) != self._last_search:
            # Not `shutil.which`, because importing that would slow the start of every job.
            paths = (os.path.join(folder or ".", name) for folder in self._path.split(":"))
            found = (path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path))
            self._last_search, self._last_found = search, next(found, name)
        return self._last_found

    def _wait(self, seconds: float, log: LazyLog | None) -> None:
        for descriptor, _ in self._poll.poll(seconds * 1000):
            if descriptor == self._wakeup:
                os.read(descriptor, 4096)
            elif descriptor == self._parent_pipe:
                self._poll.unregister(descriptor)
                self.stopping = True
            elif log is not None and descriptor == self._output:
                self._copy_output(log)

    def _copy_output(self, log: LazyLog) -> bool:
        """Copy what the task has printed to its log, and return whether there may be more."""
        try:
            log.write(os.read(self._output, 1 << 16))
        except BlockingIOError:
            return False
        return True

    def watch(self, process: Process, log: LazyLog, limits: Limits, exchange: Exchange | None = None) -> Outcome:
        """Wait until the process tree has ended or, with `exchange`, until the process has answered."""
        self._output = process.output
        self._poll.register(process.output, select.POLLIN)
        try:
            stopped_for = self._monitor(process, log, limits, exchange)
        finally:
            self._poll.unregister(process.output)
            if exchange:
                self._expect(exchange, False)
        answer = exchange and exchange.outcome
        if not answer and not process.is_over:
            over_memory = stopped_for is not None and stopped_for[0] == "out_of_memory"
            processes.end_descendants(0 if over_memory else processes.TERMINATION_GRACE_S)
            process.reap()
        while self._copy_output(log):
            pass
        return answer or process.outcome(stopped_for)

    def _expect(self, exchange: Exchange, is_open: bool) -> None:
        if is_open:
            self._poll.register(exchange.descriptor, select.POLLIN | (select.POLLOUT if exchange.is_sending else 0))
        else:
            with suppress(KeyError):
                self._poll.unregister(exchange.descriptor)

    def _monitor(
        self, process: Process, log: LazyLog, limits: Limits, exchange: Exchange | None
    ) -> tuple[Reason, str] | None:
        """Wait for the end, or return why the process must be stopped."""
        time_s, memory_mb, notice = limits
        elapsed, exited_at, interval = 0.0, None, FIRST_CHECK_S
        used, next_sample = 0.0, MAX_CHECK_INTERVAL_S
        next_check, before = interval, time.monotonic()
        if exchange:
            self._expect(exchange, exchange.step())
        while not (exchange and exchange.outcome):
            notice_s = notice and notice.wake_at_s()
            until = min(next_check, time_s or next_check, notice_s if notice_s and notice_s > elapsed else next_check)
            self._wait(max(0.0, until - elapsed), log)
            now = time.monotonic()
            # A long gap means that the scheduler suspended the job, which uses none of its time.
            elapsed, before = elapsed + min(now - before, 5 * MAX_CHECK_INTERVAL_S), now
            was_running = process.status is None
            any_left = process.reap()
            if exchange:
                self._expect(exchange, exchange.step())
            pid = process.pid if process.status is None else None
            is_saving = notice is not None and notice.is_saving(elapsed, pid)
            if self.stopping and was_running and not is_saving:
                return STOPPED
            if not any_left:
                break
            if pid is None and not is_saving:
                self.on_check()
                exited_at = exited_at or elapsed
                next_check, time_s = elapsed + FIRST_CHECK_S, None
                if self.stopping or elapsed > exited_at + LINGER_S:
                    break
            elif time_s and elapsed >= time_s:
                return "timeout", f"it ran for longer than its limit of {time_s:g} s"
            elif elapsed >= next_check:
                self.on_check()
                interval = min(interval * 1.3, MAX_CHECK_INTERVAL_S)
                next_check = elapsed + interval
                # `wait4` reports only the largest process, so the tree is sampled too, less and less often.
                if memory_mb or elapsed >= next_sample:
                    next_sample = elapsed + min(elapsed, MAX_SAMPLE_INTERVAL_S)
                    used = processes.memory_in_use_mb(memory_mb or process.peak_mb)
                    process.peak_mb = max(process.peak_mb, used)
                if memory_mb and used > memory_mb:
                    return "out_of_memory", f"it used {used:.0f} MB, over its limit of {memory_mb} MB"
        return None


class Process:
    """A command and all that it starts. It reaps them, and adds up what they used."""

    def __init__(self, pid: int, output: int, writer: int) -> None:
        self.pid, self.output, self.writer = pid, output, writer
        self.is_over = False
        """Whether no process is left."""
        self.status: int | None = None
        self.peak_mb = 0.0
        self.cpu_s = 0.0

    def reap(self) -> bool:
        """Collect the children that have exited, and return whether any is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self.is_over = True
                return False
            if pid == 0:
                return True
            self.peak_mb = max(self.peak_mb, usage.ru_maxrss / 1024)
            self.cpu_s += usage.ru_utime + usage.ru_stime
            if pid == self.pid:
                self.status = status

    def is_alive(self) -> bool:
        return self.reap() and self.status is None

    def outcome(self, stopped_for: tuple[Reason, str] | None) -> Outcome:
        code = None if self.status is None else os.waitstatus_to_exitcode(self.status)
        reason, detail = stopped_for or (None, None)
        if code is not None and code < 0:
            if stopped_for is None:
                reason, detail = "signal", f"it was ended by signal {-code} ({signal.strsignal(-code)})"
            code = 128 - code
        elif code and stopped_for is None:
            reason = "exit"
        return Outcome(code, reason, detail, round(self.peak_mb * 10) / 10, round(self.cpu_s * 1000) / 1000)

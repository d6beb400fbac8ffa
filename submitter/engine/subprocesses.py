"""The one place where a scheduler's commands are run and logged."""

from __future__ import annotations

import logging
import os
import re
import shlex
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import NamedTuple, TypeVar

from ..errors import SchedulerError, SchedulerUnreachable

logger = logging.getLogger(__name__)
T = TypeVar("T")
MAX_OUTPUT_MB = 256
MAX_LOGGED_CHARS = 2000
_SECRET = re.compile(r"(\b[A-Z_][A-Z0-9_]+=|--export=|\beyJ).*")
"""The rest of a line after a variable's name, sbatch's `--export` or the start of a JSON web token."""


class Reply(NamedTuple):
    """A command that has ended, with its exit code and output."""

    argv: Sequence[str]
    code: int
    stdout: str
    stderr: str

    def describe(self) -> str:
        lines = f"{self.stderr}\n{self.stdout}".splitlines()[-20:]
        output = "\n".join(f"  {line[:500]}" for line in lines if line.strip())
        return f"`{shlex.join(self.argv)[:300]}` exited with {self.code}" + (f":\n{output}" if output else ".")

    def read(self, parse: Callable[[str], T]) -> T:
        """Parse stdout. Raise SchedulerUnreachable if the command failed or `parse` raises ValueError."""
        if self.code:
            raise SchedulerUnreachable(self.describe())
        try:
            return parse(self.stdout)
        except ValueError as error:
            raise SchedulerUnreachable(f"A reply cannot be read: {str(error)[:300]}\n{self.describe()}") from None


def run_command(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    timeout_s: float,
    give_up_on: str | None = None,
    log_reply: bool = True,
) -> Reply:
    """Run a command without a shell, and log it. Kill it if `give_up_on` appears in its stderr.

    Pass `log_reply=False` for a command that prints a credential or a job's environment.
    """
    started = time.monotonic()
    reply, error = _execute(argv, env, timeout_s, give_up_on)
    if logger.isEnabledFor(logging.DEBUG):
        # What follows -v is a list of variables, as in `qsub -v name=value`.
        words = ("[hidden]" if flag == "-v" else redact(str(word), env) for flag, word in pairwise(["", *argv]))
        outcome = f"failed: {error}" if error else f"exited with {reply.code}"
        output = redact(f"{reply.stderr}\n{reply.stdout}", env) if log_reply else "[reply not logged]"
        logger.debug("%s took %.3f s and %s\n%s", shlex.join(words), time.monotonic() - started, outcome, output)
    if error:
        raise error
    return reply


def redact(text: str, env: Mapping[str, str]) -> str:
    """Make text fit for the log: hide tokens, `NAME=value` and the values in `env`, and then shorten it."""
    for name, value in sorted(env.items(), key=lambda item: -len(item[1])):
        # A short value, such as 1, is hidden only after its name. Otherwise it would match all over the text.
        secret, mask = (value, f"${{{name}}}") if len(value) >= 6 else (f"{name}={value}", f"{name}=[hidden]")
        text = text.replace(secret, mask)
    text = _SECRET.sub(r"\1[hidden]", text).strip()
    left_out = len(text) - MAX_LOGGED_CHARS
    return f"{text[:MAX_LOGGED_CHARS]} [{left_out:,} more characters]" if left_out > 0 else text


def _execute(
    argv: Sequence[str], env: Mapping[str, str], timeout_s: float, give_up_on: str | None
) -> tuple[Reply, SchedulerError | None]:
    """Return what the command printed, and the error to raise if it could not start or finish."""
    try:
        process = Popen(argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=env, start_new_session=True)
    except OSError as error:
        remedy = "Use a host that has the scheduler's commands on its PATH."
        return _reply(argv), SchedulerError(f"cannot run {argv[0]}: {error.strerror}\n  {remedy}")
    deadline = time.monotonic() + timeout_s
    with process:
        try:
            while True:
                try:
                    stdout, stderr = process.communicate(timeout=0.25)
                    return _reply(argv, stdout, stderr, process.returncode), None
                except TimeoutExpired as so_far:
                    stdout, stderr = so_far.stdout or b"", so_far.stderr or b""
                if len(stdout) + len(stderr) > MAX_OUTPUT_MB << 20:
                    return _reply(argv), SchedulerUnreachable(f"{argv[0]} printed over {MAX_OUTPUT_MB} MB.")
                if give_up_on and give_up_on.encode() in stderr:
                    return _reply(argv, stdout, stderr), None
                if time.monotonic() > deadline:
                    timeout = SchedulerUnreachable(f"{argv[0]} gave no answer within {timeout_s:g} s.")
                    return _reply(argv, stdout, stderr), timeout
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _reply(argv: Sequence[str], stdout: bytes = b"", stderr: bytes = b"", code: int = -signal.SIGKILL) -> Reply:
    return Reply(argv, code, stdout.decode(errors="replace"), stderr.decode(errors="replace"))

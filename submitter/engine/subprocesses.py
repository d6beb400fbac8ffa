"""The one place where a scheduler's commands are run."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ..errors import SchedulerError, SchedulerUnreachable

T = TypeVar("T")
MAX_OUTPUT_MB = 256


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
    argv: Sequence[str], *, env: Mapping[str, str], timeout_s: float, give_up_on: str | None = None
) -> Reply:
    """Run without a shell. `give_up_on` is a complaint after which the command would only sleep and retry."""
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            start_new_session=True,
        )
    except OSError as error:
        raise SchedulerError(
            f"cannot run {argv[0]}: {error.strerror}\n  Use a host that has the scheduler's commands on its PATH."
        ) from None
    deadline = time.monotonic() + timeout_s
    with process:
        try:
            while True:
                try:
                    stdout, stderr = process.communicate(timeout=0.25)
                    return Reply(argv, process.returncode, _text(stdout), _text(stderr))
                except subprocess.TimeoutExpired as so_far:
                    if len(so_far.stdout or b"") + len(so_far.stderr or b"") > MAX_OUTPUT_MB << 20:
                        raise SchedulerUnreachable(f"{argv[0]} printed over {MAX_OUTPUT_MB} MB.") from None
                    if give_up_on and give_up_on in _text(so_far.stderr):
                        return Reply(argv, -signal.SIGKILL, _text(so_far.stdout), _text(so_far.stderr))
                    if time.monotonic() > deadline:
                        raise SchedulerUnreachable(f"{argv[0]} gave no answer within {timeout_s:g} s.") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _text(output: bytes | None) -> str:
    return (output or b"").decode(errors="replace")

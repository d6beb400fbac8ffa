"""Runs the scripts in `work`, each under its contender's own interpreter."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from ..measuring import Contender, Sample, timed

Command = Sequence[object]
"""An interpreter, a script and its arguments."""

SCRIPTS = Path(__file__).with_name("work")
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "DGLBACKEND": "pytorch"}


def run_once(command: Command) -> Sample:
    """The script times its work, without its imports, and prints that last."""
    return Sample(**json.loads(timed(command, SCRIPTS, ENVIRONMENT, peak=False).output.splitlines()[-1]))


def resident(processes: ExitStack, scratch: Path, command: Callable[[], Command]) -> Contender:
    """A process that sets itself up when it is first needed, and then does a round for each line that it reads."""

    @cache
    def process() -> subprocess.Popen[str]:
        argv, env = [str(word) for word in command()], ENVIRONMENT | {"TMPDIR": str(scratch)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return processes.enter_context(subprocess.Popen(argv, cwd=SCRIPTS, env=env, text=True, **pipes))

    def do_round() -> Sample:
        print(file=process().stdin, flush=True)
        if not (answer := process().stdout.readline()):
            raise RuntimeError(f"{process().args} exited with {process().wait()}")
        return Sample(**json.loads(answer))

    return do_round

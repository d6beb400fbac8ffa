"""Runs the installed `submit`, without the libraries and packages of Meshroom's own Python."""

import os
import signal
import subprocess
import sys
from typing import Dict, List, Tuple

NAME = "DagSubmitter"
_START_SUBMIT = "import sys; sys.path[:] = filter(None, sys.path); from submitter.cli import main; main()"


class Refused(Exception):
    """The submission or command failed. The message says why."""


def _argv(arguments: List[str]) -> List[str]:
    python = os.environ.get("SUBMIT_PYTHON")
    return ([python, "-c", _START_SUBMIT] if python else ["submit"]) + arguments


def _environment() -> Dict[str, str]:
    """Put the search paths back as `submit meshroom env` saw them. Meshroom's tasks get its own through the graph."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    # A release puts its own libssl and packages first.
    bundle = os.path.dirname(sys.executable) + os.sep if getattr(sys, "frozen", False) else None
    for name in ("LD_LIBRARY_PATH", "PYTHONPATH"):
        entries = env.get("SUBMIT_" + name, env.pop(name, "")).split(os.pathsep)
        kept = [entry for entry in entries if entry and not (bundle and (entry + os.sep).startswith(bundle))]
        env.update({name: os.pathsep.join(kept)} if kept else {})
    return env


def call_submit(arguments: List[str], text: str = "") -> Tuple[str, str]:
    """Run `submit` with `text` as its input, and return its output and its warnings."""
    if not hasattr(signal, "SIGHUP"):
        raise Refused("dag-submitter runs on Linux, and not on Windows. Submit the project from a Linux host.")
    argv, pipe = _argv(arguments), subprocess.PIPE
    try:
        done = subprocess.run(argv, input=text.encode(), stdout=pipe, stderr=pipe, env=_environment())
    except OSError as error:
        raise Refused(f'cannot run {argv[0]}: {error}. Start Meshroom after eval "$(submit meshroom env)".') from None
    stderr_text = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        # Warnings come before the error, which is what matters now.
        error_text = ("\n" + stderr_text).partition("\nerror: ")[2] or stderr_text
        raise Refused(error_text or f"submit exited with {done.returncode}")
    return done.stdout.decode(errors="replace"), stderr_text


def start_submit(arguments: List[str]) -> "subprocess.Popen[bytes]":
    """Start `submit` in the background, and drop its output."""
    null = subprocess.DEVNULL
    return subprocess.Popen(_argv(arguments), stdin=null, stdout=null, stderr=null, env=_environment())

"""Has `submitter.calls` call a node's function. One interpreter serves the node's calls for as long as they succeed."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..planning.program import VARIABLES, Program, command_line, render_args, split_words
from ..store import files
from .supervisor import LazyLog, Limits, Outcome, Process, Supervisor

EXIT_TIMEOUT_S = 5.0
_OF_THE_CHUNK = [variable for name, variable in VARIABLES.items() if name.startswith(("chunk.", "attempt"))]


def _request(program: Program, values: Mapping[str, str]) -> dict[str, Any]:
    results = {}
    for node, (placeholder, is_list) in program.call["results"].items():
        folders = split_words(values[placeholder]) or [values[placeholder]] * bool(values[placeholder])
        results[node] = folders if is_list else folders[0]
    request = {**program.call, "key": None, "args": render_args(program.call["args"], values), "results": results}
    return {**request, "fields": json.loads(values["fields"]), "pickles": values["pickles"], "out": values["chunk.out"]}


class Interpreter:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._running: tuple[Process, socket.socket] | None = None
        self._started_with: object = None
        self._log = ""

    def call(
        self, program: Program, values: Mapping[str, str], env: Mapping[str, str], log: LazyLog, limits: Limits
    ) -> Outcome:
        request, argv = _request(program, values), command_line(program, values)
        if program.call["is_shared"]:
            outcome = self._call_shared(request, files.with_script_file([*argv, "-"], log.path), env, log, limits)
        else:
            self.end()
            os.makedirs(os.path.dirname(log.path), exist_ok=True)
            files.replace(path := f"{log.path.removesuffix('.log')}.call.json", json.dumps(request))
            outcome = self._supervisor.run(files.with_script_file([*argv, path], log.path), env, log, limits)
            files.remove(path)
        if outcome.reason == "exit" and (lines := files.last_traceback(log.path).splitlines()):
            # The exception is the first line that is not indented after the last frame.
            last_frame = max((i for i, line in enumerate(lines) if line.startswith('  File "')), default=0)
            raised = next((line for line in lines[last_frame + 1 :] if not line.startswith(" ")), lines[-1])
            return outcome._replace(detail=f"it raised {raised[:300]}")
        return outcome

    def _call_shared(
        self, request: dict[str, Any], argv: list[str], env: Mapping[str, str], log: LazyLog, limits: Limits
    ) -> Outcome:
        # Libraries read the other variables, such as the number of threads, only when they are loaded.
        started_with = argv, {**env, **dict.fromkeys(_OF_THE_CHUNK)}
        if self._running is None or started_with != self._started_with or not self._running[0].is_alive():
            self.end()
            ours, theirs = socket.socketpair()
            with theirs:
                self._running = self._supervisor.start(argv, env, channel=theirs.fileno()), ours
            self._started_with = started_with
        (process, channel), self._log = self._running, log.path
        request["variables"] = {name: env[name] for name in _OF_THE_CHUNK if name in env}
        channel.setblocking(False)
        outcome = self._supervisor.watch(process, log, limits, Exchange(channel, f"{json.dumps(request)}\n".encode()))
        if outcome.reason or not process.is_alive():
            self.end()
        return outcome

    def end(self) -> None:
        """Let the interpreter exit, and end whatever its calls have left running."""
        if self._running:
            (process, channel), self._running = self._running, None
            channel.close()
            if process.is_alive():
                self._supervisor.watch(process, log := LazyLog(self._log), Limits(EXIT_TIMEOUT_S))
                log.close()
            self._supervisor.release(process)


class Exchange:
    """One request and its answer. Neither blocks, because the interpreter may be slow to start, or never start."""

    def __init__(self, channel: socket.socket, request: bytes) -> None:
        self._channel, self._unsent = channel, memoryview(request)
        self.descriptor = channel.fileno()
        self.outcome: Outcome | None = None

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    def step(self) -> bool:
        """Send or receive what can be now. Returns False once nothing more will come."""
        with suppress(BlockingIOError):
            try:
                self._unsent = self._unsent[self._channel.send(self._unsent) :] if self._unsent else self._unsent
                answer = self._channel.recv(256)
            except ConnectionError:
                return False
            if answer:
                peak_mb, cpu_s = json.loads(answer)
                self.outcome = Outcome(0, None, None, round(peak_mb, 1), round(cpu_s, 3))
            return False
        return True

"""The program of a work job on a cluster. Stored job scripts name this module.

Its arguments are `RUN_FOLDER JOB name=value ...`, where the values are facts that only the scheduler knows.
`enforce_memory=1` is for a scheduler that does not end a job which is over its memory, and `signals=group` for one
that suspends and kills only the job script's process group. `revoked_wait_s` is how long the old runner of a
requeued job waits to be killed. If it exited by itself, Grid Engine would think that the new start had ended.
`mpi_launcher` starts MPI ranks in place of `mpiexec`.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator

from .. import processes
from ..interpreter import module_command
from ..planning.chunks import split_into_batches
from ..store import files
from ..store.layout import FORMAT, RunFolder
from .element import Element
from .supervisor import LazyLog, Limits, Supervisor
from .task import Grant, TaskOrder, TaskRunner

FOLLOW_UP_TIMEOUT_S = 30


def _run_element(folder: RunFolder, job: int, facts: dict[str, str], parent_pipe: int) -> int:
    supervisor = Supervisor(parent_pipe)

    def pause(seconds: float) -> bool:
        supervisor.pause(seconds)
        return not supervisor.stopping

    element = Element(folder, job, int(facts["element"]), pause)
    manifest = element.manifest

    def call_follow_up(*arguments: str) -> None:
        # The run does not rely on this, so a failure is only logged.
        command = manifest.follow_up_command or module_command(sys.executable, "submitter.cluster.follow_up")
        log, limits = LazyLog(folder.driver_log), Limits(FOLLOW_UP_TIMEOUT_S)
        supervisor.run([*command, folder.path, *arguments], os.environ, log, limits)

    if manifest.confirms and not os.path.exists(folder.job_confirmed(job)):
        call_follow_up(str(job), "confirm")
    journal = element.claim(facts["id"], facts.get("restart") or "0")
    if journal is None:
        print("This work belongs to another job, so this one does nothing.", file=sys.stderr)
        return 1
    slots = int(facts.get("slots") or manifest.slots)
    memory_mb = int(facts.get("memory_mb") or 0) or manifest.memory_mb or memory_of_host_mb()
    gpus = int(facts.get("gpus") or manifest.gpus)
    runner = TaskRunner(folder, manifest.run_id, manifest.cwd, supervisor, journal, facts["host"], facts["name"])
    runner.files.inputs.shared[manifest.node] = manifest.inputs
    supervisor.on_check, runner.is_revoked = runner.is_stopping, element.is_revoked
    runner.hosts, runner.is_cancelled = int(facts.get("hosts") or 1), element.is_fenced
    if "launcher" in facts or "mpi_launcher" in facts:
        import shlex

        runner.launcher, runner.mpi_launcher = (shlex.split(facts.get(key, "")) for key in ("launcher", "mpi_launcher"))
    enforce_memory = bool(manifest.memory_mb) and facts.get("enforce_memory") == "1"
    for chunks in _processes(element):
        if runner.is_stopping():
            break
        grant = Grant(element.attempt_number(chunks[0]), slots, gpus, memory_mb, manifest.time_s, enforce_memory)
        orders = [TaskOrder(c, element.values(c), element.checks(c), element.prerequisite_fault(c)) for c in chunks]
        if element.node.program.batch:
            from .batch import run_batch

            ended = run_batch(runner, element.node, orders, grant)
        else:
            ended = [runner.run(element.node, orders[0], grant)]
        element.results.update({chunk: attempt for chunk, (attempt, _) in zip(chunks, ended, strict=True)})
    runner.end_interpreter()
    journal.close(stopped=runner.is_stopping())
    if element.is_revoked() and "revoked_wait_s" in facts:
        supervisor.stopping = False  # The revocation set it, and `pause` would return at once.
        supervisor.pause(float(facts["revoked_wait_s"]))
        return 1
    if supervisor.stopping:
        return 1
    if element.should_notify():
        call_follow_up(str(job), "notify")
    if element.should_advance():
        call_follow_up(str(job), "runner")
    elif element.should_resize_dependents():
        call_follow_up()
    files.remove_if_empty(facts.get("output", ""))
    return element.exit_code()


def _processes(element: Element) -> Iterator[list[int]]:
    """The chunks of each process that the element starts. It leaves the rest to another job once it is fenced."""
    for index, chunks in enumerate(_split(element)):
        if index and element.is_withdrawn():
            return
        yield chunks


def _split(element: Element) -> Iterable[list[int]]:
    if not (batch := element.node.program.batch):
        return ([chunk] for chunk in element.runnable())

    def values_of(chunk: int) -> dict[str, str]:
        return {**element.values(chunk), "attempt": str(element.attempt_number(chunk))}

    return split_into_batches(element.runnable(), values_of, batch[0], [*batch[1], "attempt"])


def memory_of_host_mb() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20


def _watch(runner: int) -> int:
    """Wait for the runner and, if it was killed, end the processes that it left. Not every scheduler does that."""
    for number in (*processes.STOP_SIGNALS, *processes.WARNING_SIGNALS):
        signal.signal(number, lambda received, _: processes.send([runner], received))
    while True:
        status = os.waitpid(runner, os.WUNTRACED | os.WCONTINUED)[1]
        if not os.WIFSTOPPED(status) and not os.WIFCONTINUED(status):
            break
        # Tasks have process groups of their own, so they may have missed the scheduler's signal.
        tasks = set(processes.descendants()) - {runner}
        processes.send(tasks, signal.SIGSTOP if os.WIFSTOPPED(status) else signal.SIGCONT)
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        processes.end_descendants()
    return code if code >= 0 else 128 - code


def run_watched(work: Callable[[RunFolder, int, dict[str, str], int], int]) -> None:
    """Call `work` in a child process, with the job's arguments and a pipe that closes if this process dies."""
    folder, job = RunFolder(sys.argv[1]), int(sys.argv[2])
    facts = dict(argument.split("=", 1) for argument in sys.argv[3:])
    for number in processes.WARNING_SIGNALS:
        signal.signal(number, lambda *_: None)
    # The watchdog must outlive a kill of the group, and only a process that does not lead the group can leave it.
    watchdog_leaves_group = facts.get("signals") == "group"
    if watchdog_leaves_group and (watchdog := os.fork()):
        os._exit(_watch(watchdog))
    processes.become_subreaper()
    parent_pipe, held_by_watchdog = os.pipe()
    if runner := os.fork():
        if watchdog_leaves_group:
            os.setpgid(0, 0)
        os._exit(_watch(runner))
    os.close(held_by_watchdog)
    try:
        code = work(folder, job, facts, parent_pipe)
    except OSError as error:
        print(f"The runner cannot go on: {error}", file=sys.stderr)
        code = 1
    os._exit(code)


def main() -> None:
    path = RunFolder(sys.argv[1]).job_manifest(int(sys.argv[2]))
    if (manifest := files.read_json(path)) is None:
        sys.exit(f"{path} is missing. The work folder must be on a file system that workers share.")
    if manifest[0] > FORMAT:
        sys.exit("The workers' dag-submitter is older than the one that submitted this run. Upgrade it, and resume.")
    run_watched(_run_element)
